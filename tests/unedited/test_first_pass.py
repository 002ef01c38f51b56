"""A layer that initialises itself from a bad first batch does so again from the next one."""

import pytest
import torch

from tests.support.first_pass import FIRST_LAYERS, flow
from tests.support.training import assert_same_bits, batches, mse
from tests.support.unedited import exec_script

pytestmark = pytest.mark.slow


def train(first_layer, data, load=None):
    model = flow(first_layer)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    if load is not None:
        load(model)
    for batch in data:
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("first_layer", FIRST_LAYERS)
def test_a_bad_first_batch_is_skipped_without_a_trace(tmp_path, first_layer):
    data = batches(12)
    data[0][0][0, 0] = torch.nan
    ended = exec_script(
        lambda: train(first_layer, data), tmp_path, plain=lambda: train(first_layer, data[1:])
    )
    assert ended.actions == ["skip"]
    assert_same_bits(ended.result, ended.plain)


def test_a_layer_that_was_loaded_with_nan_is_not_initialised_again(tmp_path):
    def load(model):
        saved = {key: torch.ones_like(value) for key, value in model.state_dict().items()}
        saved["0.shift"][0] = torch.nan
        model.load_state_dict(saved)

    ended = exec_script(lambda: train("rebinds", batches(12), load), tmp_path)
    assert ended.actions == ["halt"]
    assert "halted at step 0" in ended.stderr and "Do not use it: it holds NaN" in ended.stderr
