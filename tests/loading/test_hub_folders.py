"""Hugging Face folders that hold more than one save, or that Accelerate wrote under FSDP."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import get_state_dict

import guard
from guard_agents.loading.check import check
from guard_agents.loading.inspection import inspect_checkpoint
from tests.support.checkpoints import adam, mlp, outputs, train
from tests.support.training import NAN, assert_same_bits


def single(folder, state):
    save_file(state, folder / "model.safetensors")


def pickled(folder, state):
    torch.save(state, folder / "pytorch_model.bin")


def shards(folder, state, count=2, index=True):
    files = {key: f"model-{n % count + 1:05d}-of-{count:05d}.safetensors" for n, key in enumerate(state)}
    for file in set(files.values()):
        save_file({key: state[key] for key in state if files[key] == file}, folder / file)
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def three_shards(folder, state):
    shards(folder, state, 3)


def age(folder):
    for file in folder.iterdir():
        os.utime(file, (1e9, 1e9))


def codes(folder):
    return [(f.severity, f.code) for f in inspect_checkpoint(folder).findings if f.severity != "info"]


@pytest.mark.parametrize(
    ("old", "new", "names"),
    [
        (single, shards, ("index.json with its shards", "model.safetensors,", "`from_pretrained` would")),
        (shards, single, ("model.safetensors and", "index.json")),
        (single, pickled, ("pytorch_model.bin", "model.safetensors", "`from_pretrained` would")),
        (pickled, shards, ("index.json", "pytorch_model.bin")),
        (three_shards, shards, ("index.json", "model-00001-of-00003.safetensors")),
    ],
)
def test_of_two_saves_the_newer_is_loaded_and_both_are_named(tmp_path, old, new, names):
    old(tmp_path, mlp(1).state_dict())
    age(tmp_path)
    new(tmp_path, mlp(2).state_dict())
    (warning,) = guard.load(tmp_path, model := mlp()).warnings
    assert all(name in warning for name in names), warning
    assert outputs(model).equal(outputs(mlp(2))) and codes(tmp_path) == [("warning", "stale_weights")]


def test_the_same_weights_in_two_formats_and_a_variant_are_no_finding(tmp_path):
    for save in (single, pickled, shards):
        save(tmp_path, mlp(1).state_dict())
    save_file(mlp(1).half().state_dict(), tmp_path / "model.fp16.safetensors")
    assert guard.load(tmp_path, mlp()).warnings == [] and codes(tmp_path) == []


@pytest.mark.parametrize(("index_is_older", "finding"), [(True, "stale_weights"), (False, "incomplete")])
def test_an_index_without_its_shards_is_an_error_only_if_it_is_the_newer(tmp_path, index_is_older, finding):
    first, second = (shards, single) if index_is_older else (single, shards)
    first(tmp_path, mlp(1).state_dict())
    age(tmp_path)
    second(tmp_path, mlp(1).state_dict())
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    assert codes(tmp_path) == [("warning" if index_is_older else "error", finding)]
    assert "model-00002-of-00002" in guard.load(tmp_path, mlp()).warnings[0]


def test_accelerates_further_models_are_checked(tmp_path):
    single(tmp_path, mlp(1).state_dict())
    (tmp_path / "random_states_0.pkl").touch()
    save_file({"weight": torch.full((4, 4), NAN)}, tmp_path / "model_1.safetensors")
    assert codes(tmp_path) == [("error", "non_finite")]


def test_weights_load_after_deepspeeds_shards_were_removed_from_beside_them(tmp_path):
    single(tmp_path, mlp(1).state_dict())
    (tmp_path / "trainer_state.json").write_text("{}")
    (tmp_path / "latest").write_text("global_step5")
    guard.load(tmp_path, model := mlp())
    assert outputs(model).equal(outputs(mlp(1))) and codes(tmp_path) == [("error", "incomplete")]


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2"])
def test_narrow_floats_are_read(tmp_path, dtype):
    if not hasattr(torch, dtype):
        pytest.skip(f"this torch has no {dtype}")
    narrow = torch.full((4, 4), 50, dtype=torch.uint8).view(getattr(torch, dtype))
    single(tmp_path, {**mlp(1).state_dict(), "narrow": narrow})
    assert codes(tmp_path) == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_sharded_folder_with_8_bit_moments_is_checked_by_their_scales(tmp_path):
    from torchao.optim.subclass_8bit import OptimState8bit

    def checkpoint(name, scale):
        moment = OptimState8bit.zeros((64, 256))
        moment.scale.fill_(scale)
        fsdp_checkpoint(tmp_path / name, True, lambda _, state: state["fc2.bias"].update(exp_avg=moment))
        return codes(tmp_path / name)

    assert (checkpoint("sound", 1.0), checkpoint("spoilt", NAN)) == ([], [("error", "non_finite")])


def fsdp_checkpoint(folder, sharded, spoil=lambda weights, moments: None):
    model = mlp(1)
    train(model, optimizer := adam(model))
    weights, moments = get_state_dict(model, optimizer)
    spoil(weights, moments["state"])
    folder.mkdir(exist_ok=True)
    if sharded:
        dcp.save({"model": weights}, checkpoint_id=folder / "pytorch_model_fsdp_0")
        dcp.save({"optimizer": moments}, checkpoint_id=folder / "optimizer_0")
    else:
        torch.save(weights, folder / "pytorch_model_fsdp.bin")
        torch.save(moments, folder / "optimizer.bin")
    (folder / "trainer_state.json").write_text("{}")
    return model, optimizer


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("sharded", [True, False])
def test_accelerates_fsdp_folders_are_one_checkpoint_each(tmp_path, sharded):
    saved, saved_optimizer = fsdp_checkpoint(tmp_path / "checkpoint-8", sharded)
    fsdp_checkpoint(
        tmp_path / "checkpoint-16", sharded, lambda _, moments: moments["fc2.bias"]["exp_avg"].fill_(NAN)
    )
    (tmp_path / "trainer_state.json").write_text("{}")
    assert codes(tmp_path / "checkpoint-8") == []
    assert codes(tmp_path / "checkpoint-16") == [("error", "non_finite")]
    assert check(tmp_path).newest_healthy == str(tmp_path / "checkpoint-8")
    optimizer = adam(model := mlp())
    assert guard.load(tmp_path / "checkpoint-8", model, optimizer).warnings == []
    assert train(model, optimizer, start=3) == train(saved, saved_optimizer, start=3)
    exported = load_file(guard.export(tmp_path / "checkpoint-8", tmp_path / "out" / "model.safetensors"))
    guard.load(tmp_path / "checkpoint-8", model)
    assert_same_bits(exported, dict(model.state_dict()))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("pytorch_model_fsdp_0", "weights are missing"),
        ("pytorch_model_fsdp_0/__0_0.distcp", "pytorch_model_fsdp_0: its shard __0_0.distcp is missing"),
        ("optimizer_0/.metadata", "optimizer_0: it is incomplete"),
    ],
)
def test_a_missing_part_of_a_sharded_folder_is_named(tmp_path, lost, message):
    fsdp_checkpoint(tmp_path, sharded=True)
    (shutil.rmtree if (tmp_path / lost).is_dir() else os.remove)(tmp_path / lost)
    assert message in inspect_checkpoint(tmp_path).errors[0].message


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_gathered_weights_from_an_earlier_save_are_named(tmp_path):
    single(tmp_path, mlp(1).state_dict())
    age(tmp_path)
    model, _ = fsdp_checkpoint(tmp_path, sharded=True)
    assert "pytorch_model_fsdp_0 is the newer" in guard.load(tmp_path, mlp()).warnings[0]
    single(tmp_path, model.bfloat16().state_dict())
    os.utime(tmp_path / "model.safetensors", (1e9, 1e9))
    assert codes(tmp_path) == []


def test_files_for_each_rank_are_sound_but_cannot_be_loaded(tmp_path):
    for rank in range(2):
        torch.save({"_flat_param": torch.ones(4)}, tmp_path / f"pytorch_model_fsdp_rank{rank}.bin")
    assert codes(tmp_path) == []
    with pytest.raises(guard.CheckpointError, match="SHARDED_STATE_DICT"):
        guard.load(tmp_path, mlp())
