"""`guard exec` and `guard run` on GPUs, as a user starts them."""

import re
import sys

import pytest

from tests.gpu import script
from tests.gpu.script import BAD_STEP
from tests.support.device_job import on_one_and_two_gpus, require_gpus
from tests.support.launching import Launch, incidents_of

pytestmark = pytest.mark.gpu

GUARD = [sys.executable, "-m", "guard"]


def torchrun(ranks):
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]


def under_exec(ranks):
    return [*GUARD, "exec", "--name", "job", "--", *torchrun(ranks)]


def train(folder, launcher, ranks, *arguments):
    """Return the digest of the weights, which must be the same on all ranks, and the output."""
    folder.mkdir(exist_ok=True)
    with Launch([*launcher, script.__file__, *arguments], folder) as launch:
        assert launch.finish() == 0
    (digest,) = {(folder / f"weights-{rank}").read_text() for rank in range(ranks)}
    assert digest != "NaN"
    return digest, launch.output


def skips(folder):
    return [(each["step"], *each["actions"]) for each in incidents_of(folder / "runs")]


@pytest.mark.alone
@on_one_and_two_gpus
def test_a_job_that_nearly_fills_its_device_is_guarded(tmp_path, ranks):
    require_gpus(ranks)
    train(tmp_path, under_exec(ranks), ranks, "loop", "--bad", "--full")
    assert skips(tmp_path) == [(BAD_STEP, "skip")]


@pytest.mark.parametrize("trainer", ["huggingface", pytest.param("lightning", marks=pytest.mark.extra)])
@on_one_and_two_gpus
def test_a_trainer_skips_a_bad_batch(tmp_path, ranks, trainer):
    pytest.importorskip({"huggingface": "accelerate"}.get(trainer, trainer))
    train(tmp_path, under_exec(ranks), ranks, trainer, "--bad")
    assert skips(tmp_path) == [(BAD_STEP, "skip")]


@pytest.mark.extra
@pytest.mark.parametrize("trainer", ["huggingface", "lightning"])
def test_a_healthy_trainer_ends_with_the_plain_bits(tmp_path, trainer):
    pytest.importorskip({"huggingface": "accelerate"}.get(trainer, trainer))
    ranks = 2
    expected, _ = train(tmp_path / "plain", torchrun(ranks), ranks, trainer)
    assert train(tmp_path, under_exec(ranks), ranks, trainer)[0] == expected
    assert skips(tmp_path) == []


@on_one_and_two_gpus
def test_guard_run_replaces_a_killed_worker_and_ends_with_the_plain_bits(tmp_path, ranks):
    pytest.importorskip("ray")
    require_gpus(ranks)
    expected, _ = train(tmp_path / "plain", torchrun(ranks), ranks, "loop")
    launcher = [*GUARD, "run", "--name", "job", "--workers", ranks, "--gpus-per-worker", 1]
    digest, output = train(tmp_path, launcher, ranks, "watch", "--killed")
    assert digest == expected and (tmp_path / "killed").exists()
    assert re.search(r"resuming job from step [1-9]", output)
