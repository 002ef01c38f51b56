"""What a failed step leaves in the run's folder."""

import threading

import pytest
import torch

from guard.runs.run_folder import RunFolder
from tests.support.training import NAN, Job, batches, mlp


def repros(folder, config, places=(7,), size=24, **options):
    data = batches(12, size=size)
    for place in places:
        data[place][1][0] = NAN
    job = Job(**options)
    job.guarded(folder, data, config)
    assert job.actions == ["skip"] * len(places)
    return sorted(folder.glob("job/repro/*"))


def test_torch_alone_reads_the_batch_and_the_generators(tmp_path):
    file, weights = repros(tmp_path, {})
    repro = torch.load(file, weights_only=True)
    assert (repro["incident"]["step"], repro["incident"]["phase"]) == (7, "input")
    assert torch.equal(repro["batch"][0], batches(12)[7][0])
    Job().plain(batches(12)[:7])
    assert torch.equal(repro["rng"]["cpu"], torch.get_rng_state())
    assert torch.load(weights, weights_only=True)["version"] == 2


def test_the_data_can_be_kept_out(tmp_path):
    for file in repros(tmp_path, {"repro.include_data": False}):
        assert batches(12)[7][0].numpy().tobytes() not in file.read_bytes()


@pytest.mark.parametrize(("config", "is_copied"), [({}, False), ({"repro.include_data": True}, True)])
def test_no_batch_goes_to_a_remote_folder_unless_asked_for(tmp_path, config, is_copied):
    data, folder = batches(12), RunFolder(f"memory://{tmp_path.name}", "job")
    data[7][1][0] = NAN
    Job().guarded(f"memory://{tmp_path.name}", data, config)
    files = folder.fs.cat(folder.path, recursive=True, on_error="omit")
    assert any("/repro/" in path for path in files)
    assert any(data[7][0].numpy().tobytes() in content for content in files.values()) == is_copied


def test_the_oldest_weights_make_room_first_and_then_the_oldest_steps(tmp_path):
    def kept(name, limit):
        files = repros(tmp_path / name, {"repro.max_size": limit}, (2, 4, 6), model=lambda: mlp(4000))
        assert sum(file.stat().st_size for file in files) <= limit
        return [(int(file.name.split("-")[1]), "weights" in file.name) for file in files]

    assert kept("a", 400_000) == [(2, False), (4, False), (6, False), (6, True)]
    assert kept("b", 150_000) == [(4, False), (6, False)]


def test_a_limit_of_zero_saves_none(tmp_path):
    assert repros(tmp_path, {"repro.max_size": 0}) == []


def test_training_goes_on_while_it_is_written(tmp_path, monkeypatch):
    write, has_gone_on, waits = RunFolder.write_file, threading.Event(), []

    def held_up(folder, name, content):
        if name.startswith("repro/"):
            waits.append(has_gone_on.wait(20))
        write(folder, name, content)

    monkeypatch.setattr(RunFolder, "write_file", held_up)
    data = batches(6)
    data[2][1][0] = NAN
    Job().guarded(tmp_path, data, body=lambda index: index == 5 and has_gone_on.set())
    assert waits == [True, True] and len(list(tmp_path.glob("job/repro/*"))) == 2


def test_a_folder_that_takes_no_files_does_not_stop_the_run(tmp_path, caplog):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "repro").touch()
    assert repros(tmp_path, {}) == []
    assert "could not save a reproduction of step 7" in caplog.text
