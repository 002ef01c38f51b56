"""Healthy runs that look alarming."""

import math
import random

import pytest

from guard.detectors import SeriesMonitor
from guard.records import Kind
from tests.support.curves import alarms_of, learning_curve, raised, samples_of, serious_alarms_of, watched


def near_zero_with_hard_batches(rng):
    return [math.exp(-step / 20) + (rng.random() if rng.random() < 0.1 else 1e-4) for step in range(1000)]


def diffusion(rng):
    return [math.exp(-step / 30) + 0.005 / (rng.random() + 0.005) for step in range(1000)]


def crossing_zero(rng):
    return learning_curve(1000, rng.random(), start=1.0, floor=-1.5, sigma=0.15)


def policy_gradient(rng):
    return [rng.gauss(0, 0.02 + step / 5000) for step in range(1000)]


def growing_kl_penalty(rng):
    return [round(4e-5 * step * rng.uniform(0.8, 1.2), 4) for step in range(1000)]


def long_stretches_of_equal_rewards(rng):
    return [0.0 if step % 400 < 300 else rng.gauss(0, 0.01) for step in range(1000)]


def epoch_drops(rng):
    return [1.1 - 0.35 * (step // 300) + 2e-4 * (step % 300) + rng.gauss(0, 0.03) for step in range(900)]


def an_easy_stretch_of_data(rng):
    return raised(learning_curve(1000, rng.random()), -1.0, since=500, until=530)


def waves_of_unshuffled_data(rng):
    losses = learning_curve(1000, rng.random(), sigma=0.1)
    return [loss + 0.35 * math.sin(step / 8) for step, loss in enumerate(losses)]


def flat_and_noisy(rng):
    return [rng.lognormvariate(0, 0.5) for _ in range(1000)]


def a_first_row_averaged_over_too_many_steps(rng):
    return [1.2, *learning_curve(300, rng.random())]


def one_lucky_first_batch(rng):
    return [0.5, *(rng.uniform(0.55, 2) for _ in range(300))]


@pytest.mark.parametrize(
    "curve",
    [
        near_zero_with_hard_batches,
        diffusion,
        crossing_zero,
        policy_gradient,
        growing_kl_penalty,
        long_stretches_of_equal_rewards,
        epoch_drops,
        an_easy_stretch_of_data,
        waves_of_unshuffled_data,
        flat_and_noisy,
        a_first_row_averaged_over_too_many_steps,
        one_lucky_first_batch,
    ],
)
def test_stays_quiet(curve):
    assert {seed: alarms for seed in range(20) if (alarms := alarms_of(curve(random.Random(seed))))} == {}


def test_hard_batches_after_an_easy_start_are_no_instability():
    for rng in map(random.Random, range(20)):
        losses = [rng.gauss(1, 0.1) + 9 * (step > 10 and rng.random() < 0.25) for step in range(300)]
        assert serious_alarms_of(losses) == []


def test_a_rise_after_a_warm_restart_is_planned():
    losses = raised(learning_curve(900), 0.8, since=300)
    assert alarms_of(losses, lr=lambda step: 1 + math.cos(math.pi * (step % 300) / 300)) == []
    assert serious_alarms_of(losses, lr=lambda step: 1.0)


@pytest.mark.parametrize("warm_up", [30, 100, 400])
def test_trained_weights_may_get_worse_during_a_warm_up(warm_up):
    def lr(step):
        return min((step + 1) / warm_up, 1)

    flat = learning_curve(1500, start=1.0, floor=1.0, sigma=0.02)
    losses = [loss + 0.4 * lr(step) - 3e-4 * max(step - warm_up, 0) for step, loss in enumerate(flat)]
    assert alarms_of(losses, lr=lr) == []
    assert serious_alarms_of(losses, lr=lambda step: 1.0)


def test_trained_weights_may_be_pruned_in_the_first_steps():
    losses = raised(learning_curve(300, start=1.0, floor=1.0, sigma=0.02), 0.7, since=4)
    assert alarms_of(losses, sparsity=lambda step: 0.5 * (step >= 4)) == []


@pytest.mark.parametrize("since", range(200, 205))
@pytest.mark.parametrize("length", [22, 27, 33])
def test_a_shock_may_pause_on_its_way_back(since, length):
    losses = raised(raised(learning_curve(), 2, since, since + length), 3, since, since + 1)
    assert [alarm.kind for alarm in alarms_of(losses)] == [Kind.LOSS_SPIKE]


def test_a_shock_to_a_run_that_has_drifted_up_is_no_instability():
    drifted = raised(learning_curve(800, sigma=0.25), 0.6, since=300)
    assert serious_alarms_of(raised(raised(drifted, 8, 600, 632), 12, 600, 601)) == []


def test_a_rise_after_a_pruning_stage_is_planned():
    losses = raised(raised(learning_curve(900), 0.6, since=300), 0.9, since=600)
    assert alarms_of(losses, sparsity=lambda step: 0.3 * (step // 300)) == []


def test_an_announced_change_starts_the_baselines_again():
    monitor = SeriesMonitor()
    for sample in samples_of(raised(learning_curve(600), 500, since=300)):
        if sample.step == 300:
            monitor.expect_change()
        assert monitor.observe(sample) is None


def test_a_margin_loss_may_converge_to_exactly_zero():
    losses = [max(0.0, 1 - step / 30) for step in range(2000)]
    assert alarms_of(losses, grad_norm=lambda step: float(step < 30)) == []


def test_an_early_bump_and_a_plateau_are_how_many_image_models_start():
    losses = [2.4, 5.0, 9.0, 7.0, 4.0, 3.0, *learning_curve(200, start=2.5, floor=2.3, sigma=0.02)]
    assert alarms_of(losses, grad_norm=lambda step: 1 / (1 + step)) == []


@pytest.mark.parametrize("halvings", [3, 20, 40])
def test_a_scaler_may_search_downwards_and_overflow_now_and_then(halvings):
    def scale(step):
        return 2.0 ** (10 + max(halvings - step, 0))

    def overflowed(step):
        return step < halvings or step % 20 == 0

    assert alarms_of(learning_curve(), loss_scale=scale, overflowed=overflowed) == []


@pytest.mark.parametrize("points", [1, 2, 5, 30, 400])
def test_a_healthy_run_is_not_rising(points):
    assert watched(learning_curve(points), grad_norm=lambda step: 1.0).rising_since is None


def test_steps_settle_a_hundred_points_later():
    monitor = SeriesMonitor()
    for sample in samples_of(learning_curve(1000)):
        monitor.observe(sample)
        assert sample.step - 105 <= monitor.settled_before <= max(0, sample.step - 99)
