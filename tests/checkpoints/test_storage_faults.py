"""Storage that fails for a while, is slow, or stops answering. The checkpoints on it are sound."""

import errno
import subprocess
import sys
import threading
import time

import pytest
import torch

import guard
from guard.records import CheckpointState as State
from guard_agents.checkpoints import store as store_module
from guard_agents.checkpoints.store import CheckpointUnreachable
from tests.support.checkpoints import FaultyStorage, identical, open_store, small_tree, write_ours
from tests.support.ranks import on_ranks
from tests.support.training import Job, assert_same_bits, batches, mlp

ERRORS = [MemoryError(), OSError(errno.EIO, "I/O error"), PermissionError("expired"), FileNotFoundError()]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(store_module, "_RETRY_PAUSES", (0, 0))


def failing(error, suffix, times=-1):
    def fault(operation, path):
        nonlocal times
        if operation == "cat_file" and path.endswith(suffix) and times:
            times -= 1
            raise error

    return fault


def save(store, step):
    return store.save(small_tree(step), step=step, revision=0)


def healthy_up_to(step):
    return lambda report: report.replace(state=State.HEALTHY) if report.step <= step else report


@pytest.mark.parametrize("suffix", [".distcp", "manifest.json", "state.json"])
@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_a_resume_that_cannot_read_fails_and_rejects_nothing(tmp_path, error, suffix):
    Job(mlp).guarded(FaultyStorage.url(tmp_path), batches(9), steps=3)
    with pytest.raises(CheckpointUnreachable):
        Job(mlp).watch(FaultyStorage.url(tmp_path, failing(error, suffix)))
    job = Job(mlp)
    job.guarded(FaultyStorage.url(tmp_path), batches(9), steps=4)
    assert job.indices == [3] and not job.incidents


def test_no_memory_for_a_tensor_is_no_damage(tmp_path):
    class Greedy(dict):
        def get(self, *_):
            return torch.empty(1 << 60, dtype=torch.uint8)

    with pytest.raises(CheckpointUnreachable, match="memory"):
        open_store(tmp_path).read(write_ours(tmp_path, small_tree()).name, Greedy())


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_an_error_in_the_read_back_is_retried_and_never_a_rejection(tmp_path, error):
    reports = []
    store = open_store(FaultyStorage.url(tmp_path / "checkpoints", failing(error, ".distcp", 2)), 2, reports)
    assert save(store, 1).result().state is State.VERIFIED
    FaultyStorage.fault = failing(error, ".distcp")
    assert isinstance(save(store, 2).exception(), CheckpointUnreachable)
    assert State.REJECTED not in {report.state for report in reports}


def test_a_lost_mount_is_no_damage_but_a_lost_file_is(tmp_path):
    folder = write_ours(tmp_path / "mount", small_tree())
    store = open_store(folder.parent)
    folder.parent.rename(tmp_path / "away")
    with pytest.raises(CheckpointUnreachable):
        store.read(folder.name, {})
    (tmp_path / "away").rename(folder.parent)
    (folder / "rank-0.json").unlink()
    with pytest.raises(guard.CheckpointError, match="is missing") as damage:
        store.read(folder.name, {})
    assert not isinstance(damage.value, CheckpointUnreachable)


