import json
import os

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from typer.testing import CliRunner

from guard import UsageError
from guard.cli.app import build_app
from guard.records import CheckpointState
from guard_agents.loading.inspection import inspect_checkpoint
from tests.support.checkpoints import adam, mlp, saved, train, tree_of, write_ours

INF = float("inf")


def run(*arguments):
    return CliRunner().invoke(build_app(), ["check", *map(str, arguments)], catch_exceptions=False)


def as_json(*arguments):
    result = run(*arguments, "--json")
    document = json.loads(result.stdout)
    assert result.exit_code == (0 if document["healthy"] else 1)
    return document


@pytest.mark.parametrize(
    ("key", "value", "severity", "code"),
    [
        ("attn.mask", torch.tensor([0.5, -INF]), "info", "mask"),
        ("attn.bias", torch.full((3, 3), -INF).triu(1), "info", "mask"),
        ("observer.min_val", torch.tensor(INF), "info", "observer"),
        ("tracker.best", torch.tensor(INF), "warning", "infinite"),
        ("attn.mask", torch.tensor([0, float("nan")]), "error", "non_finite"),
        ("fc3.weight", torch.tensor([[0.5, -INF]]).bfloat16(), "error", "non_finite"),
        ("norm.running_var", torch.tensor([INF]), "error", "non_finite"),
        ("norm.running_var", torch.tensor([-1.0]), "error", "negative_variance"),
        ("fc3.weight", torch.tensor([[1e20, 1]]), "warning", "huge_values"),
        ("fc3.weight", torch.zeros(0), "error", "empty"),
        ("lora_B.weight", torch.zeros(2, 2), "warning", "all_zero"),
        ("fc3.weight", torch.tensor([[-0.0, 1]]), "info", "sparsity"),
    ],
)
def test_values_are_judged_by_what_they_are(tmp_path, key, value, severity, code):
    findings = inspect_checkpoint(saved(tmp_path, {**mlp().state_dict(), key: value})).findings
    assert [(each.severity, each.code) for each in findings if each.tensor] == [(severity, code)]


def test_a_value_deep_inside_a_large_tensor_is_found(tmp_path):
    weight = torch.ones(1001, 1003)
    weight[-1, -1] = INF
    assert "1 +inf" in inspect_checkpoint(saved(tmp_path, {"weight": weight})).errors[0].message


def test_prefixes_sparsity_and_optimizer_health_are_shown(tmp_path):
    model = mlp()
    prune.l1_unstructured(model.fc1, "weight", 0.75)
    train(model, optimizer := adam(model))
    for slots in optimizer.state.values():
        slots["exp_avg_sq"] = (slots["exp_avg_sq"] * 1e-6).half()
    content = {"model": nn.DataParallel(model).state_dict(), "optimizer": optimizer.state_dict()}
    result = run(saved(tmp_path, content))
    assert result.exit_code == 0
    for expected in (
        ": healthy",
        "prefix 'module.'",
        "fc1.weight: 75.0% sparse",
        "(float16) have underflowed",
    ):
        assert expected in result.stdout


def test_one_unhealthy_path_among_several_exits_1(tmp_path):
    good = saved(tmp_path, mlp().state_dict())
    bad = saved(tmp_path, {"[bold]\x1b[2J.weight": torch.tensor([INF])}, "bad.pt")
    document = as_json(good, bad)
    assert [each["path"] for each in document["findings"] if each["severity"] == "error"] == [str(bad)]
    assert not document["healthy"] and r"[bold]\x1b[2J.weight" in run(bad).stdout


def test_a_path_without_checkpoints_is_wrong_usage(tmp_path):
    for path in (tmp_path, tmp_path / "absent.pt"):
        with pytest.raises(UsageError):
            run(path)


def test_the_newest_healthy_file_of_a_folder_is_named(tmp_path):
    for epoch in (11, 10, 9):  # as after a copy, the times say nothing
        saved(tmp_path, mlp().state_dict(), f"epoch-{epoch}.pt")
    os.truncate(tmp_path / "epoch-11.pt", 500)
    (tmp_path / "notes.txt").write_text("not a checkpoint")
    assert as_json(tmp_path)["newest_healthy"] == str(tmp_path / "epoch-10.pt")
    assert "the newest healthy checkpoint is epoch-10.pt" in run(tmp_path).stdout


def test_files_beside_a_model_are_not_taken_for_it(tmp_path):
    model = saved(tmp_path, mlp().state_dict())
    saved(tmp_path, adam(mlp()).state_dict(), "optimizer.pt")
    saved(tmp_path, {"last_epoch": 3}, "scheduler.pt")
    document = as_json(tmp_path)
    assert document["healthy"] and document["newest_healthy"] == str(model)


def test_a_watched_object_may_hold_nan(tmp_path):
    tree = tree_of(mlp()) | {"objects": {"tracker": {"per_class": torch.tensor([1, float("nan")])}}}
    document = as_json(write_ours(tmp_path, tree))
    assert document["healthy"] and "warning" in [each["severity"] for each in document["findings"]]


def test_what_a_run_has_rejected_does_not_count_against_it(tmp_path):
    healthy = write_ours(tmp_path / "checkpoints", tree_of(mlp()))
    rejected = write_ours(tmp_path / "checkpoints", tree_of(mlp()), CheckpointState.REJECTED, step=2)
    document = as_json(tmp_path)
    assert document["healthy"] and document["newest_healthy"] == str(healthy)
    assert not as_json(rejected)["healthy"]


def test_against_shows_what_changed_and_what_never_moved(tmp_path):
    model = mlp()
    before = saved(tmp_path, nn.DataParallel(model).state_dict())
    model.fc1.weight.data *= 1.5
    prune.identity(model.fc2, "weight")
    model.fc2.bias = None
    after = write_ours(tmp_path, tree_of(model))
    findings = {each["tensor"]: each for each in as_json(after, "--against", before)["findings"]}
    assert "changed by 0.5 of its norm" in findings["models.model.fc1.weight"]["message"]
    codes = [findings[f"models.model.{key}"]["code"] for key in ("fc1.bias", "fc2.weight", "fc2.bias")]
    assert codes == ["unchanged", "unchanged", "removed"]
