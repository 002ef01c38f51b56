"""The detectors are exact across a save, small, and total."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guard.detectors import GradientBaseline, Sample, SeriesMonitor
from guard.errors import GuardError
from tests.support.curves import bursts, learning_curve, raised, samples_of, watched


def restored(detector):
    copy = type(detector)()
    copy.load_state_dict(json.loads(json.dumps(detector.state_dict(), allow_nan=False)))
    return copy


@settings(max_examples=25)
@given(cut=st.integers(0, 499), rise=st.sampled_from([0.5, 3, 1e4]), until=st.integers(200, 500))
def test_a_restored_monitor_goes_on_exactly(cut, rise, until):
    samples = samples_of(raised(learning_curve(500), rise, 200, until), grad_norm=lambda step: 1.0)
    original = SeriesMonitor()
    for sample in samples[:cut]:
        original.observe(sample)
    copy = restored(original)
    assert list(map(copy.observe, samples[cut:])) == list(map(original.observe, samples[cut:]))
    assert copy.state_dict() == original.state_dict()


def test_a_saved_state_is_a_copy_in_both_directions():
    monitor = watched(learning_curve(100))
    state = monitor.state_dict()
    before = json.dumps(state)
    monitor.observe(Sample(100, 2.0))
    monitor.load_state_dict(state)
    monitor.observe(Sample(100, 2.0))
    assert json.dumps(state) == before


def test_a_restored_monitor_remembers_its_calm_range():
    samples = samples_of([5.0 - 0.2 * step for step in range(10)] + bursts(100, 2, 3, 20))
    original = watched([sample.loss for sample in samples[:40]])
    alarms = list(map(restored(original).observe, samples[40:]))
    assert alarms == list(map(original.observe, samples[40:]))
    assert "unstable" in next(filter(None, alarms)).message


def test_what_an_older_state_lacks_takes_its_default():
    state = watched(learning_curve(100)).state_dict()
    del state["instability"], state["schedule"]["_warm_up_grace"]
    monitor = watched([1.0] * 20, lr=lambda step: step)
    monitor.load_state_dict(state)
    fresh, loaded = SeriesMonitor().state_dict(), monitor.state_dict()
    assert (loaded["instability"], loaded["schedule"]) == (fresh["instability"], fresh["schedule"])
    assert loaded["history"] == state["history"]


def test_the_state_does_not_grow():
    short, long = (len(json.dumps(watched(learning_curve(n)).state_dict())) for n in (1000, 20_000))
    assert long < 1.1 * short


def test_another_version_is_refused():
    with pytest.raises(GuardError, match="version 2"):
        SeriesMonitor().load_state_dict({"version": 2})


@settings(max_examples=60)
@given(st.lists(st.tuples(st.floats(), st.none() | st.floats(min_value=0), st.integers(1, 30)), max_size=15))
def test_any_values_give_orderly_alarms(plateaus):
    monitor, gradients, step = SeriesMonitor(), GradientBaseline(), 0
    for loss, norm, length in plateaus:
        for _ in range(length):
            alarm = monitor.observe(Sample(step, loss, norm))
            gradients.observe(norm or 0.0)
            assert alarm is None or 0 <= alarm.onset <= alarm.step == step
            step += 3
        assert (monitor.rising_since or 0) <= step
    assert restored(monitor).state_dict() == monitor.state_dict()
    assert restored(gradients).limit == gradients.limit > 0
