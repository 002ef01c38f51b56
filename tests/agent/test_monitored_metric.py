import pytest

import guard
from tests.support.policies import MONITOR, TOO_FAST_FROM, Bandit, RepeatableBandit, contexts, too_fast
from tests.support.ranks import on_ranks
from tests.support.training import NAN, assert_same_bits

DATA = contexts(200)


def kinds(job):
    return [str(incident.kind) for incident in job.incidents]


def test_a_collapse_is_rolled_back_to_before_it_began(tmp_path):
    (plain := Bandit(too_fast)).plain(DATA)
    (job := RepeatableBandit(too_fast)).guarded(tmp_path, DATA, MONITOR)

    assert plain.final_reward() < 0.4 and job.final_reward() > 0.8
    assert set(kinds(job)) == {"metric_collapse"} and set(job.actions) == {"rollback", "lower_lr"}
    assert "learning rate: `reward`" in job.incidents[0].message
    assert job.indices.count(TOO_FAST_FROM) > 1


def test_a_task_that_gets_harder_is_told_from_a_collapse(tmp_path):
    class Curriculum(RepeatableBandit):
        def width(self):
            return 1.0 if self.position < TOO_FAST_FROM else 0.1

    plain = Curriculum().plain(DATA[:180])
    assert_same_bits((job := Curriculum()).guarded(tmp_path, DATA[:180], MONITOR), plain)
    assert not job.actions and "task has probably changed" in job.incidents[0].message


def test_a_reward_from_outside_the_step_does_not_clear_the_weights(tmp_path):
    class Episodic(Bandit):
        latest = NAN

        def result(self, loss, reward):
            return {"loss": loss, "reward": self.latest}

    def roll_out(step):
        job.latest = job.rewards[step]

    (job := Episodic(too_fast)).guarded(tmp_path, DATA[:180], MONITOR, roll_out)
    assert "rollback" in job.actions and "could not test" in job.incidents[0].message


def test_a_loss_that_means_nothing_is_not_judged(tmp_path):
    class Drifting(Bandit):
        def result(self, loss, reward):
            return {"loss": loss + (1 if self.position < 60 else 1e4), "reward": reward}

    plain = Drifting().plain(DATA[:130])
    assert_same_bits((job := Drifting()).guarded(tmp_path, DATA[:130], MONITOR), plain)
    assert not job.incidents


def test_a_reward_that_has_yet_to_come_is_no_dead_run(tmp_path):
    class Unrewarded(Bandit):
        def width(self):
            return 1e-9

    (job := Unrewarded()).guarded(tmp_path, DATA[:70], MONITOR)
    assert not job.actions and job.indices == list(range(70))


def test_a_reported_metric_that_should_be_low_halts_the_run_in_a_sound_state(tmp_path):
    config = {"monitor": {"metric": "regret", "goal": "min"}, "mode": "halt"}
    job = Bandit(too_fast)

    def validate(step):
        if step % 4 == 0:
            job.run.report(regret=1 - job.rewards[step])

    with pytest.raises(guard.Halted, match="`regret` rose from"):
        job.guarded(tmp_path, DATA, config, validate)
    assert job.position <= TOO_FAST_FROM


@pytest.mark.parametrize(("name", "steps"), [("Reward", 120), ("never", 10)])
def test_a_metric_that_never_appears_is_named_once(tmp_path, name, steps):
    (job := Bandit()).guarded(tmp_path, DATA[:steps], {"monitor": {"metric": name, "goal": "max"}})
    (incident,) = job.incidents
    assert (incident.kind, incident.count, incident.step) == ("missing_metric", 1, min(steps, 100))
    assert f"`{name}`" in incident.message and "`reward`" in incident.message


def test_a_run_that_ends_in_a_fall_is_warned_of_it(tmp_path):
    (job := Bandit(too_fast)).guarded(tmp_path, DATA[:145], MONITOR)
    assert kinds(job) == ["metric_collapse"] and not job.actions


@pytest.mark.slow
def test_a_resume_in_the_middle_of_a_fall_changes_nothing(tmp_path):
    config = MONITOR | {"checkpoint": {"every": 60}, "lr_trial_steps": 0}
    whole = Bandit(too_fast).guarded(tmp_path / "whole", DATA, config)
    Bandit(too_fast).guarded(tmp_path, DATA, config, steps=120)
    assert_same_bits((job := Bandit(too_fast)).guarded(tmp_path, DATA, config), whole)
    assert "rollback" in job.actions


@pytest.mark.parametrize("monitor", [{"metric": "reward"}, {"metric": " ", "goal": "max"}, "reward"])
def test_an_incomplete_monitor_is_refused(tmp_path, monitor):
    with pytest.raises(guard.ConfigError, match="monitor"):
        Bandit().watch(tmp_path, {"monitor": monitor})


def _taking_turns(rank, folder):
    class Episodic(Bandit):
        def result(self, loss, reward):
            return {"loss": loss, "reward": reward if self.position % 3 == rank else NAN}

    (job := Episodic(too_fast)).guarded(folder, contexts(180, seed=rank), MONITOR)
    return job.indices, [incident.message for incident in job.incidents], job.actions


@pytest.mark.slow
def test_ranks_that_have_the_metric_at_different_steps_roll_back_together(tmp_path):
    first, second = on_ranks(2, _taking_turns, tmp_path)
    assert first == second and "rollback" in first[2]
