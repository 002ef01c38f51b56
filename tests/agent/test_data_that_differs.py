"""Data that does not come back the same is made to, or goes on forward with an incident."""

import contextlib
import random
from collections import deque

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.support.ranks import on_ranks
from tests.support.training import NAN, Augmented, Job, assert_same_bits, batches, once

EVERY_FOUR = {"checkpoint.every": 4}


class Killed(BaseException):
    pass


class Sampler:
    def __init__(self):
        self.batches = [list(range(first, first + 16)) for first in range(0, 96, 16)]

    def __len__(self):
        return len(self.batches)


class ShufflesInPlace(Sampler):
    def __iter__(self):
        random.shuffle(self.batches)
        return iter(self.batches)


class HasAGenerator(Sampler):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(1)

    def __iter__(self):
        yield from (self.batches[place] for place in self.rng.permutation(len(self)))


class DrawsBatchByBatch(Sampler):
    def __iter__(self):
        left = list(self.batches)
        while left:
            yield left.pop(int(torch.randint(len(left), ())))


class Unseeded(Sampler):
    def __iter__(self):
        return iter([random.SystemRandom().sample(range(96), 16) for _ in self.batches])


class RandomStream(IterableDataset):
    def __iter__(self):
        left = batches(6)
        while left:
            yield left.pop(int(torch.randint(len(left), ())))


class Queue(IterableDataset):
    """Each of its iterators reads ahead."""

    def __init__(self, records):
        self.records = records

    def __iter__(self):
        while self.records:
            yield from [self.records.popleft() for _ in range(min(3, len(self.records)))]


def sampled(sampler, **options):
    return lambda: DataLoader(Augmented(), batch_sampler=sampler(), **options)


def killed_and_resumed(folder, data, place, **limit):
    def before_update():
        if first.run.index == place:
            raise Killed

    first = Job()
    first.before_update = before_update
    with contextlib.suppress(Killed):
        first.guarded(folder, data(), EVERY_FOUR, **limit)
    second = Job()
    second.guarded(folder, data(), EVERY_FOUR, **limit)
    return second


def spoilt_once(job, place):
    """The update lands, so the way back is through a restore point and the data."""
    is_first = once()

    def after_update():
        if job.run.index == place and is_first():
            job.bare.fc1.weight.data.fill_(NAN)

    job.after_update = after_update
    return job


REPEATABLE = {
    "in place": sampled(ShufflesInPlace),
    "in place, persistent": sampled(ShufflesInPlace, num_workers=1, persistent_workers=True),
    "generator": sampled(HasAGenerator),
    "batch by batch": sampled(DrawsBatchByBatch),
    "batch by batch, workers": sampled(DrawsBatchByBatch, num_workers=1),
    "stream": RandomStream,
}


@pytest.mark.parametrize("kind", REPEATABLE)
def test_a_resume_is_exact(tmp_path, kind):
    expected = Job().plain(REPEATABLE[kind](), epochs=2)
    job = killed_and_resumed(tmp_path, REPEATABLE[kind], 10, epochs=2)
    assert (job.indices[0], job.incidents) == (8, [])
    assert_same_bits(job.bits(), expected)


@pytest.mark.parametrize("kind", ["in place", "batch by batch", "stream"])
def test_a_replay_is_exact(tmp_path, kind):
    expected = Job().plain(REPEATABLE[kind](), epochs=2)
    job = spoilt_once(Job(), 10)
    assert_same_bits(job.guarded(tmp_path, REPEATABLE[kind](), epochs=2), expected)
    assert [each.kind for each in job.incidents] == ["non_finite"]


@pytest.mark.parametrize(
    "data", [sampled(Unseeded), lambda: batches(6, random.SystemRandom().getrandbits(32))]
)
def test_what_cannot_be_repeated_is_reported(tmp_path, data):
    job = killed_and_resumed(tmp_path, data, 5, epochs=1)
    assert job.indices == [4, 5]
    assert [(each.kind, each.step) for each in job.incidents] == [("data_changed", 4)]


def noting_records(job, seen):
    step = job.step
    job.step = lambda batch: (seen.add(float(batch[1].sum())), step(batch))[1]
    return job


def records(count):
    queue = deque(batches(count))
    return queue, {float(targets.sum()) for _, targets in queue}


@pytest.mark.parametrize("is_used_up", [False, True])
def test_a_resume_drops_nothing_from_a_queue(tmp_path, is_used_up):
    queue, everything = records(15)
    later = [queue.pop() for _ in range(9)] if is_used_up else []
    seen = set()
    noting_records(Job(), seen).guarded(tmp_path, Queue(queue), steps=6 + is_used_up, epochs=1)
    queue.extend(later)
    job = noting_records(Job(), seen)
    job.guarded(tmp_path, Queue(queue), epochs=1 + is_used_up)
    assert seen == everything
    assert [each.kind for each in job.incidents] == ["data_changed"]


def test_a_fault_drops_nothing_from_a_queue(tmp_path):
    queue, everything = records(20)
    seen = set()
    job = spoilt_once(noting_records(Job(), seen), 10)
    job.guarded(tmp_path, Queue(queue), {"snapshot.time_share": 1e-9})
    assert seen == everything
    assert "rollback" in job.actions


def test_a_second_call_goes_on_with_the_same_iterator(tmp_path):
    queue, everything = records(9)
    seen, data = set(), Queue(queue)
    job = noting_records(Job(), seen)
    job.guarded(tmp_path, data, steps=4)
    list(job.run.train(job.step, data, steps=9))
    assert (seen, job.incidents) == (everything, [])


def test_one_ranks_queue_keeps_all_ranks_going_forward(tmp_path):
    def scenario(rank):
        queue, everything = records(16)
        seen = set()
        job = spoilt_once(noting_records(Job(), seen), 10)
        job.guarded(tmp_path, Queue(queue) if rank else list(queue), {"snapshot.time_share": 1e-9})
        return seen == everything, "data_changed" in [each.kind for each in job.incidents]

    assert on_ranks(2, scenario) == [(True, True)] * 2
