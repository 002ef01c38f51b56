"""One job to a run folder, also in an object store and across hosts."""

import os
import socket
import subprocess
import sys
import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from guard.coordinator.history import load_history
from guard.errors import GuardError
from guard.runs import run_folder
from guard.runs.fence import RunLost
from guard.runs.run_folder import RunFolder
from guard_agents.control import lease, record_writer
from guard_agents.control.lease import Lease
from tests.support.coordinators import eventually
from tests.support.training import Job, batches, mlp


class Store(MemoryFileSystem):
    """An object store whose small files can stall, and which one host may be unable to write to."""

    protocol = "stalling"
    answers = threading.Event()
    cut_off = None

    def _wait(self, path):
        if "checkpoints" not in path:
            self.answers.wait()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("stalling://"))

    def cat_file(self, path, *args, **options):
        self._wait(path)
        return super().cat_file(path, *args, **options)

    def pipe_file(self, path, value, *args, **options):
        self._wait(path)
        if self.cut_off and f'"host":"{self.cut_off}"'.encode() in value:
            raise ConnectionError("no route to the store")
        return super().pipe_file(path, value, *args, **options)


@pytest.fixture
def url(tmp_path, monkeypatch):
    fsspec.register_implementation("stalling", Store, clobber=True)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1.5)
    Store.answers.set()
    yield f"stalling://{tmp_path.name}"
    Store.answers.set()


def elsewhere(monkeypatch, folder, job, attempt=0):
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: f"host-of-{job}")
        return Lease(RunFolder(folder.url.rpartition("/")[0], folder.name), job, attempt)


def test_a_job_on_another_host_is_refused_until_the_holder_lets_go(url, monkeypatch):
    folder = RunFolder(url, "job")
    (holder := Lease(folder, "secret-id", 0)).acquire()
    assert b"secret-id" not in folder.read_file(lease.FILE_NAME)
    with pytest.raises(GuardError, match=f"'job' is already live.*pid {os.getpid()}"):
        elsewhere(monkeypatch, folder, "second").acquire()
    holder.release()
    assert folder.fence.loss is None and folder.read_file(lease.FILE_NAME) is None


def test_a_restarted_worker_replaces_its_earlier_attempt_and_never_the_reverse(url, monkeypatch):
    folder = RunFolder(url, "job")
    Lease(folder, "job", 0).acquire()
    (later := elsewhere(monkeypatch, folder, "job", 1)).acquire()
    eventually(lambda: folder.fence.loss)
    with pytest.raises(GuardError, match="already live"):
        Lease(RunFolder(url, "job"), "job", 0).acquire()
    later.release()
    assert folder.read_file(lease.FILE_NAME) is None
    with pytest.raises(RunLost):
        Lease(RunFolder(url, "job"), "job", 0).acquire()


def test_a_killed_job_on_this_host_is_not_waited_for(tmp_path, monkeypatch):
    script = "import os, guard.runs.run_folder as f, guard_agents.control.lease as l\n"
    script += f"l.Lease(f.RunFolder({str(tmp_path)!r}, 'job'), 'killed', 0).acquire(); os._exit(9)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 10**6)
    assert (tmp_path / "job" / lease.FILE_NAME).exists()
    Job(mlp).guarded(tmp_path, batches(2))
    assert not (tmp_path / "job" / lease.FILE_NAME).exists()


def test_a_job_that_was_cut_off_and_replaced_ends_without_saving(url, monkeypatch):
    folder, job = RunFolder(url, "job"), Job(mlp)
    successor = elsewhere(monkeypatch, folder, "successor")

    def body(index):
        if index == 5:
            monkeypatch.setattr(Store, "cut_off", socket.gethostname())
            successor.acquire()

    with pytest.raises(GuardError, match=r"taken over by .*host-of-successor"):
        job.guarded(url, batches(10), body=body, steps=10**7)
    successor.release()
    assert folder.read_file(lease.FILE_NAME) is None
    assert all("step-00000000" in path for path in folder.fs.ls(f"{folder.path}/checkpoints", detail=False))


def test_a_stall_holds_up_neither_the_steps_nor_the_end(url, monkeypatch, caplog):
    monkeypatch.setattr(record_writer, "FLUSH_SECONDS", 0.5)
    monkeypatch.setattr(lease, "_RELEASE_SECONDS", 0.1)
    job = Job(mlp)
    job.guarded(url, batches(30), body=lambda index: index == 3 and Store.answers.clear())
    assert job.indices == list(range(30)) and "has not taken the run's record" in caplog.text
    with monkeypatch.context() as patch, pytest.raises(GuardError, match=r"cannot read .*did not finish"):
        patch.setattr(run_folder, "STORAGE_SECONDS", 0.1)
        Job(mlp).watch(url)
    Store.answers.set()
    eventually(lambda: len(load_history(url, "job").steps) == 30)
