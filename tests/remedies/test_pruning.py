"""Pruning from config, and its repair when it causes a fault."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

import guard
from guard_agents.remedies.masks import global_threshold
from tests.support.faults import around, sparsity, standardised_mlp
from tests.support.ranks import on_ranks
from tests.support.training import Job, assert_same_bits, batches, layers, mlp


def deep():
    return layers(
        fc1=nn.Linear(6, 16),
        norm=nn.LayerNorm(16),
        block=nn.Sequential(nn.Linear(16, 16), nn.ReLU()),
        head=nn.Linear(16, 1),
    )


def pruned(folder, model=deep, steps=12, body=None, **keys):
    job = Job(model)
    config = {"pruning": {"final_sparsity": 0.5, "end_step": 8, "frequency": 2, **keys}}
    job.guarded(folder, batches(steps), config, body and (lambda _: body(job.model)))
    return job


def sparsities(model):
    return {name: share for name, weight in model.named_parameters() if (share := sparsity(weight))}


def test_it_follows_the_polynomial_schedule(tmp_path):
    seen = []
    keys = {"initial_sparsity": 0.25, "final_sparsity": 0.75, "begin_step": 2, "end_step": 8, "frequency": 3}
    job = pruned(tmp_path, body=lambda model: seen.append(sparsity(model.block[0].weight)), **keys)
    assert seen == [0] * 2 + [0.25] * 3 + [0.75 - 0.5 / 8] * 3 + [0.75] * 4
    assert job.incidents == []


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ({}, ["fc1.weight", "block.0.weight", "head.weight"]),
        ({"include": "block"}, ["block.0.weight"]),
        ({"exclude": ["he*", "block"]}, ["fc1.weight"]),
        ({"include": ["fc1", "fc1.bias"]}, ["fc1.weight", "fc1.bias"]),
    ],
    ids=str,
)
def test_which_weights_are_pruned(tmp_path, keys, names):
    assert sparsities(pruned(tmp_path, **keys).model) == dict.fromkeys(names, 0.5)


def test_the_gain_of_a_normalised_weight_is_not_pruned(tmp_path):
    def model():
        made = mlp()
        parametrizations.weight_norm(made.fc1)
        return made

    names = list(sparsities(pruned(tmp_path, model, final_sparsity=0.25).model))
    assert names == ["fc1.parametrizations.weight.original1", "fc2.weight"]


def test_a_pattern_that_matches_nothing_is_refused(tmp_path):
    with pytest.raises(guard.ConfigError, match="'encoder' matches no module"):
        pruned(tmp_path, include="encoder")


def test_global_pruning_takes_more_from_the_smaller_weights(tmp_path):
    shares = sparsities(pruned(tmp_path, scope="global", exclude="head").model)
    assert shares["fc1.weight"] < 0.5 < shares["block.0.weight"]
    assert 96 * shares["fc1.weight"] + 256 * shares["block.0.weight"] == pytest.approx(176)


@given(st.lists(st.lists(st.floats(0, 2.0**100, width=32), min_size=1), min_size=1), st.floats(0, 1))
def test_the_global_threshold_is_that_of_a_sort(scores, share):
    ordered = sorted(score for layer in scores for score in layer)
    count = round(share * len(ordered))
    threshold = global_threshold(lambda: map(torch.tensor, scores), share)
    assert threshold == (ordered[count - 1] if count else -1)


def test_two_of_every_four(tmp_path):
    model = pruned(tmp_path, structure="2:4").model
    assert (model.block[0].weight.reshape(-1, 4) == 0).sum(1).unique().tolist() == [2]
    assert sparsity(model.fc1.weight) == 0, "its rows are no multiple of four"


def test_whole_channels(tmp_path):
    rows = pruned(tmp_path, structure="channel", exclude="head").model.block[0].weight == 0
    assert sorted(rows.sum(1).tolist()) == [0] * 8 + [16] * 8


HARSH = {"initial_sparsity": 0.3, "final_sparsity": 0.75, "include": "fc1"}


def test_an_emptied_channel_gets_a_weight_back_at_the_same_sparsity(tmp_path):
    job = pruned(tmp_path, standardised_mlp, **HARSH)
    (incident,) = job.incidents
    assert (incident.actions, incident.where) == (("adjust_pruning",), "act")
    assert "emptied channels of `fc1.weight`" in incident.message
    assert job.indices == list(range(12))
    assert job.model.fc1.weight.any(1).all()
    assert sparsity(job.model.fc1.weight) == 0.75


def test_a_layer_that_cannot_bear_any_zero_is_exempted(tmp_path):
    class Geometric(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 0.01 * self.weight.abs().log().mean()

    job = pruned(tmp_path, lambda: layers(fc1=nn.Linear(6, 16), act=nn.ReLU(), fc2=Geometric(16, 1)))
    assert job.actions == ["adjust_pruning"]
    assert "Exempted fc2.weight" in job.incidents[0].message
    assert sparsities(job.model) == {"fc1.weight": 0.5}


def test_a_step_that_only_the_previous_masks_cure_slows_the_ramp_and_then_lowers_it(tmp_path):
    class NeedsHalf(nn.Linear):
        def forward(self, x):
            return super().forward(x) * ((self.weight != 0).float().mean() - 0.52).sqrt()

    job = pruned(tmp_path, lambda: layers(a=NeedsHalf(6, 10), b=NeedsHalf(10, 10), c=NeedsHalf(10, 1)), 50)
    messages = [incident.message for incident in job.incidents]
    assert set(job.actions) == {"adjust_pruning"}
    assert "passes with the previous pruning masks" in messages[0] and "Slowed pruning down" in messages[0]
    assert sum("Slowed pruning down" in message for message in messages) == 2
    assert "from 50% to 40%" in messages[-1]
    assert job.indices == list(range(50))
    assert sparsity(job.model.b.weight) == pytest.approx(0.4)


def test_a_fault_that_pruning_did_not_cause_leaves_the_masks_alone(tmp_path):
    data, job = batches(12), Job(mlp)
    data[4][0][0] = torch.nan
    job.guarded(tmp_path, data, {"pruning": {"end_step": 8, "frequency": 2}})
    assert job.actions == ["skip"]
    assert sparsities(job.model) == {"fc1.weight": 0.5, "fc2.weight": 0.5}


def test_lamp_reaches_the_sparsity_and_empties_no_layer_of_small_weights(tmp_path):
    job = Job(mlp)
    job.model.fc2.weight.data.mul_(1e-3)
    job.optimizer.param_groups[0]["lr"] = 1e-6
    job.guarded(tmp_path, batches(2), {"pruning": {"final_sparsity": 0.75, "end_step": 0, "scope": "lamp"}})
    weights = [job.model.fc1.weight, job.model.fc2.weight]
    assert sparsity(torch.cat([weight.flatten() for weight in weights])) == 0.75
    assert sparsity(weights[1]) < sparsity(weights[0])


def test_a_sparsity_that_ruins_the_loss_is_lowered_last(tmp_path):
    def narrow():
        return layers(fc1=nn.Linear(6, 1))

    job = Job(narrow, lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    pruning = {
        "initial_sparsity": 0.95,
        "final_sparsity": 0.95,
        "begin_step": 60,
        "end_step": 60,
        "frequency": 5,
    }
    job.guarded(tmp_path, batches(220), {"pruning": pruning, "max_remedies": 16})
    messages = [incident.message for incident in job.incidents if incident.actions]
    expected = ["slowed pruning", "slowed pruning", "lowered the learning rate", "from 95% to 85%, as a last"]
    assert [words in message for words, message in zip(expected, messages, strict=False)] == [True] * 4
    assert 0 < sparsity(job.model.fc1.weight) < 0.95


def test_masks_are_equal_on_all_ranks_and_survive_a_restart(tmp_path):
    def scenario(rank):
        data, config = batches(14, rank), {"pruning": {**HARSH, "end_step": 10, "frequency": 2}}
        job = Job(standardised_mlp)
        expected = job.guarded(tmp_path / "unbroken", data, config)
        assert job.actions == ["adjust_pruning"]
        Job(standardised_mlp).guarded(tmp_path / "resumed", data, config, steps=7)
        assert_same_bits(
            Job(standardised_mlp).guarded(tmp_path / "resumed", data, config, steps=14), expected
        )
        return expected[0]

    first, second = on_ranks(2, scenario)
    assert_same_bits(first, second)
    assert sparsity(first["fc1.weight"]) == 0.75


@pytest.mark.parametrize("when", ["before the run", "in the loop", "in the step"])
def test_the_users_own_masks_are_repaired(tmp_path, when):
    job = Job(standardised_mlp)

    def cut(now):
        if now and not prune.is_pruned(job.model):
            prune.l1_unstructured(job.model.fc1, "weight", 0.75)

    def step(batch):
        cut(when == "in the step" and job.run.index == 5)
        return job.step(batch)

    cut(when == "before the run")
    for done in job.watch(tmp_path).train(step, batches(12)):
        cut(when == "in the loop" and done.index == 4)
    assert job.actions == ["adjust_pruning"]
    assert job.model.fc1.weight_mask.any(1).all()
    assert sparsity(job.model.fc1.weight_mask) == 0.75


def test_the_users_masks_are_repaired_in_compiled_code(tmp_path):
    def compiled(model):
        prune.l1_unstructured(model.fc1, "weight", 0.75)
        return torch.compile(model, backend="eager")

    job = Job(standardised_mlp, wrap=compiled)
    job.guarded(tmp_path, batches(12))
    assert job.actions == ["adjust_pruning"]
    assert job.bare.fc1.weight_mask.any(1).all()


def test_the_users_sound_masks_are_left_alone(tmp_path):
    def model():
        made = around(torch.relu)()
        prune.ln_structured(made.fc1, "weight", 0.5, n=1, dim=0)
        return made

    expected, job = Job(model).plain(batches(12)), Job(model)
    assert_same_bits(job.guarded(tmp_path, batches(12)), expected)
    assert job.actions == []
