"""In an unedited script, a model that dies at the start is cured, and a mere sign changes no bit."""

import pytest
import torch

from tests.support import damage
from tests.support.training import assert_same_bits
from tests.support.unedited import exec_script

pytestmark = pytest.mark.slow


def train(network, rate):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for batch in damage.labelled(250):
        optimizer.zero_grad()
        damage.cross_entropy(model, batch).backward()
        optimizer.step()
    return [model.state_dict(), damage.held_out_loss(model)]


def test_a_dead_model_is_rolled_back_until_it_learns(tmp_path):
    ended = exec_script(lambda: train(damage.classifier, 2 * damage.DEADLY_RATE), tmp_path)
    assert "lower_lr" in ended.actions and ended.result[1] < 0.6


def test_a_sign_is_only_a_warning(tmp_path):
    ended = exec_script(lambda: train(damage.Fading, damage.SOUND_RATE), tmp_path, plain=True)
    assert [incident.where for incident in ended.incidents if incident.kind == "damage"] == ["branch.act"]
    assert_same_bits(ended.result, ended.plain)
