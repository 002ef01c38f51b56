"""A run that begins at the step of the user's own checkpoint."""

import pytest
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import guard
from tests.support.training import NAN, Job, assert_same_bits, batches, mlp


def loader():
    rows = TensorDataset(*batches(1, size=60)[0])
    return DataLoader(rows, batch_size=12, sampler=DistributedSampler(rows, 1, 0))


@pytest.mark.parametrize("data", [loader, lambda: lambda epoch: batches(3 + epoch, seed=epoch)])
def test_it_ends_with_the_weights_of_a_run_from_step_0(tmp_path, data):
    whole, job = Job(mlp), Job(mlp)
    whole.plain(data(), steps=16)
    job.plain(data(), steps=8)
    job.guarded(tmp_path, data(), steps=16, start=8)
    assert job.indices == list(range(8, 16))
    assert_same_bits(job.bits()[:3], whole.bits()[:3])


def test_accumulated_steps_count_as_one_and_a_stream_begins_where_it_is(tmp_path):
    def seen(name, data, **options):
        job, numbers = Job(mlp), []

        def step(parts):
            numbers.append(parts)
            return job.step(batches(1)[0])

        steps = [
            (each.index, each.epoch) for each in job.watch(tmp_path, name=name).train(step, data, **options)
        ]
        return steps, numbers

    assert seen("a", range(5), accumulate=2, start=4, epochs=2) == ([(4, 1), (5, 1)], [[2, 3], [4]])
    assert seen("b", iter(range(5)), start=40, steps=42) == ([(40, 0), (41, 0)], [0, 1])


def test_a_saved_run_wins_and_a_skip_has_its_true_step(tmp_path):
    data = batches(20)
    data[12][0][0] = NAN
    Job().guarded(tmp_path, data, steps=14, start=10)
    job = Job()
    job.guarded(tmp_path, data, steps=16, start=10)
    assert job.indices == [14, 15] and [each.step for each in job.incidents] == [12]


@pytest.mark.parametrize("limit", [{"steps": 9}, {"epochs": 2}])
def test_a_start_past_the_end_trains_nothing_and_says_so(tmp_path, caplog, limit):
    job = Job()
    job.guarded(tmp_path, batches(5), start=12, **limit)
    assert job.indices == [] and "has finished this training already, at step 12" in caplog.text


def test_a_start_that_is_no_step_is_refused(tmp_path):
    with pytest.raises(guard.UsageError, match="start should be a whole number"):
        Job().guarded(tmp_path, batches(5), start=-1)
