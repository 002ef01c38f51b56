"""Killed at any moment and started again, a run ends with the bits it would have had."""

import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import guard
from guard.endings import Preempted
from tests.support.ranks import Killed, on_ranks
from tests.support.training import NAN, Augmented, Job, assert_same_bits, batches, mlp, mse

EVERY_FIVE = {"checkpoint.every": 5}


class Crash(BaseException):
    pass


def crash_at(job, place):
    """The step never ends, so nothing is saved on the way out."""

    def before_update():
        if job.run.index == place:
            raise Crash

    job.before_update = before_update
    return pytest.raises(Crash)


def checkpoints(folder):
    return sorted(Path(folder, "job", "checkpoints").glob("step-*"))


class LoadsWholeBatches(Augmented):
    def __getitems__(self, indices):
        return list(zip(torch.stack([self.x[index] for index in indices]), self.y[indices], strict=True))


class IndexedByBatch(Augmented):
    def __getitem__(self, indices):
        assert indices and type(self) is IndexedByBatch
        return default_collate([Augmented.__getitem__(self, index) for index in indices])


def by_batch(dataset, size, **options):
    return DataLoader(dataset, None, sampler=BatchSampler(RandomSampler(dataset), size, False), **options)


LOADERS = {
    "indexed by batch": lambda: by_batch(IndexedByBatch(), 12, num_workers=2),
    "batched loads": lambda: DataLoader(LoadsWholeBatches(), 12, shuffle=True, num_workers=2),
    "shuffled": lambda: DataLoader(Augmented(), 12, shuffle=True),
    "own generator": lambda: DataLoader(
        Augmented(), 12, shuffle=True, generator=torch.Generator().manual_seed(5)
    ),
    "workers": lambda: DataLoader(Augmented(), 12, shuffle=True, num_workers=2),
    "persistent workers": lambda: DataLoader(
        Augmented(), 12, shuffle=True, num_workers=2, persistent_workers=True
    ),
    "stateful": lambda: StatefulDataLoader(Augmented(), 12, shuffle=True),
    "function of the epoch": lambda: lambda epoch: (batches(8, epoch)[i] for i in torch.randperm(8)),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(("place", "resumed_at"), [(8, 5), (17, 15)])
def test_in_mid_epoch(tmp_path, kind, place, resumed_at):
    expected = Job().plain(LOADERS[kind](), epochs=3)
    first = Job()
    with crash_at(first, place):
        first.guarded(tmp_path, LOADERS[kind](), EVERY_FIVE, epochs=3)
    second = Job(seed=7)
    assert_same_bits(second.guarded(tmp_path, LOADERS[kind](), EVERY_FIVE, epochs=3), expected)
    assert second.indices[0] == resumed_at


@pytest.mark.parametrize(
    ("kind", "loader"), [(Augmented, partial(DataLoader, shuffle=True)), (IndexedByBatch, by_batch)]
)
def test_late_in_an_epoch_the_earlier_batches_are_not_loaded(tmp_path, kind, loader):
    Job().guarded(tmp_path, loader(kind(), 4), steps=20)
    dataset = kind()
    Job().guarded(tmp_path, loader(dataset, 4), steps=23)
    assert dataset.loads == 3 * 4


def test_a_fresh_one_shot_stream_is_read_forward(tmp_path):
    expected = Job().plain(batches(20))
    Job().guarded(tmp_path, iter(batches(20)), steps=8)
    assert_same_bits(Job().guarded(tmp_path, iter(batches(20))), expected)


@pytest.mark.parametrize("kind", ["own generator", "persistent workers", "stateful"])
def test_a_finished_run_can_be_extended(tmp_path, kind):
    def train(folder, epochs):
        job = Job()
        job.extras = [lr_scheduler.StepLR(job.optimizer, 1, 0.5)]
        return job.guarded(
            folder, LOADERS[kind](), epochs=epochs, on_epoch_end=lambda _: job.extras[0].step()
        ), job

    expected, _ = train(tmp_path / "whole", 3)
    train(tmp_path, 2)
    assert_same_bits(train(tmp_path, 3)[0], expected)
    bits, again = train(tmp_path, 3)
    assert_same_bits(bits, expected)
    assert again.indices == []


def test_after_the_short_last_step_of_a_stateful_loader(tmp_path):
    def train(folder, **until):
        job = Job(loss=lambda model, parts: sum(mse(model, part) for part in parts))
        return job.guarded(folder, LOADERS["stateful"](), {"checkpoint.every": 1}, accumulate=3, **until)

    train(tmp_path, steps=3)
    assert_same_bits(train(tmp_path, steps=8), train(tmp_path / "whole", steps=8))


def test_leaving_the_loop_saves_the_run_and_its_state(tmp_path):
    job = Job()
    for step in job.watch(tmp_path).train(job.step, batches(20)):
        job.run.state["best"] = {"step": step.index, "weights": torch.ones(2)}
        if step.index == 6:
            break
    run = Job().watch(tmp_path)
    assert (run.index, run.state["best"]["step"]) == (7, 6)


KEEPS_ITS_LOOP = """
import multiprocessing, torch, guard
from tests.support.training import Job, batches
job = Job()
steps = job.watch("runs").train(job.step, batches(20))
for step in steps:
    if step.index == 6:
        break
"""


@pytest.mark.parametrize(
    ("afterwards", "saved"),
    [
        ("child = multiprocessing.get_context('fork').Process(); child.start(); child.join()", 7),
        ("job.bare.fc2 = torch.nn.Identity()", 0),
    ],
    ids=["a forked worker", "another head"],
)
def test_a_loop_that_the_script_keeps_is_closed_when_it_ends(tmp_path, afterwards, saved):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", KEEPS_ITS_LOOP + afterwards]
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert "Traceback" not in ended.stderr and ("is not saved" in ended.stderr) == (not saved)
    assert Job().watch(tmp_path / "runs").index == saved


def test_a_model_that_was_pruned_on_the_way(tmp_path):
    def train(folder, steps):
        job = Job()
        body = lambda index: index == 4 and prune.l1_unstructured(job.bare.fc1, "weight", 0.5)  # noqa: E731
        return job.guarded(folder, batches(20), body=body, steps=steps)

    train(tmp_path, 10)
    assert_same_bits(train(tmp_path, 20), train(tmp_path / "whole", 20))


def test_another_model_under_the_same_name_is_refused(tmp_path):
    Job(mlp).guarded(tmp_path, batches(3))
    with pytest.raises(guard.CheckpointError, match=r"fc1\.weight.*shape.*another name"):
        Job(lambda: mlp(width=5)).watch(tmp_path)


def test_a_probe_catches_state_that_state_dict_misses(tmp_path):
    class Drifting(nn.Linear):
        def __init__(self, *sizes):
            super().__init__(*sizes)
            self.drift = SimpleNamespace(offset=0.0)

        def forward(self, x):
            self.drift.offset += 0.01 * self.training
            return super().forward(x) + self.drift.offset

    def train(model, folder, steps):
        job = Job(model)
        job.watch(folder).probe(lambda: job.model(torch.ones(2, 6)))
        return [step.index for step in job.run.train(job.step, batches(9), steps=steps)]

    train(mlp, tmp_path / "sound", 5)
    assert train(mlp, tmp_path / "sound", 6) == [5]
    train(lambda: Drifting(6, 1), tmp_path, 5)
    with pytest.raises(guard.CheckpointError, match="misses some state"):
        train(lambda: Drifting(6, 1), tmp_path, 6)


def test_a_load_that_does_not_take_is_noticed(tmp_path):
    class Forgetful(nn.Linear):
        def _load_from_state_dict(self, *args, **kwargs):
            pass

    Job(lambda: Forgetful(6, 1)).guarded(tmp_path, batches(5))
    with pytest.raises(guard.CheckpointError, match=r"weight.*saved bits"):
        Job(lambda: Forgetful(6, 1)).guarded(tmp_path, batches(5), steps=8)


def test_after_a_halt_the_batch_is_not_lost(tmp_path):
    def loader(bad):
        return DataLoader(Augmented(bad=bad), 12, num_workers=2)

    expected = Job().plain(loader([]))
    with pytest.raises(guard.Halted):
        Job().guarded(tmp_path, loader([40]), {"mode": "halt"})
    mended = Job()
    assert_same_bits(mended.guarded(tmp_path, loader([]), {"mode": "halt"}), expected)
    assert mended.indices[0] == 3


def sharded_loader():
    dataset = Augmented(288, bad=[5])
    return DataLoader(dataset, 12, sampler=DistributedSampler(dataset))


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_in_mid_checkpoint(folder, step):
    """As soon as a checkpoint of that step or a later one has data on disk, and no manifest."""

    def watch():
        while True:
            for path in checkpoints(folder):
                is_open = not (path / "manifest.json").exists() and any(path.glob("*.distcp*"))
                if int(path.name.split("-")[1]) >= step and is_open:
                    kill_self()
            time.sleep(0.0005)

    threading.Thread(target=watch, daemon=True).start()


def train_on_rank(rank, folder, fate=None):
    job = Job()
    if fate == "checkpoint" and rank == 0:
        kill_in_mid_checkpoint(folder, 10)

    def body(index):
        if fate == "epoch" and rank == 1 and index == 18:
            kill_self()
        if fate == "sigterm" and rank == 1 and index == 12:
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        bits = job.guarded(folder, sharded_loader(), EVERY_FIVE, body, epochs=3)
    except Preempted as end:
        return end.code, job.run.index
    return bits, job.indices, [(each.kind, each.step) for each in job.incidents]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return {size: on_ranks(size, train_on_rank, tmp_path_factory.mktemp("unbroken")) for size in (2, 3)}


def assert_ends_as_unbroken(unbroken, world_size, folder):
    results = on_ranks(world_size, train_on_rank, folder)
    for (bits, _, _), (expected, _, _) in zip(results, unbroken[world_size], strict=True):
        assert_same_bits(bits, expected)
    return results[0][1:]


@pytest.mark.parametrize(("world_size", "fate"), [(2, "epoch"), (3, "epoch"), (2, "checkpoint")])
def test_after_kill_9(tmp_path, unbroken, world_size, fate):
    assert set(on_ranks(world_size, train_on_rank, tmp_path, fate, may_die=True)) == {Killed}
    indices, incidents = assert_ends_as_unbroken(unbroken, world_size, tmp_path)
    assert indices[0] >= 5
    assert incidents == unbroken[world_size][0][2]


def test_sigterm_on_one_rank_saves_on_all(tmp_path, unbroken):
    first, second = on_ranks(2, train_on_rank, tmp_path, "sigterm")
    assert first == second
    indices, _ = assert_ends_as_unbroken(unbroken, 2, tmp_path)
    assert first[0] == 143
    assert 13 < first[1] <= indices[0]


@pytest.mark.parametrize("pattern", ["*.distcp", "manifest.json"])
def test_one_flipped_bit_in_the_newest_checkpoint(tmp_path, unbroken, pattern):
    on_ranks(2, train_on_rank, tmp_path)
    newest = checkpoints(tmp_path)[-1]
    victim = sorted(newest.glob(pattern))[-1]
    content = bytearray(victim.read_bytes())
    content[len(content) // 2] ^= 4
    victim.write_bytes(content)
    indices, incidents = assert_ends_as_unbroken(unbroken, 2, tmp_path)
    assert indices == [35]
    assert incidents[-1] == ("checkpoint_damaged", 36)


def test_a_run_whose_only_checkpoint_is_damaged_says_that_it_starts_again(tmp_path, caplog):
    Job().guarded(tmp_path, batches(12), steps=6)
    for victim in checkpoints(tmp_path)[-1].glob("*.distcp"):
        victim.write_bytes(victim.read_bytes()[:-9])
    job = Job()
    job.guarded(tmp_path, batches(12), steps=2)
    assert job.indices == [0, 1] and "starts again from step 0" in caplog.text


def test_on_another_number_of_workers(tmp_path):
    def train(rank, steps):
        job = Job()
        job.guarded(tmp_path, batches(12, rank), steps=steps)
        return job.indices, [each.message for each in job.incidents]

    on_ranks(2, train, 6)
    indices, (message,) = on_ranks(3, train, 9)[2]
    assert indices == [6, 7, 8]
    assert "saved by 2 workers and goes on with 3" in message


def test_a_full_disk_costs_a_warning_and_no_checkpoint(tmp_path):
    def train(rank):
        import resource

        def fill_the_disk(index):
            if index == 12:
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, resource.RLIM_INFINITY))

        job = Job(lambda: mlp(width=20_000), lambda parameters: torch.optim.Adam(parameters, 1e-5))
        job.guarded(tmp_path, batches(25), EVERY_FIVE, fill_the_disk)
        return (
            job.indices,
            [(each.kind, each.actions) for each in job.incidents],
            Job(lambda: mlp(20_000)).watch(tmp_path).index,
        )

    ((indices, incidents, resumed_at),) = on_ranks(1, train)
    assert indices == list(range(25))
    assert incidents == [("checkpoint_failed", ())] * 2  # the last save has one of its own
    assert resumed_at in (5, 10)


