"""A failed step leaves a file from which it can be run again."""

import torch

import guard
from tests.support.training import NAN, Job, batches, mse


def repros(folder, config, places=(7,), size=24):
    data = batches(12, size=size)
    for place in places:
        data[place][1][0] = NAN
    job = Job()
    job.guarded(folder, data, config)
    assert job.actions == ["skip"] * len(places)
    return sorted(folder.glob("job/repro/*"))


def test_the_step_can_be_run_again_from_it(tmp_path):
    (file,) = repros(tmp_path, {"checkpoint.every": 7})
    repro = torch.load(file, weights_only=True)
    assert (repro["incident"]["step"], repro["incident"]["phase"]) == (7, "input")

    original = Job()
    original.plain(batches(12)[:7])
    expected = original.model(repro["batch"][0])

    fresh = Job(seed=5)
    model = fresh.model
    guard.load(tmp_path / "job" / "checkpoints" / repro["checkpoint"], model, fresh.optimizer)
    torch.set_rng_state(repro["rng"]["cpu"])
    assert torch.equal(model(repro["batch"][0]), expected)
    assert mse(model, repro["batch"]).isnan()


def test_the_data_can_be_kept_out(tmp_path):
    (file,) = repros(tmp_path, {"repro.include_data": False})
    assert torch.load(file, weights_only=True)["batch"] is None


def test_all_files_together_stay_within_the_limit(tmp_path):
    files = repros(tmp_path, {"repro.max_size": 150_000}, places=(2, 4, 6, 8), size=4000)
    assert sum(file.stat().st_size for file in files) <= 150_000
    with_batch = [torch.load(file, weights_only=True)["batch"] is not None for file in files]
    assert with_batch[:2] == [True, False]


def test_a_limit_of_zero_saves_none(tmp_path):
    assert repros(tmp_path, {"repro.max_size": 0}) == []
