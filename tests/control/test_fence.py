"""A job that has lost its run writes to it no more, whenever it thaws."""

import socket
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from guard.errors import CheckpointError
from guard.runs.fence import RunLost
from guard.runs.run_folder import RunFolder, RunRecord
from guard_agents.checkpoints.store import CheckpointStore
from guard_agents.control import lease
from guard_agents.control.lease import Lease
from tests.support.checkpoints import small_tree
from tests.support.coordinators import eventually
from tests.support.training import NAN, Job, batches, mlp


class Freezing(MemoryFileSystem):
    """An object store in which one call stands still, after its job has looked at the fence."""

    protocol = "freezing"
    at = None
    meanwhile = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("freezing://"))

    def _freeze(self, path):
        if Freezing.at and path.endswith(Freezing.at):
            Freezing.at = None
            Freezing.meanwhile()

    def _open(self, path, mode="rb", **options):
        if "w" in mode:
            self._freeze(path)
        return super()._open(path, mode, **options)

    def mv(self, source, target, **options):
        self._freeze(target)
        return super().mv(source, target, **options)


@pytest.fixture
def remote(tmp_path, monkeypatch):
    fsspec.register_implementation("freezing", Freezing, clobber=True)
    monkeypatch.setattr(Freezing, "at", None)
    return f"freezing://{tmp_path.name}"


@pytest.fixture(params=["local", "remote"])
def dir(request, tmp_path, remote):
    return remote if request.param == "remote" else str(tmp_path)


@pytest.fixture(autouse=True)
def leases_are_never_renewed(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 3600)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)


def taken_by(job, dir, attempt=0):
    """Returns the folder of a job on a host of its own, which has taken the run and let go of the lease."""
    folder = RunFolder(dir, "job")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: job)
        held = Lease(folder, job, attempt)
    held.acquire()
    held.release()
    return folder


def contents(dir):
    folder = RunFolder(dir, "job")
    # A job withdraws its own coordinator's address, and its own drafts.
    paths = (
        path for path in folder.fs.find(folder.path) if not path.endswith(("coordinator.json", ".draft"))
    )
    return {path: folder.fs.cat_file(path) for path in paths}


def wait_for_writes(job):
    job.run._claim._storage.make_way()
    job.run._claim._repro_files.wait()


def store_of(folder):
    return CheckpointStore(
        folder.checkpoints_url, keep=1, group=None, on_report=lambda _: None, fence=folder.fence
    )


@pytest.mark.parametrize("config", [{"checkpoint.every": 4}, {}], ids=["saves_often", "saves_at_the_end"])
def test_no_writer_of_a_replaced_job_changes_the_folder(dir, config):
    data, job, left = batches(14), Job(mlp), {}
    data[7][0][0, 0] = NAN

    def body(index):
        if index == 5:
            wait_for_writes(job)
            taken_by("successor", dir)
            eventually(lambda: not Path(dir, "job/journal.sqlite-journal").exists())  # a commit under way
            left.update(contents(dir))

    with pytest.raises(RunLost, match="successor"):
        job.guarded(dir, data, config, body)
    assert contents(dir) == left


def test_a_job_that_was_replaced_between_two_stages_does_not_come_back(dir):
    job = Job(mlp)
    job.guarded(dir, batches(3))
    taken_by("successor", dir)
    left = contents(dir)
    with pytest.raises(RunLost):
        list(job.run.train(job.step, batches(3, seed=1)))
    assert contents(dir) == left


def test_a_launcher_has_the_run_through_its_restarts_until_another_job_takes_it(dir):
    launcher = RunFolder(dir, "job")
    launcher.fence_for("ours")
    for attempt in range(2):
        taken_by("ours", dir, attempt)
        launcher.write_record(RunRecord())
    with launcher.create("rescue/early") as file:
        file.write(b"state")
    taken_by("successor", dir)
    left = contents(dir)
    for write in (
        lambda: launcher.write_record(RunRecord()),
        lambda: launcher.remove_folder("rescue"),
        lambda: launcher.create("rescue/late").__enter__(),
        lambda: taken_by("ours", dir, 2),
    ):
        with pytest.raises(RunLost):
            write()
    assert contents(dir) == left


def test_a_rescue_that_ends_after_the_takeover_is_not_left_to_resume_from(dir):
    with pytest.raises(RunLost), taken_by("ours", dir).create("rescue/late") as file:
        file.write(b"state")
        taken_by("successor", dir)
    assert not [path for path in contents(dir) if path.endswith("late")]


def test_a_record_on_its_way_does_not_land_on_the_successors(remote):
    ours, theirs = taken_by("ours", remote), RunRecord()
    Freezing.at = "run.json"
    Freezing.meanwhile = lambda: taken_by("successor", remote).write_record(theirs)
    with pytest.raises(FileNotFoundError):
        ours.write_record(RunRecord())
    assert ours.read_record() == theirs


@pytest.mark.parametrize("file", ["rank-0.json", "__0_0.distcp", "manifest.json", "state.json"])
def test_a_save_that_thaws_leaves_the_successors_checkpoint_of_that_step_whole(remote, file):
    ours, saved = store_of(taken_by("ours", remote)), []

    def succeed():
        theirs = store_of(taken_by("successor", remote))
        saved.append(theirs.save(small_tree(2), step=5, revision=0, final=True).result())
        theirs.close()

    Freezing.at, Freezing.meanwhile = file, succeed
    ours.save(small_tree(1), step=5, revision=0, final=True).exception()
    with pytest.raises(CheckpointError, match="taken over"):
        ours.save(small_tree(1), step=6, revision=0).result()
    ours.close()
    reader = store_of(RunFolder(remote, "job"))
    assert reader.list()[-1].name == saved[0].name
    assert reader.read(saved[0].name, small_tree())["run"] == {"seed": 2}
    reader.close()