def test_a_checkpoint_is_not_healthy_while_validation_gives_nan(tmp_path):
    job = Job(mlp)
    job.guarded(
        tmp_path, batches(30), {"checkpoint.every": 10}, lambda i: job.run.report(loss=NAN if i > 14 else 1.0)
    )
    states = {
        path.name[:13]: "healthy" in (path / "state.json").read_text() for path in checkpoints(tmp_path)
    }
    assert states == {
        "step-00000000": True,
        "step-00000010": True,
        "step-00000020": False,
        "step-00000030": False,
    }
    assert [(each.kind, each.actions) for each in job.incidents] == [("bad_metric", ())]


@pytest.mark.parametrize("limit", [{"steps": 6}, {"epochs": 1}, {}], ids=str)
def test_a_resume_says_so_and_a_finished_run_says_how_to_start_anew(tmp_path, caplog, limit):
    with crash_at(job := Job(), 4):
        job.guarded(tmp_path, batches(6), {"checkpoint.every": 3}, **limit)
    said = []
    for _ in range(2):
        caplog.clear()
        Job().guarded(tmp_path, batches(6), **limit)
        said.append([each.message for each in caplog.records if each.levelname == "WARNING"])
    assert said[0] == ["resuming job from step 3"]
    assert said[1][0] == "resuming job from step 6"
    assert "to start anew, use another name" in said[1][1]
