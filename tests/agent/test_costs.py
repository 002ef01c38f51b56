"""What a healthy step may cost, counted and not timed."""

import functools
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.overrides import TorchFunctionMode

from guard.config.schema import SnapshotConfig
from guard_agents.comm.collectives import Collectives
from guard_agents.data import digest
from guard_agents.model.watched import Watched
from guard_agents.restore.host_copy import size_of
from guard_agents.restore.memory_tier import Reach
from guard_agents.restore.snapshotter import Snapshotter
from guard_agents.step import marks
from tests import imitation
from tests.support.device_job import DeviceJob
from tests.support.ranks import on_ranks
from tests.support.training import Job, batches

READS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "equal",
    "nonzero",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
}


class HostReads(TorchFunctionMode):
    """On a GPU, each of these calls would wait for the device."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        # These two read only tensors on a CPU. The next test counts the waits for a device.
        is_on_host = sys._getframe(1).f_globals["__name__"] in (marks.__name__, digest.__name__)
        self.count += getattr(func, "__name__", "") in READS and not is_on_host
        return func(*args, **(kwargs or {}))


def reads_per_step(folder, depth):
    def model():
        blocks = (layer for _ in range(depth) for layer in (nn.Linear(6, 6), nn.LayerNorm(6)))
        return nn.Sequential(*blocks, nn.Linear(6, 1))

    job = Job(model, lambda parameters: torch.optim.SGD(parameters, lr=1e-3, momentum=0.9))
    counts = []
    with HostReads() as reads:
        job.guarded(folder / str(depth), batches(60), body=lambda _: counts.append(reads.count))
    return int(np.median(np.diff(counts)))


@pytest.mark.parametrize(("world_size", "expected"), [(1, 3), (2, 4)])
def test_host_reads_do_not_grow_with_the_model(tmp_path, world_size, expected):
    counts = on_ranks(world_size, lambda rank: [reads_per_step(tmp_path, depth) for depth in (1, 25)])
    assert counts == [[expected, expected]] * world_size


@pytest.mark.parametrize(("fused", "before"), [(True, 0), (False, 1)])
@pytest.mark.imitation
def test_the_host_waits_once_after_the_update_and_only_for_an_unfused_one_before_it(tmp_path, fused, before):
    job, seen = DeviceJob("cuda", fused=fused, scale=64.0 if fused else None), []
    job.optimizer.register_step_post_hook(lambda *_: waits.append("update"))
    # As in many scripts, the result has a scalar that is on the host already.
    job.step = lambda batch: {"loss": DeviceJob.step(job, batch), "rows": torch.tensor(len(batch[0]))}

    def after_step(index):
        seen.append(list(waits))
        waits.clear()

    with imitation.waits() as waits:
        job.guarded(tmp_path, batches(70), body=after_step)
    polled = "guard_agents.comm.waits.for_device"
    expected = [polled] * before + ["update", polled]
    others = {step: each for step, each in enumerate(seen) if step >= 30 and each != expected}
    assert len(others) <= 4, f"more than an audit or a snapshot now and then: {others}"


@functools.cache
def frozen_layer():
    model = nn.Linear(10, 20).requires_grad_(False)
    return model, Watched([model])


@given(
    budget=st.integers(0, 6000),
    moves=st.lists(
        st.tuples(
            st.integers(-20, 60), st.integers(1, 300), st.booleans(), st.sampled_from([0, 1, None, None])
        ),
        max_size=30,
    ),
)
def test_snapshots_stay_inside_their_budget(budget, moves):
    (model, watched), step = frozen_layer(), 0
    snapshotter = Snapshotter(SnapshotConfig(memory=budget), watched, Collectives(torch.device("cpu")))
    snapshots, lent = snapshotter.tier, None
    for stride, elements, is_being_saved, written_to in moves:
        if written_to is not None:
            [model.weight, model.bias][written_to].data += 1
        step = max(0, step + stride)
        tree = {"models": {"model": dict(model.named_parameters())}, "moments": torch.zeros(elements)}
        taken = snapshotter.take(step, tree, Reach(horizon=step - 100, settled_before=step - 50))
        held = {*snapshots.kept, lent} - {None}
        assert size_of([snapshot.image.tree for snapshot in held]) <= budget
        assert taken is None or torch.equal(taken["models"]["model"]["weight"], model.weight)
        lent = snapshots.kept[-1] if taken and is_being_saved else None
        snapshots.lend_newest() if lent else snapshots.take_back_lent()
