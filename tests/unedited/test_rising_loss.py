"""In an unedited script too, an experiment decides whether a rise of the loss is a fault."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

from guard_agents.diagnosis.recording import Recording
from tests.support.training import assert_same_bits, batches, mlp, mse, stateful_mlp
from tests.support.unedited import exec_script

pytestmark = pytest.mark.slow


def train(noise=lambda step: 0.0, weight=lambda step: 1.0, rate=lambda step: 0.01, scale=None):
    bare = stateful_mlp()
    model = DistributedDataParallel(bare) if dist.is_initialized() else bare
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=scale is not None)
    data = batches(600, dist.get_rank() if dist.is_initialized() else 0)
    for step in range(300):
        optimizer.param_groups[0]["lr"] = rate(step)
        optimizer.zero_grad()
        for x, y in data[2 * step : 2 * step + 2]:
            loss = mse(model, (x, y + noise(step) * torch.randn_like(y)))
            scaler.scale(weight(step) * loss / 2).backward()
        scaler.step(optimizer)
        scaler.update()
    return [bare.state_dict(), torch.get_rng_state(), mse(bare.eval(), data[0]).item()]


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({"noise": lambda step: 1.0 * (step >= 170)}, 1),
        ({"weight": lambda step: 1 + max(0, step - 150) / 10, "scale": 256.0}, 1),
        ({"noise": lambda step: 1.0 * (step >= 170)}, 2),
    ],
)
def test_a_loss_that_is_meant_to_rise_is_left_alone(tmp_path, options, ranks):
    ended = exec_script(lambda: train(**options), tmp_path, ranks=ranks, plain=True)
    assert ended.actions == [] and "belongs to the data or the objective" in ended.stderr, ended.stderr
    assert_same_bits(ended.result, ended.plain)


def test_a_rise_that_the_earlier_weights_do_not_have_is_rolled_back(tmp_path):
    ended = exec_script(lambda: train(rate=lambda step: 0.01 if step < 150 else 1.0), tmp_path)
    assert "lower_lr" in ended.actions and "do better on the latest batches" in ended.stderr, ended.stderr
    assert "at the lower rate the loss still went" in ended.stderr and ended.result[2] < 0.2, ended.stderr


def test_a_recording_gives_the_loss_of_other_weights():
    def loss_of(model, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            guess = model(x)
        total = torch.zeros(2)
        total[0] = F.mse_loss(guess.float(), y)
        total[1] += model.fc1.weight.T.square().mean()
        with torch.no_grad():
            target = model(x + 1).max(0).values
        return total.sum() + target.sum()

    (x, y), recorded, other = batches(1)[0], mlp(), mlp()
    expected = loss_of(other, x, y)
    recording = Recording(dict(recorded.named_parameters()), torch.device("cpu"))
    with recording.running():
        recorded.fc1.weight.data.clamp_(-0.1, 0.1)
        (loss := loss_of(recorded, x, y)).backward()
        x.zero_()  # as a loader does that reuses its buffer
    assert recording.loss == loss.item()
    assert list(recording.replay(dict(other.named_parameters()).get)) == [expected]
