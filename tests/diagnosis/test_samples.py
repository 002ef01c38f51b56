"""An incident names the samples at fault by their indices in the dataset."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, default_collate

from tests.support.ranks import on_ranks
from tests.support.training import NAN, Job, assert_same_bits, mse

MARK = 77.0


def dataset(bad, value):
    inputs = torch.randn(96, 6, generator=torch.Generator().manual_seed(0))
    inputs[bad, 2] = value
    return TensorDataset(inputs, inputs[:, :1].clone())


def fails_on_the_mark(model, batch):
    return mse(model, batch) + (MARK - 1 - batch[0]).sqrt().mean()


def raises_on_the_mark(model, batch):
    if (batch[0] == MARK).any():
        raise KeyError("an unknown label")
    return mse(model, batch)


def skips(job):
    return [each for each in job.incidents if each.actions == ("skip",)]


@pytest.mark.parametrize(
    ("value", "loss", "workers"),
    [(NAN, mse, 0), (NAN, mse, 2), (MARK, fails_on_the_mark, 0), (MARK, raises_on_the_mark, 0)],
)
def test_a_sample_is_named_through_shuffling_and_known_again(tmp_path, value, loss, workers):
    loader = DataLoader(dataset(41, value), 12, shuffle=True, num_workers=workers)
    job = Job(loss=loss)
    bits = job.guarded(tmp_path, loader, epochs=2)
    first, second = skips(job)
    assert first.samples == second.samples == (41,)
    assert f"sample 41 of the dataset, as in the incident at step {first.step}" in second.message
    assert_same_bits(bits, Job(loss=loss).plain(loader, epochs=2, without=(first.step, second.step)))


def test_several_samples_under_accumulation(tmp_path):
    job = Job(loss=lambda model, parts: sum(fails_on_the_mark(model, part) for part in parts))
    job.guarded(tmp_path, DataLoader(dataset([33, 38, 45], MARK), 8), accumulate=2)
    assert [each.samples for each in skips(job)] == [(33, 38, 45)]


def test_targets_that_are_missing_on_purpose_are_not_blamed(tmp_path):
    data = dataset(41, float("inf"))
    data.tensors[1][::3] = NAN
    job = Job(loss=lambda model, batch: mse(model, (batch[0], batch[1].nan_to_num())))
    job.guarded(tmp_path, DataLoader(data, 8))
    assert [each.samples for each in skips(job)] == [(41,)]


@pytest.mark.parametrize(("value", "loss"), [(NAN, mse), (MARK, fails_on_the_mark)])
def test_a_batch_that_is_a_tuple_of_samples(tmp_path, value, loss):
    loader = DataLoader(dataset(41, value), 6, collate_fn=lambda samples: tuple(zip(*samples, strict=True)))
    job = Job(loss=lambda model, batch: loss(model, [torch.stack(each) for each in batch]))
    job.guarded(tmp_path, loader)
    assert [each.samples for each in skips(job)] == [(41,)]


def test_a_collation_that_sorts_names_no_innocent_sample(tmp_path):
    def collate(samples):
        return default_collate(sorted(samples, key=lambda sample: float(sample[1])))

    job = Job()
    job.guarded(tmp_path, DataLoader(dataset(41, NAN), 8, collate_fn=collate))
    assert [each.samples for each in skips(job)] == [()]


def reverse_in_place(samples):
    samples[:] = samples[::-1]
    return default_collate(samples)


def samples_last(samples):
    inputs, targets = default_collate(samples)
    return inputs.T, targets


@pytest.mark.parametrize(
    ("collate", "named"),
    [(reverse_in_place, ()), (samples_last, ()), (lambda samples: default_collate(samples), (41,))],
)
def test_a_collation_names_a_sample_only_if_the_rows_are_the_samples(tmp_path, collate, named):
    job = Job()
    job.guarded(tmp_path, DataLoader(dataset(41, NAN), 6, collate_fn=collate))
    assert [each.samples for each in skips(job)] == [named]


def test_a_fault_that_is_in_no_row_names_none(tmp_path):
    loss = lambda model, batch: mse(model, batch) * (1 if len(batch[0]) == 10 else NAN)  # noqa: E731
    job = Job(loss=loss)
    job.guarded(tmp_path, DataLoader(dataset([], 0), 10))
    assert [each.samples for each in skips(job)] == [()]


def test_the_sample_of_one_rank_is_known_to_all(tmp_path):
    def scenario(rank):
        samples, job = dataset(41, MARK), Job(loss=fails_on_the_mark)
        job.guarded(tmp_path, DataLoader(samples, 8, sampler=DistributedSampler(samples)))
        return [each.samples for each in skips(job)]

    assert on_ranks(2, scenario) == [[(41,)]] * 2


class Graph:
    """A library's batch object, which keeps its tensors in a private store."""

    def __init__(self, features, targets):
        self._store = {"x": features, "y": targets}


def test_a_bad_value_inside_a_batch_object_is_put_down_to_the_input(tmp_path):
    loader = DataLoader(dataset(50, NAN), 8, collate_fn=lambda rows: Graph(*default_collate(rows)))
    job = Job(loss=lambda model, graph: mse(model, tuple(graph._store.values())))
    job.guarded(tmp_path, loader)
    assert [(each.step, each.phase, each.actions) for each in job.incidents] == [(6, "input", ("skip",))]
