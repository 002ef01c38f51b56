"""Remedies that act on the update: fresh optimizer state, clipping, and the learning rate."""

import pytest
import torch

import guard
from guard.runs.run_folder import RunFolder
from tests.support.faults import around, halt_of, scaled, sgd
from tests.support.training import Job, assert_same_bits, batches, layers, mlp


def updates(job):
    return {name: int(job.optimizer.state[each]["step"]) for name, each in job.model.named_parameters()}


def test_bad_state_is_reset_for_its_parameter_only(tmp_path):
    class Damaged(Job):
        def after_update(self):
            if self.run.index == 5:
                self.optimizer.state[self.model.fc2.weight]["exp_avg_sq"][0, 3] = -1.0

    job = Damaged(mlp)
    job.guarded(tmp_path, batches(10))
    (incident,) = job.incidents
    assert (incident.step, incident.phase, incident.where) == (6, "optimizer", "fc2.weight")
    assert incident.actions == ("reset_optimizer",)
    assert updates(job) == {"fc1.weight": 10, "fc1.bias": 10, "fc2.weight": 4, "fc2.bias": 10}


@pytest.mark.parametrize(("names", "first"), [((), 4), (("fc2",), 10)])
def test_the_user_resets_it(tmp_path, names, first):
    job = Job(mlp)
    job.guarded(tmp_path, batches(10), body=lambda index: index == 5 and job.run.reset_optimizer(*names))
    assert updates(job) == {"fc1.weight": first, "fc1.bias": first, "fc2.weight": 4, "fc2.bias": 4}
    assert job.actions == ["reset_optimizer"]


def test_a_reset_of_an_unknown_name_is_refused(tmp_path):
    job = Job(mlp)
    with pytest.raises(guard.UsageError, match="'fc3'"):
        job.guarded(tmp_path, batches(3), body=lambda _: job.run.reset_optimizer("fc3"))


def with_frequent_spikes(folder, **options):
    data = [
        (x * (1e3 if place >= 20 and place % 4 == 0 else 1), y) for place, (x, y) in enumerate(batches(50))
    ]
    job = Job(mlp, loss=lambda model, batch: (model(batch[0]) - batch[1]).abs().mean(), **options)
    job.guarded(folder, data, {"on_loss_rise": "warn"})
    assert job.actions == ["skip"] * 5 + ["rollback", "clip_gradients"]
    return job


def test_spikes_too_many_to_skip_turn_on_clipping_and_are_given_back(tmp_path):
    job = with_frequent_spikes(tmp_path, optimizer=sgd(0.02))
    assert "turned on gradient clipping" in job.incidents[5].message
    assert set(job.indices) == set(range(50))
    assert max(float(each.detach().abs().max()) for each in job.model.parameters()) < 1


def test_clipping_is_in_true_units_under_a_scaler_with_a_fused_optimizer(tmp_path):
    plain = with_frequent_spikes(tmp_path / "plain", optimizer=sgd(0.02))
    fused = with_frequent_spikes(tmp_path / "fused", optimizer=sgd(0.02, fused=True), scale=1024.0)
    torch.testing.assert_close(fused.model.state_dict(), plain.model.state_dict(), atol=1e-3, rtol=0)


def linear():
    return layers(fc=torch.nn.Linear(6, 1))


def constant(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)


def test_a_lowered_rate_is_that_of_a_plain_run_and_is_kept_across_a_restart(tmp_path):
    data = batches(60)
    expected = Job(linear, sgd(0.6), schedule=constant).plain(data)[0]
    first = Job(linear, sgd(1.2), schedule=constant)
    first.guarded(tmp_path, data, {"lr_trial_steps": 0}, steps=40)
    second = Job(linear, sgd(1.2), schedule=constant)
    assert_same_bits(second.guarded(tmp_path, data, {"lr_trial_steps": 0}, steps=60)[0], expected)
    assert second.actions == first.actions == ["rollback", "lower_lr"]
    assert second.optimizer.param_groups[0]["lr"] == 1.2


@pytest.mark.parametrize(("rate", "factor"), [(0.8, 0.75), (0.1, 1.0)])
def test_a_cut_shrinks_when_the_run_is_resumed_with_a_lower_rate(tmp_path, rate, factor):
    for scripted, steps in ((1.2, 40), (rate, 45)):
        job = Job(linear, sgd(scripted), schedule=lambda _: torch.nn.Identity())
        job.scheduler.step = lambda: None
        job.guarded(tmp_path, batches(60), {"lr_trial_steps": 0}, steps=steps)
    lift = RunFolder(tmp_path, "job").read_record().overrides.remedies[-1]
    assert (lift.kind, lift.from_step) == ("quiet_stretch", 43)
    assert lift.settings.lr_factor == pytest.approx(factor)


def test_a_cut_ends_when_the_body_resets_the_weights_and_lowers_the_rate(tmp_path):
    def start_anew(index):
        if index == 49:
            job.model.fc.reset_parameters()
            job.optimizer.param_groups[0]["lr"] = 0.1

    job = Job(linear, sgd(1.2), schedule=constant)
    job.guarded(tmp_path, batches(60), {"lr_trial_steps": 0}, body=start_anew)
    cut, lift = RunFolder(tmp_path, "job").read_record().overrides.remedies
    assert (cut.settings.lr_factor, lift.settings.lr_factor, lift.from_step) == (0.5, 1.0, 52)


def test_it_eases_back_after_a_quiet_stretch(tmp_path):
    def falling(optimizer):
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, [30], 0.1)

    job = Job(linear, sgd(2.4), schedule=falling)
    job.guarded(tmp_path, batches(150), {"lr_trial_steps": 0, "lr_recovery_steps": 50})
    raised = [incident for incident in job.incidents if incident.kind == "quiet_stretch"]
    assert job.actions.count("lower_lr") == len(raised) == 2
    assert ["to 0.5 times" in raised[0].message, "own learning rate" in raised[1].message] == [True, True]
    assert raised[1].step - raised[0].step == 50


def test_cuts_that_did_not_help_are_undone_for_the_mended_script(tmp_path):
    def job(tanh):
        return Job(around(tanh), sgd(1e-3), schedule=constant)

    data = [*batches(3), *scaled(batches(20), 300)]
    halting = job(lambda x: x.sinh() / x.cosh())
    assert "undid the remedies" in halt_of(halting, tmp_path, data).message
    assert "lower_lr" in halting.actions

    at_the_full_rate = job(torch.tanh)
    at_the_full_rate.model.load_state_dict(halting.model.state_dict())
    expected = at_the_full_rate.plain(data[3:])[0]
    assert_same_bits(job(torch.tanh).guarded(tmp_path, data)[0], expected)
