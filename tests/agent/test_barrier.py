"""A bug in the guard costs a part of the guard, and never the job."""

import random
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import guard
import guard_agents
from guard_agents.audits.eval_mode import EvalMode
from guard_agents.checkpoints.store import CheckpointStore
from guard_agents.control.client import CoordinatorClient
from guard_agents.data.cursor import Cursor
from guard_agents.diagnosis.experiments import Experiments
from guard_agents.diagnosis.repro import ReproWriter
from guard_agents.model import state_tree
from guard_agents.restore.snapshotter import Snapshotter
from guard_agents.step.checks import StepChecks
from guard_agents.step.detectors import Detectors
from guard_agents.step.gate import Gate
from guard_agents.step.undo import Undo
from tests.support.ranks import on_ranks
from tests.support.training import NAN, Job, assert_same_bits, batches, mlp

OURS = tuple(f"{Path(package.__file__).parent}/" for package in (guard, guard_agents))


@pytest.fixture(autouse=True)
def closed_barrier(monkeypatch):
    monkeypatch.delenv("GUARD_BARRIER")


def poisoned(count, place, seed=0):
    data = batches(count, seed)
    data[place][0][3, 2] = NAN
    return data


def break_from(job, step, owner, name, setattr=setattr):
    """From this step on, the method raises on every call."""
    sound = getattr(owner, name)

    def broken(*args, **kwargs):
        if job.run is not None and job.run.index >= step:
            raise KeyError("a bug")
        return sound(*args, **kwargs)

    setattr(owner, name, broken)


def failures(job):
    return [each for each in job.incidents if each.kind == "guard_failure"]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (EvalMode, "after_step"),
        (Snapshotter, "take"),
        (CheckpointStore, "save"),
        (CoordinatorClient, "report"),
        (Experiments, "conduct"),
        (ReproWriter, "_step_file"),
        (Detectors, "observe"),
        (StepChecks, "measure"),
        (Cursor, "fetch"),
    ],
)
def test_a_part_that_keeps_failing_is_one_incident_and_a_bad_batch_is_still_skipped(
    tmp_path, monkeypatch, owner, name
):
    expected = Job().plain(poisoned(30, 20), without={20})
    job = Job()
    break_from(job, 3, owner, name, monkeypatch.setattr)
    assert_same_bits(job.guarded(tmp_path, poisoned(30, 20), {"checkpoint.every": 8}), expected)
    assert len(failures(job)) == 1 and failures(job)[0].source
    assert job.actions == ["skip"]


@pytest.mark.parametrize(("owner", "name"), [(Gate, "_judge_gradients"), (Undo, "capture")])
def test_at_worst_the_loop_goes_on_plain(tmp_path, monkeypatch, owner, name):
    expected = Job().plain(batches(12))
    job = Job()
    break_from(job, 3, owner, name, monkeypatch.setattr)
    assert_same_bits(job.guarded(tmp_path, batches(12)), expected)
    assert job.actions == [] and failures(job)


def test_checkpoints_go_on_without_supervision(tmp_path, monkeypatch):
    expected = Job().plain(batches(30))
    first = Job()
    with monkeypatch.context() as patch:
        break_from(first, 3, Detectors, "observe", patch.setattr)
        first.guarded(tmp_path, batches(30), steps=20)
    second = Job()
    assert_same_bits(second.guarded(tmp_path, batches(30)), expected)
    assert second.indices[0] == 20


def test_a_rollback_that_is_cut_short_is_made_again(tmp_path, monkeypatch):
    expected = Job().plain(batches(40))
    job, sound, calls = Job(), state_tree._restore_optimizer, []

    def fails_once(*arguments):
        calls.append(0)
        if len(calls) == 1:
            raise KeyError("a bug")
        sound(*arguments)

    def body(index):
        if index == 30 and not calls:
            job.bare.fc1.weight.data[0, 0] = NAN

    monkeypatch.setattr(state_tree, "_restore_optimizer", fails_once)
    assert_same_bits(job.guarded(tmp_path, batches(40), body=body), expected)
    assert job.actions == ["rollback"]


def test_a_run_that_only_skips_is_halted_without_supervision_too(tmp_path, monkeypatch):
    data = batches(40)
    for inputs, _ in data[10:]:
        inputs[0, 0] = NAN
    job = Job()
    break_from(job, 3, Detectors, "observe", monkeypatch.setattr)
    with pytest.raises(guard.Halted):
        job.guarded(tmp_path, data)
    assert all(weight.isfinite().all() for weight in job.bare.parameters())


