"""Against a real S3 server on loopback, behind a relay that can cut the line."""

from urllib.parse import parse_qs

import pytest
import torch

import guard
from guard.records import CheckpointState as State
from guard_agents.checkpoints.store import CheckpointUnreachable
from guard_agents.loading.check import check
from tests.support.checkpoints import identical, open_store, small_tree
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow
RUN = "s3://runs/gpt"


def save_three(rank):
    store = open_store(f"{RUN}/checkpoints", keep=1)
    for step in range(3):
        report = store.save(small_tree(step + rank), step=step, revision=0).result()
        if rank == 0:
            store.mark(report.name, State.HEALTHY)
    assert identical(store.read(report.name, {}), small_tree(2 + rank))
    store.close()
    return report.name


def test_two_ranks_keep_their_checkpoints_in_a_bucket(s3):
    name = on_ranks(2, save_three)[0]
    assert s3.ls(f"{RUN}/checkpoints") == [f"runs/gpt/checkpoints/{name}"]
    assert check(RUN).newest_healthy == f"{RUN}/checkpoints/{name}"
    model = torch.nn.Linear(4, 8)
    guard.load(RUN, model)
    assert identical(dict(model.state_dict()), small_tree(2)["models"]["model"])


def test_an_outage_in_mid_write_costs_no_checkpoint(s3, relay):
    store = open_store(f"{RUN}/checkpoints", keep=1)
    good = store.save(small_tree(1), step=1, revision=0).result().name
    store.mark(good, State.HEALTHY)
    store.read(good, {})

    relay.allowance = 500_000
    with pytest.raises(CheckpointUnreachable, match=r"cannot write .*distcp"):
        store.save(small_tree(2, size=200_000), step=2, revision=0).result()
    for attempt in (store.list, lambda: store.read(good, {})):
        with pytest.raises(CheckpointUnreachable):
            attempt()

    relay.allowance = float("inf")
    assert len(s3.ls(f"{RUN}/checkpoints")) == 2  # the debris that could not be removed
    assert [(each.name, each.state) for each in store.list()] == [(good, State.HEALTHY)]
    assert identical(store.read(good, {}), small_tree(1))
    large = small_tree(3, size=4_000_000)  # a multipart upload
    newer = store.save(large, step=3, revision=0).result().name
    assert identical(store.read(newer, {}), large)
    store.close()
    assert [path.rpartition("/")[2] for path in s3.ls(f"{RUN}/checkpoints")] == [good, newer]


def test_a_role_that_is_limited_to_a_prefix_gets_its_checkpoints(s3, relay):
    def permits(url):
        if url.path.rstrip("/") != "/runs":
            return url.path.startswith("/runs/gpt/")
        return url.query == "delete" or parse_qs(url.query).get("prefix", [""])[0].startswith("gpt/")

    relay.permits = permits
    with pytest.raises(PermissionError):
        type(s3)().pipe_file("runs/other/file", b"")
    store = open_store(f"{RUN}/checkpoints", keep=1)
    for step in (1, 2):
        name = store.save(small_tree(step), step=step, revision=0).result().name
        store.mark(name, State.HEALTHY)
    store.close()
    assert [each.name for each in store.list()] == [name]
    assert s3.ls(f"{RUN}/checkpoints") == [f"runs/gpt/checkpoints/{name}"]
    assert guard.load(RUN, torch.nn.Linear(4, 8)).path.endswith(name)
