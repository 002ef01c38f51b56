"""A stretch of data that has harmed the model is dropped in hindsight. Hard data that it learns stays."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.support.damage import CLASSES, SOUND_RATE, job_at, labelled
from tests.support.training import NAN, assert_same_bits

STEPS = 130
BAD = range(77, 107)


def with_stretch(change):
    data = labelled(STEPS)
    for step in BAD:
        data[step] = change(*data[step])
    return data


def shuffled_labels(inputs, labels):
    return inputs, labels.roll(1)


def stuck_reader(inputs, labels):
    """Hand out one sample, which has a label that the others do not bear out."""
    return labelled(1)[0][0][:1].repeat(32, 1), (labelled(1)[0][1][:1].repeat(32) + 1) % CLASSES


def stretches(job):
    return [incident for incident in job.incidents if incident.kind == "bad_stretch"]


def test_garbage_leaves_no_trace_is_named_and_uses_up_no_skips(tmp_path):
    data = with_stretch(shuffled_labels)
    data[120][0][0, 0] = NAN
    loader = DataLoader(TensorDataset(*map(torch.cat, zip(*data, strict=True))), 32)
    expected = job_at(SOUND_RATE).plain(loader, without={*BAD, 120})
    job = job_at(SOUND_RATE)
    assert_same_bits(job.guarded(tmp_path, loader), expected)
    (incident,) = stretches(job)
    assert incident.actions == ("rollback", "skip") and "lower_lr" not in job.actions
    assert incident.samples == tuple(range(32 * BAD[0], 32 * BAD[0] + 64))


def test_a_stuck_readers_batches_are_dropped(tmp_path):
    data = with_stretch(stuck_reader)
    expected = job_at(SOUND_RATE).plain(data, without=BAD)
    job = job_at(SOUND_RATE)
    assert_same_bits(job.guarded(tmp_path, data), expected)
    assert [incident.actions for incident in stretches(job)] == [("rollback", "skip")]


@pytest.mark.parametrize(
    ("change", "config"),
    [
        (lambda inputs, labels: (inputs, (labels + 1) % CLASSES), {}),
        (shuffled_labels, {"search": True}),
        (shuffled_labels, {"max_skip_share": 0.01, "on_loss_rise": "warn"}),
    ],
    ids=["another task", "a search", "only warnings"],
)
def test_a_stretch_stays(tmp_path, change, config):
    data = with_stretch(change)
    job = job_at(SOUND_RATE)
    job.guarded(tmp_path, data, config)
    assert not any(incident.actions for incident in stretches(job)) and set(BAD[5:]) <= set(job.indices)
