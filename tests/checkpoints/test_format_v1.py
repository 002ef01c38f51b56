"""Every release must open this checkpoint, which two ranks wrote in format version 1. Never rewrite it."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import guard
from guard.records import CheckpointState
from guard_agents.checkpoints.reader import CheckpointReader
from guard_agents.checkpoints.storage import Folder
from guard_agents.loading.inspection import inspect_checkpoint
from guard_agents.tensors.shards import Shard
from guard_agents.tensors.stored_fingerprint import stored_fingerprint
from tests.support.checkpoints import identical, open_store

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint_v1"
NAME = "step-00000120-rev1-000001"
WEIGHT = torch.arange(12.0).view(4, 3)


def tree_as_saved(rank):
    def shard(tensor):
        return Shard(tensor[2 * rank : 2 * rank + 2], (2 * rank, 0), (4, 3))

    bias = torch.tensor([1, -2, 3, -4], dtype=torch.bfloat16)
    model = {"weight": shard(WEIGHT), "bias": bias, "tied": bias, "bound": torch.tensor(float("inf"))}
    state = {"model/weight": {"momentum_buffer": shard(WEIGHT / 8)}}
    group = {"lr": 0.25, "momentum": 0.5, "dampening": 0, "params": ["model/weight", "model/bias"]}
    return {
        "models": {"model": model},
        "optimizers": {"optimizer": {"state": state, "param_groups": [group]}},
        "masks": {"model/weight": shard(WEIGHT != 0)},
        "masters": {},
        "objects": {
            "scheduler": {"milestones": Counter({30: 1}), "best": float("-inf"), "betas": (0.9, 0.99)}
        },
        "run": {
            "rng": torch.full((4,), rank, dtype=torch.uint8),
            "seen": np.arange(3, dtype="<i4"),
            "big": 2**70,
        },
    }


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "checkpoints") / NAME


def test_it_is_listed_and_each_ranks_tree_is_read(checkpoint):
    (report,) = open_store(checkpoint.parent).list()
    assert (report.step, report.revision, report.state) == (120, 1, CheckpointState.HEALTHY)
    reader = CheckpointReader(Folder.at(checkpoint))
    for rank in (0, 1):
        assert identical(reader.tree({}, rank, world_size=2), tree_as_saved(rank))
    chunks = reader.index.tensors["models.model.weight"].chunks
    assert [chunk.fingerprint for chunk in chunks] == list(map(stored_fingerprint, WEIGHT.split(2)))


def test_it_checks_as_healthy_and_loads(checkpoint):
    model = torch.nn.Linear(3, 4)
    model.tied = model.bias
    model.register_buffer("bound", torch.zeros(()))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    assert inspect_checkpoint(checkpoint).healthy
    assert guard.load(checkpoint, model, optimizer).warnings == []
    assert torch.equal(model.weight, WEIGHT) and optimizer.param_groups[0]["lr"] == 0.25
    assert torch.equal(optimizer.state[model.weight]["momentum_buffer"], WEIGHT / 8)
