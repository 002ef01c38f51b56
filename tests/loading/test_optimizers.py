import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn.utils import parametrizations, prune

import guard
from tests.support.checkpoints import adam, identical, mlp, saved, train, tree_of, write_ours

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def build(seed, pruning):
    model = mlp(seed)
    optimizer = adam(model)
    if pruning != "never":
        prune.l1_unstructured(model.fc1, "weight", 0.5)
    return model, adam(model) if pruning == "first" else optimizer


def together(folder, model, optimizer):
    return saved(folder, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})


def as_trainer_folder(folder, model, optimizer):
    save_file(model.state_dict(), folder / "model.safetensors")
    saved(folder, optimizer.state_dict(), "optimizer.pt")
    return folder


def as_dcp(folder, model, optimizer):
    weights, moments = get_state_dict(nn.DataParallel(model), optimizer)
    dcp.save({"model": weights, "optim": moments}, checkpoint_id=folder)
    return folder


def as_ours(folder, model, optimizer):
    return write_ours(folder, tree_of(model, optimizer))


@pytest.mark.parametrize("write", [together, as_trainer_folder, as_dcp, as_ours])
@pytest.mark.parametrize(
    ("saving", "loading"),
    [("never", "never"), ("first", "never"), ("later", "never"), ("first", "later"), ("later", "first")],
)
def test_training_resumes_exactly_whenever_the_optimizer_was_built(tmp_path, write, saving, loading):
    reference, fresh = build(0, saving), build(1, loading)
    reference[1].param_groups[0]["lr"] = np.float64(0.03)
    train(*reference)
    assert guard.load(write(tmp_path, *reference), *fresh).warnings == []
    assert train(*fresh, start=3) == train(*reference, start=3)


def test_groups_in_an_order_of_the_users_own(tmp_path):
    def grouped(seed):
        model = mlp(seed, hidden=4)
        groups = [{"params": [model.fc2.weight, model.fc1.weight]}, {"params": [model.fc2.bias], "lr": 0.3}]
        return model, torch.optim.SGD(groups, lr=0.1, momentum=0.9)

    reference, fresh = grouped(0), grouped(1)
    train(*reference)
    assert guard.load(together(tmp_path, *reference), *fresh).warnings == []
    assert train(*fresh, start=3) == train(*reference, start=3)


def test_state_that_could_belong_to_either_parameter_is_left_out(tmp_path):
    reference, model = (nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)) for _ in range(2))
    prune.random_unstructured(reference[0], "weight", 0.5)
    train(reference, theirs := adam(reference))
    report = guard.load(together(tmp_path, reference, theirs), model, optimizer := adam(model))
    assert "ambiguous" in report.warnings[0]
    assert {id(parameter) for parameter in optimizer.state} == {id(model[1].weight), id(model[1].bias)}


def test_a_weight_that_changed_form_starts_afresh_and_the_rest_resumes(tmp_path):
    reference, model = mlp(0), mlp(1)
    parametrizations.weight_norm(reference.fc1)
    train(reference, theirs := adam(reference))
    report = guard.load(together(tmp_path, reference, theirs), model, optimizer := adam(model))
    assert report.warnings == ["optimizer state is missing, and starts afresh, for fc1.weight"]
    for ours, its in ((model.fc1.bias, reference.fc1.bias), (model.fc2.weight, reference.fc2.weight)):
        assert identical(optimizer.state[ours], theirs.state[its])


def test_the_optimizer_that_fits_is_chosen_among_several(tmp_path):
    generator, critic = build(0, "never"), (other := mlp(2, hidden=9), adam(other))
    train(*generator), train(*critic)
    content = {"G": generator[0], "D": critic[0], "opt_D": critic[1], "opt_G": generator[1]}
    fresh = build(1, "never")
    path = saved(tmp_path, {name: each.state_dict() for name, each in content.items()})
    assert guard.load(path, *fresh).warnings == []
    assert train(*fresh, start=3) == train(*generator, start=3)


def test_missing_foreign_and_underflowed_state_are_warnings(tmp_path):
    model, optimizer = build(0, "never")
    train(model, optimizer)
    assert "missing" in guard.load(saved(tmp_path, model.state_dict()), *build(1, "never")).warnings[0]
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    assert "another algorithm" in guard.load(together(tmp_path, model, optimizer), model, sgd).warnings[0]
    optimizer.state[model.fc1.weight]["exp_avg_sq"][0] = 0
    assert "underflowed" in guard.load(together(tmp_path, model, optimizer), *build(1, "never")).warnings[0]


def test_non_finite_moments_refuse_the_whole_load(tmp_path):
    reference, fresh = build(0, "never"), build(1, "never")
    train(*reference)
    reference[1].state[reference[0].fc2.bias]["exp_avg_sq"][0] = float("inf")
    path = together(tmp_path, *reference)
    with pytest.raises(guard.CheckpointError, match="exp_avg_sq: optimizer state is not finite"):
        guard.load(path, *fresh)
    assert identical(fresh[0].state_dict(), mlp(1).state_dict()) and not fresh[1].state
    guard.load(path, fresh[0])
    assert identical(fresh[0].state_dict(), reference[0].state_dict())


def test_momentum_from_before_the_pruning_does_not_regrow_weights(tmp_path):
    reference, fresh = build(0, "never"), build(1, "never")
    train(*reference)
    prune.l1_unstructured(reference[0].fc1, "weight", 0.5)
    guard.load(together(tmp_path, *reference), *fresh)
    assert train(*fresh, start=3) == train(*reference, start=3)
