"""The guard's copies give way to the job's own need for memory, and go when training ends."""

import copy
import gc
import itertools
import os
import resource
import threading
import time
import weakref

import psutil
import pytest
import torch
from torch import nn

from guard.config.schema import SnapshotConfig
from guard.launch.node_service import NodeService
from guard.records.base import new_id
from guard.runs.assignment import ASSIGNMENT_VARIABLE, Assignment
from guard_agents.comm.collectives import Collectives
from guard_agents.model.watched import Watched
from guard_agents.restore import memory_budget
from guard_agents.restore import snapshotter as snapshotter_module
from guard_agents.restore.memory_limit import Limit
from guard_agents.restore.memory_tier import Reach
from tests.support.checkpoints import FaultyStorage
from tests.support.ranks import on_ranks
from tests.support.training import NAN, Job, assert_same_bits, batches, layers, mlp, mse, once
from tests.support.unedited import exec_script

MIB = 1 << 20


def wide():
    """Its weights take 4 MiB, and its state under Adam 12."""
    return layers(fc1=nn.Linear(6, 1024), fc2=nn.Linear(1024, 1024), fc3=nn.Linear(1024, 1))


def gentle_adam(parameters):
    return torch.optim.Adam(parameters, 1e-5, fused=True)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def held():
    return memory_budget.MEMORY._held()


def resident():
    return psutil.Process().memory_info().rss


def leave_free(size):
    """Stand in for a cgroup that has this much free, whatever the guard holds."""
    memory_budget.limits = lambda: [Limit(1 << 30, size)]


def test_by_default_a_large_state_has_only_the_snapshots_that_a_rollback_needs(monkeypatch):
    monkeypatch.setattr(snapshotter_module, "_AMPLE_BYTES", 0)
    ranks = Collectives(torch.device("cpu"))
    snapshotter = snapshotter_module.Snapshotter(SnapshotConfig(), Watched([mlp()]), ranks)
    for step in range(0, 1000, 25):
        settled = max(0, step - 100)
        snapshotter.take(step, {"models": {}, "moments": torch.zeros(8)}, Reach(0, settled - 200, settled))
        steps = [snapshot.step for snapshot in snapshotter.tier.kept]
        assert len(steps) <= 3 and steps[-1] == step
        assert settled - 100 <= steps[0] <= settled
    for step in (1000, 1025, 1050):
        snapshotter.take(
            step, {"models": {}, "moments": torch.zeros(8)}, Reach(0, 675, 875, rising_since=980)
        )
    assert [snapshot.step for snapshot in snapshotter.tier.kept][1:] == [975, 1050]


def test_with_three_snapshots_a_divergence_is_not_rolled_back_to_a_far_checkpoint(tmp_path, monkeypatch):
    def too_steep(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 260 else 22)

    monkeypatch.setattr(snapshotter_module, "_AMPLE_BYTES", 0)
    job = Job(lambda: nn.Linear(6, 1), lambda weights: torch.optim.SGD(weights, 0.05), schedule=too_steep)
    job.guarded(tmp_path, batches(300), {"lr_trial_steps": 0})
    went_back_to = [later for earlier, later in itertools.pairwise(job.indices) if later <= earlier]
    assert "lower_lr" in job.actions and 135 <= min(went_back_to) <= 260


def test_snapshots_go_back_to_the_system_in_the_middle_of_a_step_and_return_later(tmp_path):
    def train(rank):
        def body(index):
            if index == 51:
                before, limits = resident(), memory_budget.limits
                assert held() >= 24 * MIB
                leave_free(MIB)
                wait_until(lambda: held() == 0 and resident() < before - 20 * MIB)
                memory_budget.limits = limits
                wait_until(lambda: memory_budget.MEMORY.room() > 0)
            if index == 75:
                assert held() >= 12 * MIB

        job = Job(wide, gentle_adam)
        assert_same_bits(
            job.guarded(tmp_path, batches(77), body=body), Job(wide, gentle_adam).plain(batches(77))
        )
        return job.incidents

    assert on_ranks(1, train) == [[]]


def test_all_ranks_do_without_a_snapshot_that_one_has_given_up(tmp_path):
    def train(rank):
        def body(index):
            if index == 26 and rank == 1:
                limits = memory_budget.limits
                leave_free(0)
                wait_until(lambda: held() == 0)
                memory_budget.limits = limits

        def spoil():
            if job.run.index == 28 and first_time():
                job.bare.fc2.weight.data[0, 0] = NAN

        job, data, first_time = Job(mlp), batches(32, rank), once()
        job.after_update = spoil
        assert_same_bits(job.guarded(tmp_path, data, body=body), Job(mlp).plain(data))
        return job.actions

    first, second = on_ranks(2, train)
    assert first and first == second


