"""What a run says at its end."""

import re
import shlex

import pytest
import torch
from torch.utils.data import DataLoader

from guard import Halted
from tests.support.cli import guard  # noqa: F401
from tests.support.training import NAN, Augmented, Job, batches


def test_it_counts_the_incidents_and_its_command_writes_the_report(guard, tmp_path, caplog):  # noqa: F811
    Job().guarded("my runs", DataLoader(Augmented(bad=(37, 75)), batch_size=8))
    counts, model, changed, checkpoint, *_, report = caplog.messages[-1].splitlines()
    assert re.fullmatch(r"run job finished at step 12 after .* s, with 2 incidents \(2 skips\)\.", counts)
    assert model.endswith("No known fault is left in it.") and changed.endswith(" 2 steps skipped.")
    path, step = re.fullmatch(r"  Checkpoint: (.*) \(step (\d+), .*", checkpoint).groups()
    assert step == "12" and guard("check", path)[0] == 0
    assert guard(*shlex.split(report)[2:])[0] == 0
    assert "37, 75" in (tmp_path / "job-report.html").read_text()
    assert "sample 75 of the dataset" in guard("incidents", "--name", "job", "--dir", "my runs")[1]


def test_a_halt_counts_what_was_rolled_back(tmp_path, caplog):
    job = Job()

    def spoil(index):
        if index == 6:
            job.bare.fc1.weight.data[0] = NAN

    with pytest.raises(Halted):
        job.guarded(tmp_path, batches(12), {"snapshot.memory": 0}, body=spoil)
    assert "job halted at step" in caplog.messages[-1] and "Saved" not in caplog.messages[-1]
    assert re.search(r"Changed: +[1-9]\d* steps? rolled back", caplog.messages[-1])
    assert "Not fully trained" in caplog.messages[-1]


def test_a_warning_casts_doubt_on_the_model_in_later_starts_too(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("guard_agents.engine.run_summary.QUIET_SECONDS", 0)
    for steps, doubt in ((8, "- step 0: the learning rate"), (16, "1 warning from before")):
        job = Job()
        job.scheduler = torch.optim.lr_scheduler.LambdaLR(job.optimizer, lambda _: -1e-3)
        job.guarded(tmp_path, batches(16), steps=steps)
        assert doubt in caplog.messages[-1] and "no fault" not in caplog.messages[-1]


def test_a_healthy_run_speaks_only_if_it_was_long(tmp_path, caplog, monkeypatch):
    Job().guarded(tmp_path / "short", batches(3))
    assert caplog.messages == []
    monkeypatch.setattr("guard_agents.engine.run_summary.QUIET_SECONDS", 0)
    Job().guarded(tmp_path / "long", batches(3))
    assert "with no incident." in caplog.text and "The guard found no fault in it." in caplog.text
