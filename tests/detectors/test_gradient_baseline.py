import math
import random

import pytest

from guard.detectors import GradientBaseline


def after(norms):
    baseline = GradientBaseline()
    for norm in norms:
        assert norm <= baseline.limit
        baseline.observe(norm)
    return baseline


def test_there_is_no_limit_without_history():
    assert (after([]).limit, after([]).typical) == (math.inf, None)
    assert after([0.0] * 50 + [1.0] * 4).limit == math.inf


def test_a_hundred_times_the_usual_is_vetoed_and_twenty_is_not():
    baseline = after([2.0] * 100)
    assert baseline.typical == 2.0
    assert 40 < baseline.limit < 200


def test_a_hard_batch_after_a_long_fit_is_allowed():
    assert after([max(2 * 0.95**step, 1e-5) for step in range(10_000)]).limit > 50


def test_a_gradient_may_grow_from_nothing():
    assert after([0.0, 0.0, *(1e-6 * 1.5**step for step in range(50))]).limit < math.inf


@pytest.mark.parametrize("seed", range(10))
def test_heavy_tails_are_allowed(seed):
    rng = random.Random(seed)
    assert after([rng.lognormvariate(0, 1) for _ in range(3000)]).limit < 1e5


def test_an_announced_change_lifts_the_limit():
    baseline = after([1.0] * 100)
    baseline.expect_change()
    assert baseline.limit == math.inf
