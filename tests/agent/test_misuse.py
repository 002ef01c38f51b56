"""Wrong arguments get an error that names the cause, and the user's own errors pass unchanged."""

import pytest
import torch
from torch import nn

import guard
from tests.support.training import Job, batches


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        ((), "at least a model or an optimizer"),
        ((nn.Linear(1, 1), "text"), "it has no state_dict"),
        (({"a/b": nn.Linear(1, 1)},), "without '/'"),
        ((nn.LazyLinear(1),), "has no values yet"),
        ((nn.Linear(1, 1, device="meta"),), "has no values yet"),
    ],
)
def test_objects_that_cannot_be_watched(tmp_path, objects, cause):
    with pytest.raises(guard.UsageError, match=cause):
        guard.watch(*objects, dir=tmp_path)


@pytest.mark.parametrize("name", ["../up", "/absolute", "a/b", "..", ""])
def test_a_name_cannot_leave_the_folder(tmp_path, name):
    with pytest.raises(guard.UsageError, match="name"):
        Job().watch(tmp_path / "runs", name=name)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ([], {}, "the data is empty"),
        (iter([]), {"steps": 3}, "the data is empty"),
        (iter(batches(2)), {"steps": 3}, "exhausted at step 2"),
        (7, {}, "should be an iterable"),
        (lambda epoch: None, {}, "should return an iterable"),
        (batches(2), {"steps": 1.5}, "steps should be a whole number"),
        (batches(2), {"accumulate": 0}, "accumulate should be a whole number of at least 1"),
    ],
)
def test_data_that_cannot_be_trained_on(tmp_path, data, options, cause):
    with pytest.raises(guard.UsageError, match=cause):
        Job().guarded(tmp_path, data, **options)


@pytest.mark.parametrize(
    ("result", "cause"), [(None, "NoneType"), (torch.ones(3), r"shape \(3,\)"), ({"lost": 1.0}, "'lost'")]
)
def test_a_step_that_returns_no_loss(tmp_path, result, cause):
    with pytest.raises(guard.UsageError, match=cause):
        list(Job().watch(tmp_path).train(lambda batch: result, batches(2)))


@pytest.mark.parametrize("error", [KeyError("label"), RuntimeError("shapes differ"), AssertionError("mine")])
def test_the_users_own_error_passes_unchanged(tmp_path, error):
    def fail():
        if job.run.index == 3:
            raise error

    job = Job()
    job.before_update = fail
    with pytest.raises(type(error)) as caught:
        job.guarded(tmp_path, batches(6))
    assert caught.value is error and job.actions == []


def test_a_second_live_job_under_one_name_is_refused(tmp_path):
    first = Job()
    for _ in first.watch(tmp_path).train(first.step, batches(1)):
        with pytest.raises(guard.GuardError, match=r"already|another"):
            Job().watch(tmp_path)
