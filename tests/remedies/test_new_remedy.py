"""The recipe for a new remedy: one class and one entry in `REMEDIES`, with no change of the wire."""

from collections import Counter
from functools import partial

import pytest
import torch

import guard
from guard.errors import UsageError
from guard.policy import plans, remedies
from guard.policy.case import Plan
from guard.policy.remedies.contract import MeasuredRemedy, UpdateRemedy, Variant, Wording
from guard.records import Action, Settings
from guard.report import wording
from guard.runs.run_folder import RunFolder
from guard.wire import codec, coordinator_pb2
from tests.support.training import Job, assert_same_bits, batches, mlp


class LargerEpsilon(UpdateRemedy):
    action = Action.CHANGE_PRECISION
    setting = "epsilon"
    experiments = (Wording("larger_epsilon", "with an epsilon of 1e-06"),)

    def variants(self, clues):
        if clues.is_in_the_update:
            yield Variant("larger_epsilon", {self.setting: 1e-6})

    def cure(self, case, experiment):
        plan = Plan("raised the optimizer's epsilon", (self.action,), {self.setting: 1e-6})
        return plans.give_back_skips(case, plan)

    def before_update(self, update, value):
        for group in update.groups():
            if "eps" in group:
                update.afterwards(partial(group.update, eps=group["eps"]))
                group["eps"] = value


def job_with(epsilon):
    return Job(mlp, optimizer=partial(torch.optim.Adam, lr=1e-2, eps=epsilon))


def with_a_dead_feature(count):
    """Its weights get no gradient, so Adam without an epsilon divides 0 by 0."""
    data = batches(count)
    for inputs, _ in data:
        inputs[:, 0] = 0
    return data


def test_without_the_remedy_the_run_halts(tmp_path):
    with pytest.raises(guard.Halted):
        job_with(0.0).guarded(tmp_path, with_a_dead_feature(12))


def test_it_is_tried_chosen_applied_stored_and_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(remedies, "REMEDIES", [*remedies.REMEDIES, LargerEpsilon()])
    data = with_a_dead_feature(12)
    by_hand = job_with(1e-6)
    by_hand.plain(data)
    job_with(0.0).guarded(tmp_path, data, steps=6)
    resumed = job_with(0.0)
    resumed.guarded(tmp_path, data)

    assert_same_bits(resumed.bare.state_dict(), by_hand.bare.state_dict())
    assert resumed.indices[0] == 6 and resumed.optimizer.param_groups[0]["eps"] == 0
    (incident,) = resumed.incidents
    assert (incident.step, incident.phase, incident.actions) == (0, "optimizer", ("change_precision",))
    assert LargerEpsilon.experiments[0].condition in incident.message
    settings = RunFolder(tmp_path, "job").read_record().overrides.latest
    assert settings.changes() == {"epsilon": 1e-6}
    assert codec.decode(Settings, codec.encode(settings)) == settings
    assert list(wording.overrides(settings)) == ["epsilon 1e-06"]


def test_settings_without_a_field_are_undone_one_by_one():
    first = Settings().changed({"epsilon": 1e-6, "lr_factor": 0.5})
    both = first.changed({"betas": [0.9, 0.95]})
    without_first = both.changed(Settings().differences_from(first))
    assert without_first == Settings().changed({"betas": [0.9, 0.95]})
    assert without_first.changed({"betas": None}) == Settings()


def test_a_value_that_is_not_json_is_refused_on_the_wire():
    message = coordinator_pb2.Settings(others=[coordinator_pb2.Setting(name="epsilon", value_json="{")])
    with pytest.raises(UsageError, match="value_json"):
        codec.decode(Settings, message.SerializeToString())


def test_no_two_remedies_share_a_setting_an_experiment_or_a_measured_action():
    settings = [remedy.setting for remedy in remedies.REMEDIES if remedy.setting]
    assert len(set(settings)) == len(settings)
    assert len(remedies.experiments()) == sum(len(remedy.experiments) for remedy in remedies.REMEDIES)
    # A warm-up is a lower rate, and has no effect where that has none.
    actions = Counter(remedy.action for remedy in remedies.REMEDIES if remedy.setting != "warm_up")
    assert {actions[remedy.action] for remedy in remedies.REMEDIES if isinstance(remedy, MeasuredRemedy)} == {
        1
    }
