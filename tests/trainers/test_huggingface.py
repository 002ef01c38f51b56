import contextlib
import http.client
import math
import os
import socket
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import guard
from tests.support.huggingface import Diary, InOrder, history, make_trainer
from tests.support.trainers import TOO_STEEP_AT, Crash, Samples, Stream, bits, is_finite, remedies, too_steep

UPDATES_AT_A_STREAMS_END = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
EVALUATED = {"eval_strategy": "steps", "eval_steps": 10, "save_strategy": "steps", "save_steps": 10}
HEALTHY = {
    "plain": dict,
    "accumulation": lambda: {"gradient_accumulation_steps": 3, "data": Samples(jitter=0.1)},
    "bf16": lambda: {"bf16": True, "max_steps": 30},
    "stream": lambda: {
        "data": Stream(Samples(jitter=0.1)),
        "max_steps": 20,
        "gradient_accumulation_steps": 3 if UPDATES_AT_A_STREAMS_END else 2,
    },
    "best model": lambda: {**EVALUATED, "load_best_model_at_end": True, "save_total_limit": 2},
    "plateau by epoch": lambda: {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "eval_strategy": "epoch",
        "logging_strategy": "epoch",
        "num_train_epochs": 2.5,
    },
}


@pytest.fixture(autouse=True)
def environment_kept():
    with mock.patch.dict(os.environ):  # transformers 4 leaves its precision there
        yield


def saved(folder):
    return sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("checkpoint-*"))


@pytest.mark.parametrize("setting", HEALTHY)
def test_a_healthy_run_has_the_same_bits_events_and_logs(tmp_path, setting):
    def train(folder, guarded):
        trainer = make_trainer(folder, callbacks=[diary := Diary()], **HEALTHY[setting]())
        run = guarded and guard.attach(trainer, dir=tmp_path)
        trainer.train()
        assert not (run and run.incidents)
        return bits(trainer.model), diary.events, diary.logs, history(trainer), saved(folder)

    assert train(tmp_path / "guarded", True) == train(tmp_path / "plain", False)


def test_a_poisoned_sample_is_skipped_and_the_scheduler_moves_on(tmp_path):
    arguments = {"kind": InOrder, "gradient_accumulation_steps": 2, "logging_steps": 1}
    plain = make_trainer(tmp_path, Samples(poisoned=[41]), **arguments)
    plain.train()
    trainer = make_trainer(tmp_path, Samples(poisoned=[41]), callbacks=[diary := Diary()], **arguments)
    run = guard.attach(trainer, dir=tmp_path)
    trainer.train()

    assert not is_finite(plain.model) and is_finite(trainer.model)
    assert remedies(run) == [(5, "skip"), (16, "skip")]
    assert (run.incidents[0].phase, run.incidents[0].samples) == ("input", (41,))
    assert trainer.lr_scheduler.state_dict() == plain.lr_scheduler.state_dict()
    assert [step for name, step, _ in diary.events if name == "on_step_end"] == list(range(1, 23))
    losses = {step: logs["loss"] for step, logs in diary.logs if "loss" in logs}
    assert set(range(1, 23)) - losses.keys() == {6, 17}
    assert all(0 < loss < math.inf for loss in losses.values())


def test_a_divergence_is_rolled_back_and_each_step_is_logged_once(tmp_path):
    arguments = {"schedule": too_steep, "max_steps": 150, **EVALUATED, "save_total_limit": 1}
    plain = make_trainer(tmp_path / "plain", **arguments)
    plain.train()
    trainer = make_trainer(tmp_path / "out", callbacks=[diary := Diary()], **arguments)
    run = guard.attach(trainer, dir=tmp_path)
    trainer.train()

    assert not plain.evaluate()["eval_loss"] < 10
    assert any({"rollback", "lower_lr"} <= set(remedy) for remedy in remedies(run))
    assert trainer.state.global_step == 150
    assert [entry["step"] for entry in history(trainer) if "loss" in entry] == list(range(5, 151, 5))
    assert [step for step, logs in diary.logs if "loss" in logs] == list(range(5, 151, 5))
    assert trainer.evaluate()["eval_loss"] < 1
    assert saved(tmp_path / "out") == [150]


