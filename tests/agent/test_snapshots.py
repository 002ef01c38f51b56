"""What snapshots take of a node's memory."""

import logging

import psutil
import pytest
import torch
from torch import nn

from guard.config.schema import SnapshotConfig
from guard_agents.comm.collectives import Collectives
from guard_agents.model.state_tree import live_tree
from guard_agents.model.watched import Watched
from guard_agents.restore.host_copy import size_of
from guard_agents.restore.memory_limit import host_memory
from guard_agents.restore.memory_tier import Reach
from guard_agents.restore.snapshotter import Snapshotter
from tests.support.ranks import on_ranks
from tests.support.training import NAN, Job, assert_same_bits, batches, layers, mlp, once

MIB = 1 << 20


def snapshotter_of(model, memory=None):
    watched = Watched([model])
    snapshotter = Snapshotter(SnapshotConfig(memory=memory), watched, Collectives(torch.device("cpu")))
    return snapshotter, lambda step: snapshotter.take(step, live_tree(watched), Reach())


def weight_in(tree, layer):
    return tree["models"]["model"][f"{layer}.weight"]


def test_snapshots_share_a_frozen_tensor_until_it_is_written_to():
    model = layers(base=nn.Linear(64, 64).requires_grad_(False), head=nn.Linear(64, 1))
    snapshotter, take = snapshotter_of(model, memory=int(2.5 * size_of(model.base.state_dict())))
    before = model.base.weight.clone()
    for step in range(12):
        take(step)
    kept = [snapshot.image.tree for snapshot in snapshotter.tier.kept]
    assert len(kept) == 8 and len({id(weight_in(each, "base")) for each in kept}) == 1
    model.base.weight.data[0, 0] += 1
    for step in range(12, 15):
        assert torch.equal(weight_in(take(step), "base"), model.base.weight)
    kept = [snapshot.image.tree for snapshot in snapshotter.tier.kept]
    assert torch.equal(weight_in(kept[0], "base"), before)
    assert len({id(weight_in(each, "base")) for each in kept}) == 2


def shared_bytes():
    """Of the snapshot segments that this process has mapped, by their names."""
    return {each.path: each.size for each in psutil.Process().memory_maps() if "guard-snapshot" in each.path}


def split_snapshots(rank, folder):
    torch.manual_seed(0)
    model = layers(
        base=nn.Linear(256, 256).requires_grad_(False), a=nn.Linear(256, 256), b=nn.Linear(256, 256)
    )
    model.add_module("own", nn.Linear(128, 64 + rank))
    snapshotter, take = snapshotter_of(model, memory=MIB * 3 // 4)  # less than one whole snapshot
    expected = {}
    for step in range(5):
        model.a.weight.data += 1
        model.b.weight.data[0, 0] = rank * (step == 4)  # drift is kept, and not taken from a neighbour
        expected[step] = {key: value.clone() for key, value in model.state_dict().items()}
        assert take(step) is not None
        for snapshot in snapshotter.tier.kept:
            assert_same_bits(snapshot.image.tree["models"]["model"], expected[snapshot.step])
        if step == 3:
            kept, segments = len(snapshotter.tier.kept), shared_bytes()

    def spoil():
        if job.run.index == 7 and first_time():
            job.bare.fc2.weight.data[0, 0] = NAN

    def wide():
        return layers(fc1=nn.Linear(6, 200), fc2=nn.Linear(200, 200), fc3=nn.Linear(200, 1))

    job, data, first_time = Job(wide), batches(12, rank), once()
    job.after_update = spoil
    bits = job.guarded(folder, data, {"snapshot.memory": 400_000, "snapshot.time_share": 1})  # of 500 kB
    assert_same_bits(bits, Job(wide).plain(data))
    return kept, segments, job.actions


def test_replicas_split_a_snapshot_that_none_has_room_for(tmp_path, capfd):
    first, second = on_ranks(2, split_snapshots, tmp_path)
    assert first == second
    kept, segments, actions = first
    assert kept == 2 and sorted(segments.values()) == [MIB // 4, MIB // 2, MIB // 2]
    assert actions and "training waits" not in capfd.readouterr().err


def split_with_no_shared_memory(rank):
    import resource

    torch.manual_seed(0)
    _, take = snapshotter_of(model := nn.Linear(256, 256), memory=MIB)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    snapshot = take(0)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return torch.equal(snapshot["models"]["model"]["weight"], model.weight), shared_bytes()


@pytest.mark.slow
def test_ranks_that_cannot_share_memory_keep_whole_snapshots():
    assert on_ranks(2, split_with_no_shared_memory) == [(True, {})] * 2


CGROUPS = {
    "a pod": ("0::/\n", {"memory.max": 64 * MIB, "memory.stat": f"anon {MIB}\nfile {40 * MIB}\nshmem {MIB}"}),
    "a Slurm job": (
        "0::/job/task\n",
        {"job/task/memory.max": "max", "job/memory.max": 64 * MIB, "job/memory.stat": f"anon {2 * MIB}"},
    ),
    "a throttled service": ("0::/\n", {"memory.high": 64 * MIB, "memory.stat": f"anon {2 * MIB}"}),
    "a container under a limit that it cannot see": (
        "4:memory:/\n",
        {
            "memory/memory.limit_in_bytes": 1 << 62,
            "memory/memory.stat": f"hierarchical_memory_limit {64 * MIB}\ntotal_rss {2 * MIB}",
        },
    ),
    "Docker on version 1": (
        "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
        {"memory/memory.limit_in_bytes": 64 * MIB, "memory/memory.stat": f"total_rss {2 * MIB}\n"},
    ),
}


@pytest.mark.parametrize("where", CGROUPS)
def test_a_cgroup_limits_the_nodes_memory(tmp_path, where):
    assert host_memory(tmp_path).limit == psutil.virtual_memory().total
    membership, files = CGROUPS[where]
    for path, content in {"../../../proc/self/cgroup": membership, **files}.items():
        file = (tmp_path / "sys/fs/cgroup" / path).resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{content}".rstrip() + "\n")
    assert host_memory(tmp_path)[:2] == (64 * MIB, 62 * MIB)


def test_the_ranks_of_a_node_share_the_default_budget():
    def budget_on(rank):
        snapshotter, take = snapshotter_of(mlp())
        take(0)
        return snapshotter.tier.budget

    (budget,) = set(on_ranks(2, budget_on))
    assert 0 < budget <= host_memory().limit / 4


def test_the_choice_is_logged_once_and_a_state_that_does_not_fit_is_a_warning(tmp_path, caplog):
    def told(folder, config):
        caplog.clear()
        with caplog.at_level(logging.INFO, "guard"):
            Job(mlp).guarded(folder, batches(6), config | {"checkpoint.every": 2})
        return [
            (each.levelname, each.message) for each in caplog.records if "a snapshot takes" in each.message
        ]

    ((level, message),) = told(tmp_path / "default", {})
    assert level == "INFO" and "leaves free" in message and "holds 8" in message
    ((level, message),) = told(tmp_path / "small", {"snapshot.memory": 100})
    assert level == "WARNING" and "training waits for each checkpoint" in message
