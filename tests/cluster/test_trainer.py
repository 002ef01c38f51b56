"""GuardedTrainer on a cluster, in the user's own Ray session."""

import importlib
import json
import os
import signal
import sys
import tempfile
import threading
import time

import pytest
import ray
import ray.train
import torch

import guard
from guard.runs.assignment import Assignment
from tests.support import faulty_job
from tests.support.launching import incidents_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def session(cluster):
    for module in (sys.modules[__name__], faulty_job):
        ray.cloudpickle.register_pickle_by_value(module)
    with ray.init(cluster.address):
        yield


@pytest.fixture
def fit(session, tmp_path):
    def fit(function, workers=2, **arguments):
        return guard.GuardedTrainer(
            function,
            scaling_config=ray.train.ScalingConfig(num_workers=workers),
            run_config=ray.train.RunConfig(name="job", storage_path=str(tmp_path)),
            **arguments,
        ).fit()

    return fit


def test_a_frozen_worker_and_a_preempted_one_leave_the_same_bits(fit, plain_digest, tmp_path):
    def train(config):
        model, optimizer = faulty_job.build()
        model = ray.train.torch.prepare_model(model)
        rank = ray.train.get_context().get_world_rank()
        faults = faulty_job.Faults(config["faults"], Assignment.from_environment().attempt, rank)

        def train_step(batch):
            faults.in_step(run.index)
            return faulty_job.update(model, optimizer, batch)

        run = guard.watch(model, optimizer)
        (tmp_path / f"began at {run.index}").touch()
        batches = [faulty_job.batch_at(index, rank) for index in range(faulty_job.STEPS)]
        for _ in run.train(train_step, batches, epochs=1):
            pass
        (tmp_path / f"digest-{rank}").write_text(faulty_job.digest(model))

    faults = ["0:1:17:freeze", "1:0:25:sigterm", "1:0:25:slow"]
    config = faulty_job.CONFIG | {"hang_timeout": faulty_job.HANG_TIMEOUT, "failover.time_share": 1}
    fit(train, train_loop_config={"faults": faults}, guard_config=config)
    assert (tmp_path / "digest-0").read_text() == plain_digest(2)
    incidents = incidents_of(tmp_path)
    assert incidents[0]["rank"] == 1
    assert (tmp_path / "began at 17").exists()
    assert [each["kind"] for each in incidents] == ["hang", "preempted"]


@pytest.mark.extra
def test_a_rollback_reads_ray_data_shards_again_up_to_the_same_count(fit, tmp_path):
    def train():
        model = guard.prepare(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def train_step(batch):
            optimizer.zero_grad()
            loss = model((batch["id"] % 8).float()[:, None] / 8).square().mean()
            loss.backward()
            optimizer.step()
            return loss

        run = guard.watch(model, optimizer)
        batches = ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=8)
        steps = []
        for step in run.train(train_step, batches, epochs=2):
            steps.append(step.index)
            if len(steps) == 60:
                next(model.parameters()).data.fill_(float("nan"))
        actions = [incident.actions for incident in run.incidents]
        (tmp_path / f"seen-{ray.train.get_context().get_world_rank()}").write_text(
            json.dumps([steps, actions])
        )

    fit(train, datasets={"train": ray.data.range(640, override_num_blocks=8)})
    steps, actions = json.loads((tmp_path / "seen-0").read_text())
    assert any("rollback" in each for each in actions)
    assert sorted(set(steps)) == list(range(80))


@pytest.mark.extra
def test_the_result_holds_what_was_reported_and_workers_get_the_settings_of_ray_data(fit, monkeypatch):
    def train():
        metrics = {"block_size": ray.data.DataContext.get_current().target_min_block_size}
        with tempfile.TemporaryDirectory() as folder:
            ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder))

    monkeypatch.setattr(ray.data.DataContext.get_current(), "target_min_block_size", 12345)
    result = fit(train, workers=1, datasets={"train": ray.data.range(8)})
    assert result.metrics == {"block_size": 12345}


@pytest.mark.extra
def test_a_function_that_the_workers_cannot_import_is_no_lost_worker(fit, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def train(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(guard.GuardError, match="No module named 'only_here'"):
        fit(importlib.import_module("only_here").train, workers=1)


def test_a_halt_is_raised_with_its_incident(fit):
    def train():
        model, optimizer = faulty_job.build()
        run = guard.watch(model, optimizer)
        batch = faulty_job.batch_at(0, 0)
        list(
            run.train(
                lambda batch: faulty_job.update(model, optimizer, batch),
                [batch, (batch[0] / 0, batch[1])],
                epochs=1,
            )
        )

    with pytest.raises(guard.Halted) as halt:
        fit(train, workers=1, guard_config={"mode": "halt"})
    assert (halt.value.incident.step, halt.value.incident.actions) == (1, ("halt",))


def test_a_failed_device_is_restarted_and_a_device_side_assertion_is_not(fit, tmp_path):
    def train():
        attempt = Assignment.from_environment().attempt
        (tmp_path / f"attempt-{attempt}").touch()
        if ray.train.get_context().get_world_rank() == 1:
            raise RuntimeError(
                "CUDA error: device-side assert triggered" if attempt else faulty_job.ECC_ERROR
            )
        torch.distributed.barrier()

    with pytest.raises(ray.train.WorkerGroupError, match="device-side assert"):
        fit(train)
    assert sorted(path.name for path in tmp_path.glob("attempt-*")) == ["attempt-0", "attempt-1"]


def test_an_error_in_the_function_is_not_retried(fit, tmp_path):
    def train():
        if ray.train.get_context().get_world_rank() == 1:
            (tmp_path / f"tried-{os.getpid()}").touch()
            raise KeyError("a bug")
        torch.distributed.barrier()

    with pytest.raises(ray.train.WorkerGroupError, match="KeyError: 'a bug'") as failure:
        fit(train)
    assert list(failure.value.worker_failures) == [1]
    assert len(list(tmp_path.glob("tried-*"))) == 1
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


@pytest.mark.extra
def test_ctrl_c_while_other_jobs_hold_the_cluster_leaves_no_claim_on_it(fit, monkeypatch):
    def states():
        return [group["state"] for group in ray.util.placement_group_table().values()]

    def interrupt_once_queued():
        while "PENDING" not in states():
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "5")
    other_job = ray.util.placement_group([{"CPU": 2}] * 2)
    ray.get(other_job.ready())
    threading.Thread(target=interrupt_once_queued, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        fit(lambda: None, workers=1)
    ray.util.remove_placement_group(other_job)
    while set(states()) != {"REMOVED"}:  # the test's time limit bounds this
        time.sleep(0.1)
