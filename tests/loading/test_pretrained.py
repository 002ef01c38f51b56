"""A real model through every format.

Download it first: hf download distilbert/distilgpt2 config.json model.safetensors
"""

import argparse
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_model
from torch import nn
from torch.nn.utils import prune

import guard
from guard_agents.loading.inspection import inspect_checkpoint
from tests.support.checkpoints import saved, tree_of, write_ours

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor([[464, 2068, 7586, 21831, 18045]])).logits


@pytest.fixture(scope="module")
def download():
    hub = pytest.importorskip("huggingface_hub")
    file = hub.try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors")
    if not isinstance(file, str):
        pytest.skip("distilbert/distilgpt2 has not been downloaded")
    return Path(file).parent


@pytest.fixture(scope="module")
def pretrained(download):
    return pytest.importorskip("transformers").GPT2LMHeadModel.from_pretrained(download)


@pytest.fixture(scope="module")
def pruned(download, pretrained):
    model = type(pretrained).from_pretrained(download)
    for block in model.transformer.h:
        prune.l1_unstructured(block.attn.c_proj, "weight", 0.4)
        prune.ln_structured(block.mlp.c_fc, "weight", 0.2, n=2, dim=1)
    return model


def wrapped(model):
    return nn.DataParallel(torch.compile(model, backend="eager"))


def as_safetensors(folder, model):
    save_model(wrapped(model), folder / "wrapped.safetensors")
    return folder / "wrapped.safetensors"


def as_hub_shards(folder, model):
    model.save_pretrained(folder, max_shard_size="100MB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    return folder


def as_dcp(folder, model):
    dcp.save({"model": wrapped(model).state_dict()}, checkpoint_id=folder)
    return folder


WRITERS = {
    "nested": lambda f, model: saved(f, {"model": wrapped(model).state_dict(), "args": argparse.Namespace()}),
    "legacy": lambda f, model: saved(f, wrapped(model).state_dict(), _use_new_zipfile_serialization=False),
    "lightning": lambda f, model: saved(f, {"state_dict": wrapped(model).state_dict(prefix="model.")}),
    "safetensors": as_safetensors,
    "hub": as_hub_shards,
    "dcp": as_dcp,
    "ours": lambda folder, model: write_ours(folder, tree_of(model)),
    "export": lambda folder, model: guard.export(wrapped(model), folder),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_wrapped_and_pruned_it_loads_with_equal_logits(tmp_path, pruned, kind):
    path, fresh = WRITERS[kind](tmp_path, pruned), type(pruned)(pruned.config)
    assert inspect_checkpoint(path).healthy
    assert guard.load(path, fresh).warnings == []
    assert torch.equal(logits(fresh), logits(pruned))
    if kind == "export":
        fresh.load_state_dict(load_file(path), strict=True)
    shutil.rmtree(tmp_path)


def test_the_published_folder_loads_as_it_is(download, pretrained):
    fresh = type(pretrained)(pretrained.config)
    guard.load(download, fresh)
    assert torch.equal(logits(fresh), logits(pretrained))
