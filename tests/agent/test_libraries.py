"""A library's adapter is one file, which is found by the library's name."""

import sys
import types

import pytest
import torch

import guard_agents.adapters
from guard_agents import libraries
from guard_agents.model.optimizer_adapters import adapter_for
from tests.support.training import Job, batches, mlp

ADAPTER = """
from guard_agents.model.optimizer_adapter import OptimizerAdapter


class StrideAdapter(OptimizerAdapter):
    @classmethod
    def serves(cls, optimizer):
        return type(optimizer).__name__ == "Stride"

    def rate_groups(self, part):
        return [part.settings]
"""


class Stride(torch.optim.Optimizer):
    """It keeps its rate outside its groups."""

    def __init__(self, weights):
        super().__init__(weights, {})
        self.settings = {"lr": 1.5, "params": []}

    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            weight -= self.settings["lr"] * weight.grad


@pytest.fixture
def adapter_file(tmp_path, monkeypatch):
    (tmp_path / "strides.py").write_text(ADAPTER)
    monkeypatch.setattr(guard_agents.adapters, "__path__", [*guard_agents.adapters.__path__, str(tmp_path)])
    monkeypatch.setattr(libraries, "ADAPTED", (*libraries.ADAPTED, "strides"))


def test_an_adapter_serves_once_its_library_is_imported(adapter_file, monkeypatch):
    optimizer = Stride(mlp().parameters())
    assert not adapter_for(optimizer).has_rate()
    monkeypatch.setitem(sys.modules, "strides", types.ModuleType("strides"))
    assert adapter_for(optimizer).has_rate()


def test_an_adapter_lets_a_lower_rate_reach_its_optimizer(adapter_file, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "strides", types.ModuleType("strides"))
    job = Job(mlp, Stride, schedule=lambda optimizer: torch.nn.Identity())
    job.scheduler.step = lambda: None
    job.guarded(tmp_path, batches(60))
    assert "lower_lr" in job.actions
    assert job.final_loss() < 0.2
