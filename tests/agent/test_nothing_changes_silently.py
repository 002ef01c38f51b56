"""What comes back from a restore is what was saved, and what the script now says is heard."""

import os
import signal
import time

import psutil
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from guard.endings import Preempted
from guard.runs.run_folder import RunFolder
from tests.support.ranks import on_ranks
from tests.support.training import NAN, Augmented, Job, assert_same_bits, batches, layers, mlp, mse


def conv_net():
    net = layers(
        image=nn.Unflatten(1, (6, 1, 1)), up=nn.Upsample(3), conv=nn.Conv2d(6, 5, 3), flat=nn.Flatten()
    )
    return net.append(nn.Linear(5, 1)).to(memory_format=torch.channels_last)


def transposed():
    model = mlp()
    model.fc1.weight = nn.Parameter(model.fc1.weight.detach().t().contiguous().t())
    return model


@pytest.mark.parametrize("model", [conv_net, transposed])
@pytest.mark.parametrize("way", ["resume", "rollback"])
def test_a_fused_optimizers_moments_keep_their_layout(tmp_path, model, way):
    def job():
        return Job(model, lambda parameters: torch.optim.AdamW(parameters, 1e-2, fused=True))

    def spoil_once(index):
        if way == "rollback" and index == 14 and not guarded.incidents:
            next(guarded.model.parameters()).data.fill_(NAN)

    expected = job().plain(batches(20))
    if way == "resume":
        job().guarded(tmp_path, batches(20), steps=10)
    guarded = job()
    assert_same_bits(guarded.guarded(tmp_path, batches(20), {"checkpoint.every": 5}, spoil_once), expected)
    assert ("rollback" in guarded.actions) == (way == "rollback")


class Constant:
    """In place of a scheduler."""

    def __init__(self, optimizer):
        self.step = lambda: None

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def with_settings(schedule=Constant, **settings):
    return Job(mlp, lambda p: torch.optim.AdamW(p, **{"lr": 0.01, **settings}), schedule=schedule)


@pytest.mark.parametrize("edit", [{"lr": 0.002}, {"weight_decay": 0.3}, {"betas": (0.8, 0.9)}])
def test_an_edited_setting_is_used(tmp_path, edit):
    plain = with_settings()
    expected = plain.plain(
        batches(20), body=lambda index: index == 9 and plain.optimizer.param_groups[0].update(edit)
    )
    with_settings().guarded(tmp_path, batches(20), steps=10)
    job = with_settings(**edit)
    assert_same_bits(job.guarded(tmp_path, batches(20)), expected)
    assert [each.kind for each in job.incidents] == ["setting_changed"]


def test_an_edited_setting_survives_a_rollback_to_before_the_edit(tmp_path):
    def spoil_once(index):
        if index == 11 and not job.actions:
            job.model.fc1.weight.data.fill_(NAN)

    with_settings().guarded(tmp_path, batches(20), steps=10)
    job = with_settings(lr=0.002)
    job.guarded(tmp_path, batches(20), {"snapshot.memory": 0}, spoil_once)
    assert job.actions == ["rollback"] and job.optimizer.param_groups[0]["lr"] == 0.002


@pytest.mark.parametrize(
    ("lr", "length", "named"), [(0.004, 40, "from 0.01 to 0.004"), (0.01, 90, "from 40 to 90")]
)
def test_an_edit_that_a_schedule_overrides_is_named_at_every_start(tmp_path, lr, length, named):
    def job(lr=0.01, length=40):
        return with_settings(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, length), lr=lr)

    expected = job().plain(batches(20))
    job().guarded(tmp_path, batches(20), steps=10)
    job(lr, length).guarded(tmp_path, batches(20), steps=15)
    last = job(lr, length)
    assert_same_bits(last.guarded(tmp_path, batches(20)), expected)
    assert [named in each.message and "old value" in each.message for each in last.incidents] in (
        [True],
        [True] * 2,
    )
    assert sum(each.count for each in last.incidents) == 2


def test_a_script_that_loads_its_own_checkpoint_has_edited_nothing(tmp_path):
    first = Job()
    first.guarded(tmp_path, batches(20), steps=10)
    job = Job()
    for thing, saved in zip(job.objects, first.objects, strict=True):
        thing.load_state_dict(saved.state_dict())
    job.guarded(tmp_path, batches(20))
    assert job.incidents == []


def overflowing(model, batch):
    return ((model(batch[0]) * batch[2]).half().float() / batch[2] - batch[1]).square().mean()


@pytest.mark.parametrize("first", [215, 255])
def test_the_remedy_does_not_depend_on_where_snapshots_fell(tmp_path, first):
    data = [(x, y, 1e7 if place in (first, 370, 410) else 1.0) for place, (x, y) in enumerate(batches(430))]

    def outcome(time_share):
        job = Job(mlp, loss=overflowing)
        config = {"checkpoint.every": 40, "checkpoint.keep": 1, "snapshot.time_share": time_share}
        bits = job.guarded(tmp_path / str(time_share), data, config)
        return [bits, [(each.step, each.message) for each in job.incidents]]

    rare = outcome(1e-9)
    last_remedy = RunFolder(tmp_path / str(1e-9), "job").read_record().overrides.remedies[-1]
    assert last_remedy.rolled_back and last_remedy.from_step == first
    assert_same_bits(rare, outcome(1))


def terminate_loader_workers():
    workers = psutil.Process().children()
    for worker in workers:  # from a third process, since torch takes the parent's SIGTERM for a shutdown
        os.system(f"kill -TERM {worker.pid} &")
    while any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers):
        time.sleep(0.01)


@pytest.mark.parametrize(("world_size", "place"), [(1, "step"), (2, "body")])
def test_sigterm_reaches_the_loaders_workers_first(tmp_path, world_size, place):
    def train(rank, is_preempted):
        def loader():
            return DataLoader(Augmented(), 8, shuffle=True, num_workers=2, multiprocessing_context="fork")

        def strike(where, index):
            if is_preempted and (where, index, rank) == (place, 5, world_size - 1):
                terminate_loader_workers()
                os.kill(os.getpid(), signal.SIGTERM)

        expected, job = Job().plain(loader()), Job()
        job.before_update = lambda: strike("step", job.run.index)
        try:
            assert_same_bits(
                job.guarded(tmp_path, loader(), body=lambda index: strike("body", index)), expected
            )
        except Preempted:
            return job.run.index
        return job.indices[0]

    saved_at = on_ranks(world_size, train, True)
    assert saved_at == on_ranks(world_size, train, False) == [6 + (place == "body")] * world_size


class SlowStream:
    def __init__(self, delay):
        self.delay = delay

    def __iter__(self):
        for batch in batches(70):
            time.sleep(self.delay)
            yield batch


def test_reading_up_to_the_saved_position_is_no_hang(tmp_path):
    Job().guarded(tmp_path, SlowStream(0), steps=65)
    job = Job()
    job.guarded(tmp_path, SlowStream(0.1), {"hang_timeout": 3})
    assert (job.indices[0], job.incidents) == (65, [])


def test_our_tensors_stay_off_the_default_device(tmp_path):
    def train(rank):
        data = batches(12, rank)
        data[4][0][0, 0] = NAN
        job = Job(mlp, lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9), mse)
        job.model.register_buffer("wide", torch.zeros(3, dtype=torch.float64))
        with torch.device("meta"):
            for steps in (8, 12):
                for _ in job.watch(tmp_path, {"pruning": {"scope": "global"}}).train(
                    job.step, data, steps=steps
                ):
                    pass
        return job.actions, job.run.index

    assert on_ranks(2, train) == [(["skip"], 12)] * 2