def test_load_does_not_pass_over_a_checkpoint_that_it_could_not_read(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    for epoch in (1, 2):
        torch.save(mlp().state_dict(), tmp_path / "checkpoints" / f"epoch-{epoch}.pt")
    (tmp_path / "checkpoints" / "epoch-3.pt").symlink_to("/proc/self/mem")  # reading its start gives EIO
    with pytest.raises(CheckpointUnreachable, match="Input/output"):
        guard.load(tmp_path, mlp())


def test_what_is_kept_does_not_depend_on_when_saves_end(tmp_path):
    def kept(folder, *, late):
        answering = threading.Event()
        store = open_store(FaultyStorage.url(folder / "checkpoints", lambda *_: answering.wait()), keep=2)
        for step in range(8):
            answering.clear() if late else answering.set()
            saving = save(store, step)
            if not late:
                saving.result()
            store.review(healthy_up_to(step if step % 3 == 0 else -1))
            answering.set()
            saving.result()
        pinned = store.pin()
        store.close()
        assert [each.name for each in pinned] == sorted(path.name for path in folder.glob("checkpoints/*"))
        return [(each.step, each.state) for each in pinned]

    expected = [(5, State.HEALTHY), (6, State.HEALTHY), (7, State.VERIFIED)]
    assert kept(tmp_path / "quick", late=False) == kept(tmp_path / "slow", late=True) == expected


def test_a_save_that_ends_during_a_recovery_deletes_nothing_that_was_on_offer(tmp_path):
    answering = threading.Event()
    store = open_store(FaultyStorage.url(tmp_path / "checkpoints"), keep=1)
    target = save(store, 1).result().name
    FaultyStorage.fault = lambda *_: answering.wait()
    stalled = save(store, 2)
    store.review(healthy_up_to(2))
    assert [each.name for each in store.pin()] == [target]
    answering.set()
    stalled.result()
    for _ in range(2):  # the second comes after any clean-up that the save asked for
        assert identical(store.read(target, {}), small_tree(1))
    store.close()
    assert [each.step for each in store.list()] == [2]


def test_many_slow_calls_are_no_stall(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "STALL_SECONDS", 2)
    store = open_store(FaultyStorage.url(tmp_path / "checkpoints", lambda *_: time.sleep(0.15)))
    saving = save(store, 1)
    assert store.wait_for_save() and saving.result(0).seconds > 2


def train_through_a_stall(rank, folder, stalled_rank, memory):
    store_module.STALL_SECONDS = 1
    answering, config = threading.Event(), {"checkpoint.every": 5, "snapshot.memory": memory}
    answering.set()

    def body(index):
        if rank == stalled_rank and index in (12, 36):
            answering.clear() if index == 12 else answering.set()

    job, data = Job(mlp), batches(38, rank)
    bits = job.guarded(FaultyStorage.url(folder, lambda *_: answering.wait()), data, config, body)
    assert_same_bits(bits, Job(mlp).plain(data))
    again = Job(mlp)
    again.guarded(FaultyStorage.url(folder), data)
    assert again.indices == []
    return [(each.kind, each.step, each.count, each.message) for each in job.incidents]


@pytest.mark.parametrize(("stalled_rank", "memory"), [(0, "1GiB"), (1, "1GiB"), (1, 0)])
def test_all_ranks_train_through_a_stall_on_one_and_end_saved(tmp_path, stalled_rank, memory):
    first, second = on_ranks(2, train_through_a_stall, tmp_path, stalled_rank, memory)
    assert first == second
    assert {kind for kind, *_ in first} == {"checkpoint_failed"}
    assert "stopped answering" in first[-1][-1]


def test_listing_and_reading_give_up_and_work_again_later(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "STALL_SECONDS", 1)
    monkeypatch.setattr(store_module, "ESSENTIAL_SECONDS", 1)
    name, never = write_ours(tmp_path / "checkpoints", small_tree()).name, threading.Event()
    store = open_store(FaultyStorage.url(tmp_path / "checkpoints", lambda *_: never.wait()))
    for attempt in (store.list, lambda: store.read(name, {})):
        with pytest.raises(CheckpointUnreachable, match="stopped answering"):
            attempt()
    FaultyStorage.fault = None  # the calls that hung never return
    assert identical(store.read(name, {}), small_tree()) and not store.is_stalled


@pytest.mark.slow
def test_the_process_exits_though_storage_never_answers(tmp_path):
    script = f"""
import threading
from guard_agents.checkpoints import store
from tests.support.checkpoints import FaultyStorage, open_store, small_tree
store.STALL_SECONDS = store.ESSENTIAL_SECONDS = 2
stalled = FaultyStorage.url("{tmp_path}/checkpoints", lambda *_: threading.Event().wait())
for url in (stalled, "{tmp_path}/sound"):
    open_store(url).save(small_tree(), step=1, revision=0)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
    assert [each.state for each in open_store(tmp_path / "sound").list()] == [State.VERIFIED]


def open_behind_a_cache(rank, folder):
    fresh_at = time.monotonic() + 7

    def negative_cache(operation, path):
        if rank == 1 and time.monotonic() < fresh_at:
            raise FileNotFoundError(path)

    return save(open_store(FaultyStorage.url(folder / "checkpoints", negative_cache)), 1).result().state


@pytest.mark.slow
def test_a_cached_no_such_file_is_waited_out(tmp_path):
    assert on_ranks(2, open_behind_a_cache, tmp_path) == [State.VERIFIED] * 2