@pytest.mark.parametrize("crash_at", [8, 13])
def test_a_crashed_run_resumes_exactly(tmp_path, crash_at):
    def train(name, crash_at=None):
        data, diary = Samples(poisoned=[41], jitter=0.1), Diary(crash_at)
        trainer = make_trainer(
            tmp_path / name, data, callbacks=[diary], gradient_accumulation_steps=2, **EVALUATED
        )
        run = guard.attach(trainer, name, tmp_path / "runs", {"checkpoint": {"every": 3}})
        trainer.train()
        return (bits(trainer.model), history(trainer), remedies(run)), len(diary.events)

    with pytest.raises(Crash):
        train("broken", crash_at)
    (resumed, fewer_events), (whole, all_events) = train("broken"), train("whole")
    assert resumed == whole and fewer_events < all_events
    assert train("whole")[0][0] == whole[0]


@pytest.mark.parametrize("step", [10, 22])
def test_the_trainers_own_checkpoint_is_resumed_as_without_the_guard(tmp_path, step):
    make_trainer(tmp_path / "first", save_strategy="steps", save_steps=step).train()

    def train(guarded):
        trainer = make_trainer(tmp_path / "second")
        _ = guarded and guard.attach(trainer, dir=tmp_path)
        trainer.train(resume_from_checkpoint=str(tmp_path / "first" / f"checkpoint-{step}"))
        return bits(trainer.model), history(trainer)

    assert train(guarded=True) == train(guarded=False)


def test_a_halt_comes_out_of_train_and_a_healthy_checkpoint_is_left(tmp_path):
    arguments = {"save_strategy": "steps", "save_steps": 6, "save_total_limit": 1}
    trainer = make_trainer(tmp_path / "out", schedule=too_steep, max_steps=150, **arguments)
    guard.attach(trainer, dir=tmp_path, config={"mode": "halt"})
    with pytest.raises(guard.Halted) as halted:
        trainer.train()

    assert halted.value.incident.step >= TOO_STEEP_AT and is_finite(trainer.model)
    assert 1 <= len(saved(tmp_path / "out")) <= 3 and saved(tmp_path / "out")[0] <= TOO_STEEP_AT
    assert saved(tmp_path / "out")[-1] <= trainer.state.global_step


@pytest.mark.parametrize("steps_into_the_rise", [1, 7])
def test_a_trainer_that_crashed_in_a_rise_resumes_from_its_own_checkpoint_and_recovers(
    tmp_path, steps_into_the_rise
):
    def train(crash_at=None):
        arguments = {"save_strategy": "steps", "save_steps": 6, "callbacks": [Diary(crash_at)]}
        trainer = make_trainer(tmp_path / "out", schedule=too_steep, max_steps=150, **arguments)
        run = guard.attach(trainer, "job", tmp_path / "runs")
        trainer.train(resume_from_checkpoint=crash_at is None)
        return run, trainer.evaluate()["eval_loss"]

    with pytest.raises(Crash):
        train(TOO_STEEP_AT + steps_into_the_rise)
    run, loss = train()
    rollback = next(incident for incident in run.incidents if "rollback" in incident.actions)
    assert "lower_lr" in rollback.actions and loss < 0.1


@pytest.mark.parametrize(("every", "first_step"), [(8, 12), (13, 13)], ids=["the trainer's", "the guard's"])
def test_a_restart_goes_on_from_the_later_checkpoint(tmp_path, every, first_step):
    def train(crash_at=None):
        arguments = {"save_strategy": "steps", "save_steps": 6, "callbacks": [Diary(crash_at)]}
        trainer = make_trainer(tmp_path / "out", **arguments)
        run = guard.attach(trainer, "job", tmp_path / "runs", {"checkpoint.every": every})
        trained = []
        trainer.model.register_forward_hook(lambda *_: trained.append(trainer.state.global_step))
        trainer.train(resume_from_checkpoint=crash_at is None)
        return trained[0], bits(trainer.model), run.incidents

    with pytest.raises(Crash):
        train(15)
    whole = make_trainer(tmp_path / "whole")
    whole.train()
    assert train() == (first_step, bits(whole.model), [])


