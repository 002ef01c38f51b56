"""The examples in the shapes that people really have, each run as its docstring says."""

import os
import re
import runpy
import socket
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support.launching import Launch, guard_run
from tests.support.trainers import bits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

EXAMPLES = Path(__file__).parents[2] / "examples"
BOTH_FAULTS = ("--poison", "--diverge")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):  # the trainers write to it
        yield


def run(example, *arguments):
    return runpy.run_path(str(EXAMPLES / example))["main"](list(arguments))


def last(label, output):
    return float(re.findall(rf"{label}:? (nan|inf|[\d.]+)", output)[-1])


def output_of(launch):
    with launch:
        assert launch.finish() == 0
    return launch.output


def with_torchrun(example, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, EXAMPLES / example, *arguments]
    return output_of(Launch(command, Path.cwd()))


def with_guard_run(example, *arguments):
    return output_of(guard_run("--workers", 2, EXAMPLES / example, *arguments, cwd=Path.cwd()))


def with_python(example, *arguments):
    return output_of(Launch([sys.executable, EXAMPLES / example, *arguments], Path.cwd()))


def test_nanogpt_learns(capsys):
    run("nanogpt.py", "--steps", "20")
    assert last("validation loss", capsys.readouterr().out) < 3.6


def test_imagenet_style_goes_on_exactly_and_remembers_its_best_score(capsys):
    run("imagenet_style.py", "--epochs", "2", "--name", "digits")
    capsys.readouterr()
    resumed = bits(run("imagenet_style.py", "--epochs", "3", "--name", "digits"))
    output = capsys.readouterr().out

    assert re.findall(r"epoch (\d)", output) == ["2"] and last("best", output) > 85
    assert resumed == bits(run("imagenet_style.py", "--epochs", "3"))


def test_the_accelerate_loop_has_the_bits_of_the_plain_one():
    from accelerate import Accelerator
    from torch.nn.functional import cross_entropy

    example = runpy.run_path(str(EXAMPLES / "accelerate_loop.py"))
    guarded = bits(example["main"](["--epochs", "2"]))

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=example["ACCUMULATE"])
    model, optimizer, scheduler, loader = example["set_up"](accelerator)
    for features, labels in (batch for _ in range(2) for batch in loader):
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(model(features), labels))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    assert guarded == bits(model)


@pytest.mark.parametrize("fault", BOTH_FAULTS)
@pytest.mark.parametrize("example", ["huggingface_trainer.py", "lightning_trainer.py"])
def test_each_fault_ruins_an_unguarded_trainer(example, fault, capsys):
    run(example, fault, "--unguarded")
    assert not last("validation loss", capsys.readouterr().out) < 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "example", "arguments", "loss_below"),
    [
        (with_torchrun, "huggingface_trainer.py", (), 4),
        pytest.param(with_guard_run, "huggingface_trainer.py", (), 4, marks=pytest.mark.extra),
        (with_python, "lightning_trainer.py", ("--devices", "2"), 2),
        pytest.param(with_guard_run, "lightning_trainer.py", (), 2, marks=pytest.mark.extra),
    ],
    ids=["huggingface-torchrun", "huggingface-guard-run", "lightning-python", "lightning-guard-run"],
)
def test_a_trainer_survives_both_faults_on_two_ranks(launcher, example, arguments, loss_below):
    output = launcher(example, *BOTH_FAULTS, *arguments)
    assert "Skipped the batch" in output and "lowered the learning rate" in output
    assert last("validation loss", output) < loss_below


@pytest.mark.slow
def test_the_pretrained_model_survives_a_poisoned_sample(capsys, caplog):
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(tokenizer := try_to_load_from_cache("distilbert/distilgpt2", "tokenizer.json"), str):
        pytest.skip("distilbert/distilgpt2 has not been downloaded")
    run("huggingface_trainer.py", "--model", str(Path(tokenizer).parent), "--steps", "4", "--poison")
    assert "Skipped the batch" in caplog.text and last("validation loss", capsys.readouterr().out) < 6


@pytest.mark.slow
def test_nanogpt_compiled_on_two_ranks():
    assert (
        last("validation loss", with_torchrun("nanogpt.py", "--steps", "20", "--compile", "aot_eager")) < 3.6
    )


@pytest.mark.slow
def test_the_accelerate_loop_on_two_ranks():
    assert last("loss", with_torchrun("accelerate_loop.py")) < 1
