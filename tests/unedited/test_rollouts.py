"""On-policy RL makes hundreds of updates from one rollout, and so from one bad reward."""

import pytest
import torch

import guard
from tests.support.training import NAN, batches, mlp, mse
from tests.support.unedited import exec_script

pytestmark = pytest.mark.slow
UPDATES = 60


def train(is_bad):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for rollout, (x, y) in enumerate(batches(7, size=256)):
        for update in range(UPDATES):
            rows = torch.randperm(256)[:64]
            optimizer.zero_grad()
            mse(model, (x[rows], y[rows] * (NAN if is_bad(rollout, update) else 1))).backward()
            optimizer.step()
    return mse(model, (x, y)).item()


@pytest.mark.parametrize("share", [1, 2], ids=["every update", "every other"])
def test_one_bad_rollout_costs_only_its_own_updates(tmp_path, share):
    ended = exec_script(lambda: train(lambda rollout, update: rollout == 3 and update % share == 0), tmp_path)
    assert ended.actions == ["skip"] * (UPDATES // share) and ended.result < 0.1
    assert ended.stderr.count("guard: ") < 20


def test_data_that_stays_bad_halts_before_most_of_the_run_is_skipped(tmp_path):
    ended = exec_script(lambda: train(lambda rollout, _: rollout >= 2), tmp_path)
    assert isinstance(ended.result, guard.Halted) and ended.actions.count("skip") <= 2 * UPDATES