def test_a_damaged_checkpoint_does_not_push_out_the_last_sound_one(tmp_path):
    class FullDisk(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            if self.state.global_step > 10:
                weights = tmp_path / "out" / f"checkpoint-{self.state.global_step}" / "model.safetensors"
                weights.write_bytes(weights.read_bytes()[:-100])

    arguments = {"save_strategy": "steps", "save_steps": 10, "save_total_limit": 1, "max_steps": 30}
    trainer = make_trainer(tmp_path / "out", kind=FullDisk, **arguments)
    run = guard.attach(trainer, dir=tmp_path)
    trainer.train()

    assert [(each.step, each.kind) for each in run.incidents] == [
        (20, "checkpoint_damaged"),
        (30, "checkpoint_damaged"),
    ]
    assert saved(tmp_path / "out") == [10, 30]


def test_early_stopping_ends_the_run_where_it_would(tmp_path):
    def train(guarded):
        stopper = transformers.EarlyStoppingCallback(1, early_stopping_threshold=10.0)
        trainer = make_trainer(
            tmp_path / str(guarded), callbacks=[stopper], load_best_model_at_end=True, **EVALUATED
        )
        _ = guarded and guard.attach(trainer, dir=tmp_path)
        return trainer.train().global_step, bits(trainer.model)

    assert train(guarded=True) == train(guarded=False) == (20, train(guarded=False)[1])


def test_a_second_training_is_a_run_of_its_own(tmp_path):
    def train_twice(guarded):
        trainer = make_trainer(tmp_path, max_steps=6)
        run = guarded and guard.attach(trainer, "twice", tmp_path)
        trainer.train()
        trainer.train()
        assert not run or run.name == "twice-2"
        return bits(trainer.model)

    assert train_twice(guarded=True) == train_twice(guarded=False)


def test_the_guard_prunes_and_an_overflow_of_fp16_changes_the_precision(tmp_path):
    class InHalf(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            with torch.autocast("cpu", dtype=torch.float16):
                scale = 1e5 if self.state.global_step >= 12 else 1.0
                return super().compute_loss(model, {**inputs, "x": inputs["x"] * scale}, **kwargs)

    trainer = make_trainer(tmp_path, kind=InHalf)
    pruning = {"final_sparsity": 0.5, "end_step": 8, "frequency": 2}
    run = guard.attach(trainer, dir=tmp_path, config={"pruning": pruning})
    trainer.train()

    assert any("change_precision" in remedy for remedy in remedies(run)) and is_finite(trainer.model)
    assert (trainer.model.layers[0].weight == 0).float().mean() == 0.5


@pytest.mark.parametrize("method", ["train", "_inner_training_loop"])
def test_a_loop_of_the_subclass_is_refused_before_its_first_update(tmp_path, method):
    def own_loop(self, *args, **kwargs):
        sum(weight.sum() for weight in self.model.parameters()).backward()
        torch.optim.SGD(self.model.parameters(), 1.0).step()

    trainer = make_trainer(tmp_path, kind=type("OwnLoop", (transformers.Trainer,), {method: own_loop}))
    before = [weight.clone() for weight in trainer.model.parameters()]
    guard.attach(trainer, dir=tmp_path)
    with pytest.raises(guard.UsageError, match="loop of its own"):
        trainer.train()
    assert all(map(torch.equal, before, trainer.model.parameters()))


def test_an_override_that_leads_to_the_trainers_loop_in_any_way_is_guarded(tmp_path):
    class Indirect(transformers.Trainer):
        def train(self):
            return self.delegate()

        delegate = transformers.Trainer.train

    trainer = make_trainer(tmp_path, kind=Indirect)
    run = guard.attach(trainer, dir=tmp_path)
    trainer.train()
    assert run.index == trainer.state.global_step > 0


def test_what_cannot_be_guarded_is_refused_at_once(tmp_path):
    in_backward, twice = make_trainer(tmp_path), make_trainer(tmp_path)
    in_backward.args.optim = "lomo"
    guard.attach(twice)
    refusals = {
        "updates in the backward pass": in_backward,
        "under guard already": twice,
        "use guard.watch": twice.model,
    }
    for message, thing in refusals.items():
        with pytest.raises(guard.UsageError, match=message):
            guard.attach(thing)
    with pytest.raises(guard.ConfigError, match="mode"):
        guard.attach(make_trainer(tmp_path), config={"mode": "mend"})


def test_the_steps_and_incidents_reach_the_metrics(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    wanted = {'guard_step{run="job"} 13.0', 'guard_incidents_total{kind="non_finite",run="job"} 1.0'}
    lines = set()

    class Scraper(transformers.TrainerCallback):
        def on_epoch_end(self, *_, **__):
            deadline = time.monotonic() + 60  # reports travel in the background
            while not wanted <= lines and time.monotonic() < deadline:
                with contextlib.closing(http.client.HTTPConnection(address)) as connection:
                    connection.request("GET", "/metrics")
                    lines.update(connection.getresponse().read().decode().splitlines())
                time.sleep(0.1)

    trainer = make_trainer(tmp_path, Samples([41]), kind=InOrder, callbacks=[Scraper()], max_steps=14)
    guard.attach(trainer, "job", tmp_path, {"metrics": address})
    trainer.train()
    assert wanted <= lines
