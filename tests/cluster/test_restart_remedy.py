"""Remedies that cannot be applied under a live wrapper get new workers."""

import json
import re

import pytest

from tests.support.launching import incidents_of

pytestmark = pytest.mark.slow

LOOP = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

def train_step(batch):
    optimizer.zero_grad()
    loss = loss_of(batch)
    loss.backward()
    optimizer.step()
    return loss

def batches(epoch):
    generator = torch.Generator().manual_seed(torch.distributed.get_rank())
    return [make_batch(index, generator) for index in range(80)]

run = guard.watch(model, optimizer, name="job", config={"checkpoint": {"every": 5}, "max_restarts": 0})
steps = list(run.train(train_step, batches, epochs=1))
weights = [p for p in model.parameters() if p.dim() > 1]
print("result", json.dumps({
    "attempt": int(os.environ["TORCHELASTIC_RESTART_COUNT"]),
    "last": steps[-1].index,
    "finite": all(bool(p.isfinite().all()) for p in model.parameters()),
    "dtype": str(weights[0].dtype),
    "sparsity": sum(int((p == 0).sum()) for p in weights) / sum(p.numel() for p in weights),
}))
"""
HEAD = "import json, os, torch, guard\nfrom torch import nn\ntorch.manual_seed(0)\n"

OVERFLOWS_IN_HALF = """
class RelativeEnergy(nn.Module):
    def forward(self, x):
        return x * x / (x * x).mean(-1, keepdim=True)

model = guard.prepare(nn.Sequential(nn.Linear(16, 32), RelativeEnergy(), nn.Linear(32, 1)).half())

def make_batch(index, generator):
    return torch.randn(16, 16, generator=generator) * (10 if index < 40 else 400)

def loss_of(batch):
    return (model(batch.half()).float() - batch[:, :1].sign()).square().mean()
"""

BREAKS_WHEN_A_FILTER_IS_EMPTIED = """
class InstanceNorm(nn.Module):
    def forward(self, x):
        return (x - x.mean((2, 3), keepdim=True)) / x.std((2, 3), keepdim=True)

layers = nn.Conv2d(1, 16, 2, bias=False), InstanceNorm(), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 49, 1)
model = guard.prepare(nn.Sequential(*layers))

def make_batch(index, generator):
    return torch.randn(16, 1, 8, 8, generator=generator)

def loss_of(batch):
    return (model(batch) - batch.mean((2, 3))).square().mean()
"""


def train(on_cluster, folder, model, config):
    (folder / "train.py").write_text(HEAD + model + LOOP)
    (folder / "guard.json").write_text(json.dumps(config))
    with on_cluster("--workers", 2, "--config", "guard.json", "train.py") as launch:
        assert launch.finish() == 0
    result, twin = map(json.loads, re.findall(r"^result (.*)", launch.output, re.MULTILINE))
    assert result == twin
    assert (result["attempt"], result["last"], result["finite"]) == (1, 79, True)
    (remedy,) = (each for each in incidents_of(folder / "runs") if "restart" in each["actions"])
    return result, remedy["actions"]


def test_half_weights_under_ddp_are_widened_by_a_restart(on_cluster, tmp_path):
    result, actions = train(on_cluster, tmp_path, OVERFLOWS_IN_HALF, {})
    assert "change_precision" in actions
    assert result["dtype"] != "torch.float16"


@pytest.mark.extra
def test_pruning_is_adjusted_by_a_restart_when_the_config_asks_for_one(on_cluster, tmp_path):
    pruning = {"final_sparsity": 0.7, "begin_step": 30, "end_step": 60, "frequency": 10}
    config = {"restart_for": ["pruning"], "pruning": pruning}
    result, actions = train(on_cluster, tmp_path, BREAKS_WHEN_A_FILTER_IS_EMPTIED, config)
    assert "adjust_pruning" in actions
    assert result["sparsity"] == pytest.approx(0.7, abs=0.01)