def test_a_save_in_flight_gives_up_its_snapshot_and_is_made_again(tmp_path):
    def train(rank):
        def hold_up(operation, path):
            if operation == "open" and path.endswith(".distcp") and first_time():
                is_writing.set()
                wait_until(lambda: held() == 0)

        def body(index):
            if index == 0:
                is_writing.wait()
                (tier,) = memory_budget.MEMORY._largest_first()
                weight = weakref.ref(tier.kept[0].image.tree["models"]["model"]["fc2.weight"])
                leave_free(0)
                wait_until(lambda: weight() is None)
            time.sleep(0.01)

        gc.disable()
        job, is_writing, first_time = Job(wide, gentle_adam), threading.Event(), once()
        job.guarded(FaultyStorage.url(tmp_path, hold_up), batches(20), body=body)
        return job.incidents

    assert on_ranks(1, train) == [[]]
    first, last = sorted(int(path.name.split("-")[1]) for path in tmp_path.glob("job/checkpoints/step-*"))
    assert 0 < first < last == 20


@pytest.mark.parametrize(("kind", "field"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")])
def test_under_an_rlimit_the_job_can_take_nearly_all_in_one_allocation(tmp_path, kind, field):
    def train(rank):
        def body(index):
            if index == 2:
                used = getattr(psutil.Process().memory_info(), field)
                resource.setrlimit(kind, (used + 100 * MIB, resource.getrlimit(kind)[1]))
                wait_until(lambda: memory_budget.MEMORY.room() < 8 * MIB)
            if index == 52:
                torch.empty(85 * MIB, dtype=torch.uint8)

        job = Job(wide, gentle_adam)
        job.guarded(tmp_path, batches(54), body=body)
        return job.incidents

    assert on_ranks(1, train) == [[]]


@pytest.mark.slow
def test_failover_copies_leave_the_nodes_store_and_return(tmp_path):
    def train(rank):
        def copies():
            return [label for label in store.call("labels") if label.has_model]

        def mapped():
            return any("guard-copy" in each.path for each in psutil.Process().memory_maps())

        def body(index):
            time.sleep(0.05)
            if index == 5:
                wait_until(copies)
                limits = memory_budget.limits
                leave_free(0)
                wait_until(lambda: not (copies() or mapped()))
                memory_budget.limits = limits
            if index > 5 and copies():
                returned.append(index)

        returned = []
        name = f"test/{new_id()}"
        store = NodeService(name, "a")
        assignment = Assignment(default_name="a", job="a", host="a", service=name)
        os.environ[ASSIGNMENT_VARIABLE] = assignment.model_dump_json()
        job = Job(mlp)
        job.guarded(tmp_path, batches(35), {"failover.time_share": 1}, body)
        assert returned
        return job.incidents

    assert on_ranks(1, train) == [[]]


def test_a_finished_run_keeps_no_snapshot_and_is_freed_before_the_next(tmp_path):
    def trials(rank):
        def trial(name, model):
            job = Job(model)
            list(job.watch(tmp_path, name=name).train(job.step, batches(3)))
            assert held() == 0
            return weakref.ref(job.bare.fc1.weight)

        template = mlp()
        trial("imports", mlp)  # torch's own first imports hold on to this one's frame
        gc.disable()
        first = trial("first", mlp)
        second = trial("second", lambda: copy.deepcopy(template))
        assert first() is None
        mlp()
        assert second() is None
        wait_until(
            lambda: {each.name for each in threading.enumerate()} <= {"MainThread", "guard-coordinator"}
        )

    on_ranks(1, trials)


def test_an_unedited_training_is_freed_before_the_next_model_is_built(tmp_path):
    def script():
        def trial():
            model = mlp()
            optimizer = torch.optim.Adam(model.parameters())
            for batch in batches(12):  # it ends while the audits are listening
                optimizer.zero_grad()
                mse(model, batch).backward()
                optimizer.step()
            return weakref.ref(model.fc1.weight)

        gc.disable()
        weight = trial()
        nn.Linear(2, 2)
        return weight() is None, held()

    assert exec_script(script, tmp_path).result == (True, 0)
