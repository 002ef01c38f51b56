"""Long work says on stderr how far it is."""

import io
import sys
import threading

import pytest
import torch

from guard.replay import replayer
from guard_agents.diagnosis import experiments
from guard_agents.loading import export, inspection
from tests.support.cli import guard  # noqa: F401
from tests.support.training import NAN, Job, batches, mlp


@pytest.fixture
def held_up(monkeypatch):
    """Makes a function last until progress has been shown, and returns what was shown."""

    class Stderr(io.StringIO):
        def flush(self):
            shown.set()

    def held_up(owner, name):
        function, stderr = getattr(owner, name), Stderr()

        def slow(*args, **kwargs):
            while len(waited) < 2:  # the first line may be from just before
                waited.append(shown.clear())
                assert shown.wait(20)
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, slow)
        monkeypatch.setattr("guard.text.progress.FIRST_SECONDS", 0.02)
        monkeypatch.setattr(sys, "stderr", stderr)
        return stderr

    shown, waited = threading.Event(), []
    return held_up


@pytest.mark.parametrize(
    ("command", "slow", "line"),
    [
        ("check model.pt", (inspection, "judge_optimizer"), "% of model.pt ("),
        ("export model.pt out.safetensors", (export, "_write"), "exporting: writing out.safetensors ("),
        ("replay log.csv", (replayer._Pass, "_check_end"), "replaying log.csv: 67% ("),
    ],
)
def test_a_command(guard, held_up, tmp_path, command, slow, line):  # noqa: F811
    job = Job(mlp)
    job.plain(batches(1))
    torch.save({"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}, "model.pt")
    (tmp_path / "log.csv").write_text("step,loss\n" + "".join(f"{n},{1 / n}\n" for n in range(1, 1501)))
    code, output = guard(*command.split())
    assert code == 0 and "so far" not in output
    stderr = held_up(*slow)
    assert guard(*command.split()) == (0, output)
    assert line in stderr.getvalue()


def test_a_diagnosis(held_up, tmp_path):
    data = batches(6)
    data[3][0][0] = NAN
    stderr = held_up(experiments, "origin_of")
    Job().guarded(tmp_path, data)
    assert "guard: diagnosing step 3: running it again" in stderr.getvalue()
