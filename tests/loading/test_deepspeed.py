"""Folders that DeepSpeed itself wrote on three ranks."""

import shutil

import pytest
import safetensors.torch
import torch

import guard
from guard_agents.loading.check import check
from guard_agents.loading.inspection import inspect_checkpoint
from tests.support.checkpoints import flip_bit
from tests.support.deepspeed_folders import STEPS, VARIANTS, loss_of, network, two_group_adam, write_folders
from tests.support.training import NAN, assert_same_bits

pytestmark = pytest.mark.slow
QUICK = [name for name in VARIANTS if "lora" not in name]  # each rank would import PEFT
TAG = f"global_step{STEPS}"
OPTIMIZER = TAG + "/zero_pp_rank_{}_mp_rank_00_optim_states.pt"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    write_folders(folder, QUICK)
    return folder


@pytest.fixture
def copy_of(written, tmp_path):
    return lambda name, to="saved": shutil.copytree(written / name, tmp_path / to)


def truth(written, name, dtype=torch.float32):
    state = torch.load(written / f"{name}.truth")
    return {key: value.to(dtype) if value.is_floating_point() else value for key, value in state.items()}


def problems(path):
    return " ".join(str(finding) for each in check(path).inspections for finding in each.errors)


def spoil(file, tensor_in):
    content = torch.load(file, weights_only=False)
    tensor_in(content).detach().view(-1)[0] = NAN
    torch.save(content, file)


@pytest.mark.extra
def test_an_adapter_that_was_trained_under_stage_3_loads_with_its_optimizer(tmp_path):
    write_folders(tmp_path, ["zero3-lora"])
    test_each_variant_is_healthy_and_gives_its_weights(tmp_path, "zero3-lora", tmp_path)
    test_a_plain_optimizer_takes_over_where_deepspeed_stopped(tmp_path, "zero3-lora")


@pytest.mark.parametrize("name", QUICK)
def test_each_variant_is_healthy_and_gives_its_weights(written, name, tmp_path):
    found = inspect_checkpoint(written / name)
    assert [each for each in found.findings if each.severity != "info"] == [] and found.format == "DeepSpeed"
    is_partial = "without" in name or "lora" in name
    model = network(0 if is_partial else 1, "lora" in name)
    report = guard.load(written / name, model)
    assert_same_bits(dict(model.state_dict()), truth(written, name))
    assert ["keeps frozen.bias" in each for each in report.warnings] == [True] * ("without" in name)
    if not is_partial:
        exported = safetensors.torch.load_file(guard.export(written / name / TAG, tmp_path / "model"))
        (model := network(2)).load_state_dict(exported)
        assert_same_bits(dict(model.state_dict()), truth(written, name))


@pytest.mark.parametrize("name", ["zero0", "zero1", "zero2", "zero3"])
def test_a_plain_optimizer_takes_over_where_deepspeed_stopped(written, name):
    plain, model = network(0, "lora" in name), network(0, "lora" in name)
    reference, optimizer = two_group_adam(plain), two_group_adam(model)
    for step in range(STEPS):
        reference.zero_grad()
        loss_of(plain, step).backward()
        reference.step()
    assert guard.load(written / name, model, optimizer).warnings == []
    torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])


@pytest.mark.parametrize("file", [OPTIMIZER.format(0), OPTIMIZER.format(2), "*_1_*model_states.pt"])
def test_stage_3_needs_the_files_of_every_rank(copy_of, file):
    (lost,) = (folder := copy_of("zero3")).rglob(file)
    lost.unlink()
    assert f"missing: {lost.name}" in problems(folder)
    with pytest.raises(guard.CheckpointError, match=lost.name):
        guard.load(folder, network(1))


def test_stage_2_without_a_ranks_optimizer_is_unhealthy_but_has_its_weights(written, copy_of):
    (lost := (folder := copy_of("zero2")) / OPTIMIZER.format(1)).unlink()
    assert lost.name in problems(folder)
    model = network(1)
    assert lost.name in guard.load(folder, model).warnings[0]
    assert_same_bits(dict(model.state_dict()), truth(written, "zero2"))


@pytest.mark.parametrize(
    ("name", "path", "named"),
    [
        ("zero3", ["fp32_flat_groups", 0], "model.embed.weight: is not finite"),
        ("zero3", ["optimizer_state_dict", "state", 0, "exp_avg"], "embed.weight.exp_avg: optimizer state"),
        ("zero1", ["single_partition_of_fp32_groups", 0], "model.embed.weight: is not finite"),
        ("zero2", ["base_optimizer_state", "state", 0, "exp_avg_sq"], "exp_avg_sq: optimizer state"),
    ],
)
def test_nan_in_one_ranks_slice_is_named_by_its_parameter(copy_of, name, path, named):
    def pick(content):
        for key in ["optimizer_state_dict", *path]:
            content = content[key]
        return content

    spoil((folder := copy_of(name)) / OPTIMIZER.format(1), pick)
    assert named in problems(folder)


def test_a_flipped_bit_and_a_file_of_another_step_are_found(copy_of):
    file = (folder := copy_of("zero3")) / OPTIMIZER.format(2)
    content = torch.load(file, weights_only=False)
    weights = content["optimizer_state_dict"]["fp32_flat_groups"][0].detach().numpy().tobytes()
    flip_bit(file, 8 * file.read_bytes().index(weights))
    assert "CRC" in problems(folder)
    content["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]["step"] -= 1
    torch.save(content, file)
    assert "rank 2 at step 2" in problems(folder)


def test_latest_chooses_among_tags(written, copy_of):
    folder = copy_of("zero2")
    shutil.copytree(written / "zero2-bf16" / TAG, folder / "global_step90")
    assert guard.load(folder, network(1)).path.endswith(TAG)
    (folder / "latest").write_text("global_step100\n")
    assert "names 'global_step100'" in problems(folder)
    assert "global_step100" in guard.load(folder, network(1)).warnings[0]


def test_a_trainers_checkpoint_counts_as_one_with_or_without_gathered_weights(written, copy_of, tmp_path):
    for step in (9, 10):
        (copy_of("zero3", f"checkpoint-{step}") / "trainer_state.json").write_text("{}")
    newest = tmp_path / "checkpoint-10"
    guard.export(newest / TAG, newest / "model.safetensors")
    assert not problems(tmp_path) and check(tmp_path).newest_healthy == str(newest)
    model = network(1)
    assert guard.load(newest, model, two_group_adam(model)).warnings == []
    spoil(newest / OPTIMIZER.format(1), lambda file: file["optimizer_state_dict"]["fp32_flat_groups"][0])
    assert check(tmp_path).newest_healthy == str(tmp_path / "checkpoint-9")


def test_files_of_ranks_that_an_earlier_save_had_are_named(copy_of):
    folder = copy_of("zero2")
    shutil.copy(folder / OPTIMIZER.format(2), folder / OPTIMIZER.format(3))
    assert "zero_pp_rank_3" in guard.load(folder, network(1)).warnings[0]


def test_a_model_that_is_split_is_checked_and_not_loaded(copy_of):
    tag = copy_of("zero1") / TAG
    for file in list(tag.iterdir()):
        shutil.copy(file, tag / file.name.replace("mp_rank_00", "mp_rank_01"))
    assert not problems(tag)
    with pytest.raises(guard.CheckpointError, match="split by tensor, pipeline or expert parallelism"):
        guard.load(tag, network(1))
    spoil(tag / "mp_rank_01_model_states.pt", lambda file: file["module"]["mix.bias"])
    assert "mp_rank_01_model_states.pt.module.mix.bias" in problems(tag)
