"""Jobs of several nodes. With two ranks to a node, five ranks make a tree of three levels."""

import os

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import guard
from guard.records import CheckpointState as State
from guard_agents.checkpoints.reader import CheckpointReader
from guard_agents.checkpoints.storage import Folder
from guard_agents.checkpoints.write_plan import Assignment, Offer, WritePlan
from guard_agents.comm import rank_tree
from guard_agents.comm.exchange import CheckpointUnreachable
from guard_agents.comm.rank_tree import RankTree, Reduction
from guard_agents.tensors.shards import Shard
from tests.support.checkpoints import FaultyStorage, identical, open_store
from tests.support.ranks import Killed, on_ranks

WHOLE = torch.arange(200_000.0).view(5, -1)
HYBRID = -torch.arange(80_000.0).view(2, -1)


def tree_of_rank(rank):
    state = {f"replica{n}": torch.full((50_000,), float(n)) for n in range(6)}
    state["base"] = torch.full((30_000,), 0.5)
    state["sharded"] = Shard(WHOLE[rank : rank + 1], (rank, 0), tuple(WHOLE.shape))
    state["running_mean"] = torch.full((3,), float(rank))
    return {"models": {"model": state}, "run": {"seed": rank}}


def hybrid_tree(rank):
    return {"models": {"model": {"w": Shard(HYBRID[rank % 2, None], (rank % 2, 0), tuple(HYBRID.shape))}}}


def save_on_nodes(rank, folder):
    rank_tree.RANKS_PER_NODE = 2
    files_read = set()

    def note_reads(operation, path):
        if operation == "cat_file":
            files_read.add(os.path.basename(path))  # noqa: PTH119 (a URL's path)

    store = open_store(FaultyStorage.url(folder, note_reads), keep=5)
    saves = [
        store.save(tree_of_rank(rank), step=n, revision=0, frozen=["model/base"]).result() for n in (1, 2)
    ]
    assert identical(store.read(saves[1].name, {}), tree_of_rank(rank))
    saves.append(store.save(hybrid_tree(rank), step=3, revision=0).result())
    assert identical(store.read(saves[2].name, {}), hybrid_tree(rank))

    sharded = {"models": {"model": {"w": tree_of_rank(rank)["models"]["model"]["sharded"]}}}
    name = store.save(sharded, step=4, revision=0).result().name
    files_read.clear()
    assert identical(store.read(name, sharded), sharded)
    parts = {each for each in files_read if each.startswith("part-")}

    def disk_full(operation, path):
        if operation == "open" and path.endswith("part-1.json"):
            raise OSError("no space left")

    FaultyStorage.fault = disk_full
    failure = str(store.save(sharded, step=5, revision=0).exception())
    FaultyStorage.fault = None
    return saves, parts, failure, store.save(sharded, step=6, revision=0).result().state


def test_nodes_store_replicas_once_and_each_reads_its_own_part(tmp_path):
    results = on_ranks(5, save_on_nodes, tmp_path / "checkpoints")
    (first, second, hybrid), _, failure, _ = results[0]
    assert [parts for _, parts, *_ in results] == [{f"part-{rank // 2}.json"} for rank in range(5)]
    assert all((each[0], *each[2:]) == (results[0][0], failure, State.VERIFIED) for each in results)
    assert "no space left (on rank 2)" in failure
    assert 1 < second.size / (6 * 200_000 + WHOLE.nbytes) < 1.03 and first.size - second.size > 120_000
    assert 1 < hybrid.size / HYBRID.nbytes < 1.05
    folder = tmp_path / "checkpoints" / first.name
    assert [file.stat().st_size // 200_000 for file in sorted(folder.glob("*.distcp"))] == [1, 1, 1, 1, 2]

    reader = CheckpointReader(Folder.at(folder))
    alone = reader.tree({"models": {"model": {"sharded": torch.zeros(WHOLE.shape)}}})["models"]["model"]
    assert identical(alone, tree_of_rank(0)["models"]["model"] | {"sharded": WHOLE})
    assert {f"models.model.running_mean@{rank}" for rank in range(1, 5)} < reader.index.tensors.keys()
    (folder / "part-2.json").write_text("{}")
    with pytest.raises(guard.CheckpointError, match=r"part-2\.json is truncated"):
        guard.export(folder, tmp_path / "model.safetensors")


def lose_a_leader(rank):
    rank_tree.RANKS_PER_NODE = 2
    ranks = RankTree(dist.new_group(backend="gloo"))
    assert ranks.run(lambda: rank, Reduction(sum)) == 6
    if rank == 2:
        os._exit(1)
    with pytest.raises(CheckpointUnreachable, match="lost contact with rank 2"):
        ranks.run(lambda: rank)
    return "told"


@pytest.mark.slow
def test_every_rank_hears_of_a_lost_leader():
    assert on_ranks(4, lose_a_leader, may_die=True) == ["told", "told", Killed, "told"]


@given(st.lists(st.sets(st.integers(0, 9)), min_size=1, max_size=40), st.integers(2, 4))
def test_whoever_holds_what_each_tensor_is_written_in_the_part_that_its_holder_is_told(held, width):
    offers = [[Offer(f"t{n}", 1 << 12 + n, n % 2, n % 5 == 0) for n in sorted(each)] for each in held]
    nodes = {first: WritePlan(first, width) for first in range(0, len(held), width)}
    sent = {first: plan.in_node(offers[first : first + width]) for first, plan in nodes.items()}
    answer = nodes[0].answer(nodes[0].merge(list(sent.values())))
    told = [
        (rank, offer.id, Assignment(*assignment))
        for first, plan in nodes.items()
        for rank, reply in enumerate(plan.for_node(plan.narrow(answer, sent[first]), width), first)
        for offer, assignment in zip(offers[rank], reply, strict=True)
    ]
    written = [(name, rank // width) for rank, name, assignment in told if assignment.writes]
    assert len(written) == len(set(written))
    assert {(name, assignment.part) for _, name, assignment in told} == set(written)