@pytest.mark.parametrize("wrap", [None, fully_shard])
@pytest.mark.parametrize(
    ("owner", "name", "ranks"),
    [
        (EvalMode, "after_step", {1}),
        (Snapshotter, "take", {0, 1}),
        (Detectors, "observe", {0, 1}),
        pytest.param(Detectors, "observe", {1}, marks=pytest.mark.slow),
        pytest.param(Snapshotter, "take", {0}, marks=pytest.mark.slow),
    ],
)
def test_all_ranks_go_on_whichever_of_them_fail(tmp_path, wrap, owner, name, ranks):
    def train(rank):
        expected = Job(mlp, wrap=wrap).plain(batches(30, rank))
        job = Job(mlp, wrap=wrap)
        if rank in ranks:
            break_from(job, 3, owner, name)
        assert_same_bits(job.guarded(tmp_path, batches(30, rank)), expected)
        return [(each.rank, each.message) for each in failures(job)]

    first, second = on_ranks(2, train)
    assert first[0] == second[0]
    assert first[0][0] == (None if len(ranks) == 2 else min(ranks))


def raising_stream():
    yield from batches(3)
    raise KeyError("the script's")


def raise_it(*_):
    raise KeyError("the script's")


@pytest.mark.parametrize("place", ["step", "stream", "epoch", "callback", "collate", "signal"])
def test_an_error_of_the_scripts_passes(tmp_path, monkeypatch, place):
    job, data, options = Job(), batches(6), {}
    if place == "step":
        job.after_update = lambda: job.run.index == 3 and raise_it()
    elif place == "stream":
        data = raising_stream()
    elif place == "epoch":
        data = raise_it
    elif place == "callback":
        options = {"on_epoch_end": raise_it}
    elif place == "collate":
        data = DataLoader(TensorDataset(torch.zeros(8, 6)), 2, collate_fn=raise_it)
    else:
        monkeypatch.setattr(Detectors, "observe", lambda *_: signal.raise_signal(signal.SIGUSR2))
    before = signal.signal(signal.SIGUSR2, raise_it)
    try:
        with pytest.raises(KeyError, match="the script's"):
            job.guarded(tmp_path, data, **options)
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert failures(job) == []


def test_state_that_cannot_be_copied_costs_no_protection(tmp_path):
    class Warmup:
        def __init__(self):
            self.lock = threading.Lock()

        def __call__(self, index):
            return min(1, (index + 1) / 5)

    def job():
        return Job(schedule=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, Warmup()))

    def weights(trained):
        return dict(trained.bare.state_dict())

    plain, guarded = job(), job()
    plain.bits = guarded.bits = lambda: None
    torch.manual_seed(0)
    plain.plain(poisoned(12, 6), without={6})
    torch.manual_seed(0)
    guarded.guarded(tmp_path, poisoned(12, 6))
    assert_same_bits(weights(guarded), weights(plain))
    assert guarded.actions == ["skip"]


def train_with_a_bug(folder, on_call):
    """Return whether the job ends well. `on_call` sees each function of the guard that its middle calls."""
    job = Job()
    inputs, targets = (torch.cat(part) for part in zip(*poisoned(24, 9), strict=True))

    def trace(frame, *_):
        code = frame.f_code
        if code.co_filename.startswith(OURS) and "<" not in code.co_name and not code.co_flags & 0x20:
            on_call((code.co_filename, code.co_qualname))

    def body(index):
        sys.settrace(trace if 1 <= index < 20 else None)

    try:
        job.guarded(folder, DataLoader(TensorDataset(inputs, targets), 24), {"checkpoint.every": 7}, body)
    except KeyError:
        return False
    finally:
        sys.settrace(None)
    return len(set(job.indices)) >= 23 and all(each.isfinite().all() for each in job.bare.parameters())


def fatal_functions(folder, draws):
    called = set()
    assert train_with_a_bug(folder / "survey", called.add)
    fatal = []
    for number, victim in enumerate(random.Random(0).sample(sorted(called), min(draws, len(called)))):
        armed = [victim]

        def fail(function, armed=armed):
            if function in armed:
                armed.clear()
                raise KeyError("a bug")

        if not train_with_a_bug(folder / str(number), fail):
            fatal.append(victim[1])
    return fatal


# The barrier cannot stand in front of itself, nor of the few lines that call it.
OUTSIDE = (
    "Barrier.",
    "Session.",
    "ReplayingSession.",
    "Fetcher.next",
    "Gate.before_update",
    "Gate.after_update",
    "as_step_hook",
    "result_of",
)


@pytest.mark.parametrize("draws", [12, pytest.param(1000, marks=[pytest.mark.slow, pytest.mark.extra])])
def test_the_job_survives_an_error_in_any_function(tmp_path, draws):
    assert [name for name in fatal_functions(tmp_path, draws) if not name.startswith(OUTSIDE)] == []
