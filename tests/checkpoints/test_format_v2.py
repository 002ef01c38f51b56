"""Every release must open these checkpoints in format version 2. Never rewrite them.

Three ranks in two nodes wrote them: two that shard a pipeline's first stage, and one with its second.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import guard
from guard.records import CheckpointState
from guard_agents.checkpoints.reader import CheckpointReader
from guard_agents.checkpoints.storage import Folder
from guard_agents.loading.check import check
from guard_agents.tensors.shards import Shard
from tests.support.checkpoints import identical, open_store
from tests.support.training import layers

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint_v2"
WEIGHT = torch.arange(1.0, 17).view(4, 4)


def weights_at(step):
    return {"base.weight": WEIGHT / 16, "first.weight": WEIGHT + step, "last.weight": WEIGHT - step}


def tree_as_saved(rank, step):
    def held(tensor):
        return Shard(tensor[2 * rank : 2 * rank + 2], (2 * rank, 0), (4, 4)) if rank < 2 else tensor

    weights, trained = weights_at(step), "first.weight" if rank < 2 else "last.weight"
    model = {"base.weight": weights["base.weight"]} if rank < 2 else {}
    state = {f"model/{trained}": {"momentum_buffer": held(weights[trained] / 8)}}
    group = {"lr": 0.25, "momentum": 0.5, "dampening": 0, "params": [f"model/{trained}"]}
    return {
        "models": {"model": model | {trained: held(weights[trained])}},
        "optimizers": {"optimizer": {"state": state, "param_groups": [group]}},
        "run": {"rng": torch.full((4,), rank, dtype=torch.uint8)},
    }


@pytest.fixture
def checkpoints(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "checkpoints")


def test_they_are_listed_and_each_ranks_tree_is_read(checkpoints):
    reports = open_store(checkpoints).list()
    assert [(each.step, each.state) for each in reports] == [(n, CheckpointState.HEALTHY) for n in (10, 20)]
    for report in reports:
        reader = CheckpointReader(Folder.at(checkpoints / report.name))
        assert (len(reader.manifest.parts), len(reader.manifest.frozen)) == (2, 1)
        for rank in range(3):
            assert identical(reader.tree({}, rank, world_size=3), tree_as_saved(rank, report.step))


def test_the_stages_are_checked_and_exported_as_one_model(checkpoints, tmp_path):
    assert all(each.healthy for each in check(checkpoints).inspections)
    assert identical(load_file(guard.export(checkpoints, tmp_path / "model.safetensors")), weights_at(20))


@pytest.mark.parametrize("names", [("base", "first", "last"), ("base", "first"), ("last",)], ids="-".join)
def test_they_load_into_the_whole_model_or_into_one_stage(checkpoints, names):
    model = layers(**{name: nn.Linear(4, 4, bias=False) for name in names})
    trained = {key: weight for key, weight in model.named_parameters() if key != "base.weight"}
    optimizer = torch.optim.SGD(trained.values(), lr=1)
    assert guard.load(checkpoints, model, optimizer).warnings == []
    assert all(torch.equal(weight, weights_at(20)[key]) for key, weight in model.named_parameters())
    assert all(torch.equal(optimizer.state[each]["momentum_buffer"], each / 8) for each in trained.values())
