"""TRL's own trainers, on a language model of a few thousand weights."""

import contextlib
import math

import pytest
import torch
import transformers

import guard
from tests.support.huggingface import Diary, history
from tests.support.trainers import Crash, remedies

pytestmark = pytest.mark.slow

LETTERS = "abcdefgh"
VOCABULARY = ["[pad]", "[end]", *LETTERS]
TEXTS = [f"{first} {second}" for first in LETTERS for second in LETTERS]
QUIET = {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": [], "disable_tqdm": True}


def make(name, folder, *, bad_steps=(), too_long=None, callbacks=(), reward=None, **arguments):
    import datasets
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(map(reversed, enumerate(VOCABULARY))), "[pad]")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[pad]", eos_token="[end]"
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    tokens = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **tokens))

    class Faulty(getattr(trl, f"{name}Trainer")):
        def compute_loss(self, model, inputs, **kwargs):
            if too_long is not None and too_long in inputs["prompt_ids"].tolist():
                raise torch.OutOfMemoryError("out of memory")
            loss = super().compute_loss(model, inputs, **kwargs)
            return loss * math.nan if self.state.global_step in bad_steps else loss

    defaults = {"learning_rate": 0.01, "logging_steps": 1, "per_device_train_batch_size": 4}
    defaults |= {"lr_scheduler_type": "constant"}
    parts = {"train_dataset": datasets.Dataset.from_dict({"text" if name == "SFT" else "prompt": TEXTS})}
    if name != "SFT":
        defaults |= {"num_generations": 4, "max_completion_length": 2, "beta": 0.0}
        parts["reward_funcs"] = reward or share_of_a
    config = getattr(trl, f"{name}Config")(str(folder), **QUIET, **(defaults | arguments))
    trainer = Faulty(model, args=config, processing_class=tokenizer, callbacks=list(callbacks), **parts)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def share_of_a(completion_ids, **_):
    return [ids.count(2) / 2 + sum(ids) / 1000 for ids in completion_ids]


class Reference(transformers.TrainerCallback):
    """It seeds each step, and drops the updates of some."""

    def __init__(self, dropped=()):
        self.dropped = dropped

    def on_step_begin(self, args, state, control, **_):
        torch.manual_seed(state.global_step)

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if state.global_step in self.dropped:
            model.zero_grad()


def weights(trainer):
    return [each.tolist() for each in trainer.model.parameters()]


def column(trainer, name):
    return {entry["step"] - 1: entry[name] for entry in history(trainer) if name in entry}


@pytest.mark.parametrize("name", ["RLOO", pytest.param("GRPO", marks=pytest.mark.extra)])
def test_a_whole_rollout_is_skipped_and_a_resume_makes_the_same_ones(tmp_path, name):
    bad, arguments = [4, 5, 6, 7], {"max_steps": 14, "steps_per_generation": 2, "num_iterations": 2}
    (plain := make(name, tmp_path, callbacks=[Reference(bad)], **arguments)).train()
    for crash_at in (9, 13, None):
        trainer = make(name, tmp_path, bad_steps=bad, callbacks=[Reference(), Diary(crash_at)], **arguments)
        run = guard.attach(trainer, "policy", tmp_path, {"checkpoint": {"every": 5}})
        with contextlib.suppress(Crash):
            trainer.train()

    assert remedies(run) == [(step, "skip") for step in bad]
    assert weights(trainer) == weights(plain)
    assert column(trainer, "entropy") == {k: v for k, v in column(plain, "entropy").items() if k not in bad}


def test_a_buffered_batch_that_runs_out_of_memory_is_skipped(tmp_path):
    arguments = {"max_steps": 8, "steps_per_generation": 2, "num_generations": 2, "shuffle_dataset": False}
    arguments |= {"per_device_train_batch_size": 2}
    trainer = make("GRPO", tmp_path, too_long=[2, 5], callbacks=[Reference()], **arguments)
    run = guard.attach(trainer, dir=tmp_path)
    trainer.train()
    skipped = [step for step, *_ in remedies(run)]
    (plain := make("GRPO", tmp_path, callbacks=[Reference(skipped)], **arguments)).train()

    assert 3 in skipped and set(remedies(run)) <= {(2, "skip"), (3, "skip")}
    assert weights(trainer) == weights(plain)


def test_the_metrics_of_fine_tuning_hold_neither_a_skipped_step_nor_its_replays(tmp_path):
    (plain := make("SFT", tmp_path, callbacks=[Reference([2])], max_steps=5)).train()
    trainer = make("SFT", tmp_path, bad_steps=[2], callbacks=[Reference()], max_steps=5)
    run = guard.attach(trainer, dir=tmp_path)
    trainer.train()

    assert [incident.actions for incident in run.incidents] == [("skip",)]
    for name in ("entropy", "mean_token_accuracy", "num_tokens"):
        assert column(trainer, name) == {
            step: value for step, value in column(plain, name).items() if step != 2
        }


def test_a_collapse_of_reward_and_of_entropy_is_warned_of_with_no_config(tmp_path):
    def broken_later(completion_ids, trainer_state, **_):
        return [each * (trainer_state.global_step < 45) for each in share_of_a(completion_ids)]

    trainer = make("GRPO", tmp_path, reward=broken_later, max_steps=85, learning_rate=0.1, logging_steps=500)
    run = guard.attach(trainer, dir=tmp_path)
    trainer.train()

    assert {"entropy_collapse", "metric_collapse"} <= {incident.kind for incident in run.incidents}
    assert not remedies(run)
