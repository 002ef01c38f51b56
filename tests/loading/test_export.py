import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations, prune
from typer.testing import CliRunner

import guard
from guard.cli.app import build_app
from tests.support.checkpoints import identical, mlp, outputs, saved, write_ours


def dressed_up():
    model = mlp(0)
    prune.l1_unstructured(model.fc1, "weight", 0.5)
    parametrizations.spectral_norm(model.fc2)
    model.fc1 = nn.DataParallel(model.fc1)
    return nn.DataParallel(model)


def strictly_loaded(file, model):
    model.load_state_dict(load_file(file), strict=True)
    return model


@pytest.mark.parametrize("from_file", [False, True])
def test_an_export_loads_strictly_into_the_plain_model(tmp_path, from_file):
    model = dressed_up()
    file = guard.export(
        saved(tmp_path, {"model": model.state_dict(), "weights": torch.ones(4)}) if from_file else model,
        tmp_path,
    )
    assert model.training and identical(model.state_dict(), dressed_up().state_dict())
    torch.testing.assert_close(outputs(strictly_loaded(file, mlp(1))), outputs(model))


def test_ties_and_parametrizations_of_any_kind_are_written_out(tmp_path):
    def build(seed):
        model = mlp(seed, hidden=4).append(nn.Linear(4, 4))
        model.fc2.weight = model.fc1.weight
        return model

    model = build(0)
    parametrizations.orthogonal(model[3])
    assert torch.equal(outputs(strictly_loaded(guard.export(model, tmp_path), build(1))), outputs(model))
    with pytest.raises(guard.CheckpointError, match="only the model can compute"):
        guard.export(saved(tmp_path, model.state_dict()), tmp_path / "other.safetensors")


def test_a_tie_that_pruning_broke_is_a_warning(tmp_path, caplog):
    model = mlp(hidden=4)
    model.fc2.weight = model.fc1.weight
    prune.l1_unstructured(model.fc2, "weight", 0.5)
    file = guard.export(model, tmp_path)
    assert "tied but pruned differently" in caplog.text
    assert torch.equal(outputs(strictly_loaded(file, mlp(1, hidden=4))), outputs(model))


def test_a_real_child_called_module_keeps_its_name(tmp_path):
    model = nn.ModuleDict({"module": nn.Linear(2, 2), "head": nn.Linear(2, 2)})
    file = guard.export(saved(tmp_path, nn.DataParallel(model).state_dict()), tmp_path)
    assert load_file(file).keys() == model.state_dict().keys()


def test_a_refusal_leaves_the_earlier_export(tmp_path):
    model = mlp()
    file = guard.export(model, tmp_path / "new" / "weights.safetensors")
    with pytest.raises(guard.UsageError, match="onto itself"):
        guard.export(file, file)
    model.fc1.bias.data[0] = float("nan")
    with pytest.raises(guard.CheckpointError, match=r"fc1\.bias: is not finite"):
        guard.export(model, file)
    assert list(file.parent.iterdir()) == [file]
    assert torch.equal(outputs(strictly_loaded(file, mlp(1))), outputs(mlp()))


def test_the_command_exports_a_run_and_says_which_checkpoint(tmp_path):
    tree = {"models": {"G": dict(mlp(0).state_dict()), "D": dict(mlp(1).state_dict())}}
    checkpoint, file = write_ours(tmp_path / "checkpoints", tree), tmp_path / "D.safetensors"
    with pytest.raises(guard.CheckpointError, match="ambiguous"):
        guard.export(tmp_path, file)
    result = CliRunner().invoke(build_app(), ["export", str(tmp_path), str(file), "--part", "D"])
    assert result.exit_code == 0 and checkpoint.name in result.stdout
    assert torch.equal(outputs(strictly_loaded(file, mlp(2))), outputs(mlp(1)))
