"""The operators' commands, against a two-rank job whose steps are empty."""

import json
import signal
import subprocess
import sys
import threading
import time

import pytest

from guard.cli.app import main
from guard.config import load_config
from guard.coordinator.history import load_history
from guard.records import Action, Evidence, Fault, Kind, Outcome, Overrides
from guard.runs.run_folder import RunFolder, RunRecord
from tests.support.coordinators import checkpoint, eventually, free_address, incident, step_report

PRUNING = {"final_sparsity": 0.8, "end_step": 500, "exclude": ["head"]}


@pytest.fixture
def guard(tmp_path, monkeypatch, capsys):
    def guard(*arguments):
        monkeypatch.setattr(sys, "argv", ["guard", *arguments, "--dir", str(tmp_path)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, "".join(capsys.readouterr())

    return guard


class Job(threading.Thread):
    STEP = 40

    def __init__(self, coordinator, links):
        super().__init__()
        self.coordinator, self.links = coordinator, links
        self.overrides, self.commands = Overrides(), []
        self.paused = self.ended = False

    def run(self):
        while not self.ended:
            time.sleep(0.005)
            if self.links[0].command_waiting and not self.paused:
                self._obey(self.links[0].take_command())

    def _obey(self, command):
        self.commands.append(command)
        found = incident(self.STEP, Kind.COMMAND, "An operator asked", id=command.id)
        fault = Fault(incident=found, evidence=Evidence(onset=self.STEP), command=command)
        directive = self.links[0].decide(fault, self.overrides, 30)
        self.overrides = directive.overrides
        for link in self.links:
            link.confirm(directive.id, self.STEP)
        if Action.HALT in directive.incident.actions:
            self.links[0].close(Outcome.STOPPED)
            self.coordinator.close()


@pytest.fixture
def job(coordinator, connect, tmp_path):
    folder, record = RunFolder(tmp_path, "gpt"), RunRecord(run_id="id")
    folder.write_record(record)
    links = [connect(coordinator.address, rank=rank, world_size=2, register=False) for rank in range(2)]
    links[0].register(load_config({"pruning": PRUNING}), record, 30, folder)
    job = Job(coordinator, links)
    job.start()
    yield job
    job.ended = True
    job.join()


def test_set_takes_effect_on_all_ranks_and_shows_in_the_status(guard, job):
    job.links[0].report(step_report(39, loss=float("nan")))
    job.links[0].report(checkpoint(20, "healthy"))
    code, text = guard("set", "--name", "gpt", "--lr-factor", "2.5e-1", "--precision", "FP32")
    assert code == 0 and "Took effect at step 40 (2 of 2 ranks" in text
    [run] = json.loads(guard("status", "--name", "gpt", "--json")[1], parse_constant=pytest.fail)
    assert (run["state"], run["settings"]["lr_factor"], len(run["ranks"])) == ("running", 0.25, 2)
    text = guard("status", "--name", "gpt")[1]
    assert all(words in text for words in ("2/2", "39", "lr x0.25, fp32", "step 20", "host1"))


def test_pruning_options_are_merged_over_the_schedule_in_force(guard, job):
    assert guard("set", "--name", "gpt", "--final-sparsity", "0.6")[0] == 0
    assert guard("set", "--name", "gpt", "--frequency", "7")[0] == 0
    expected = load_config({"pruning": PRUNING | {"final_sparsity": 0.6, "frequency": 7}}).pruning
    assert job.overrides.latest.pruning.model_dump() == expected.model_dump()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "nothing to set"),
        (["--lr-factor", "0"], "positive"),
        (["--lr-factor", "nan"], "positive"),
        (["--precision", "bf61"], "did you mean 'bf16'"),
        (["--final-sparsity", "80"], "final_sparsity"),
        (["--begin-step", "900"], "end_step is before begin_step"),
    ],
)
def test_a_bad_setting_never_reaches_the_run(guard, job, options, words):
    code, text = guard("set", "--name", "gpt", *options)
    assert code == 2 and words in text and job.commands == []


def test_rollback_says_whether_it_took_effect(guard, job, tmp_path):
    code, text = guard("rollback", "--name", "gpt", "--to-step", "900")
    assert code == 1 and "Did not take effect" in text and "has not reached step 900" in text
    code, text = guard("rollback", "--name", "gpt", "--to-step", "10", "--json")
    assert (code, json.loads(text)["state"], job.overrides.remedies[0].from_step) == (0, "applied", 10)
    assert [order.state for order in load_history(tmp_path, "gpt").orders] == ["refused", "applied"]


def test_stop_is_confirmed_although_the_coordinator_ends_with_the_run(guard, job):
    code, text = guard("stop", "--name", "gpt")
    assert code == 0 and "Took effect at step 40" in text
    job.ended = True
    job.join()
    code, text = guard("stop", "--name", "gpt")
    assert code == 1 and "not live" in text
    assert [run["state"] for run in json.loads(guard("status", "--json")[1])] == ["stopped"]


def test_an_order_that_must_wait_stands_and_is_handed_out_once(guard, job):
    job.paused = True
    code, text = guard("set", "--name", "gpt", "--lr-factor", "0.5", "--timeout", "0.3")
    assert code == 1 and "The order stands" in text
    job.paused = False
    assert guard("set", "--name", "gpt", "--lr-factor", "0.1")[0] == 0
    assert [command.lr_factor for command in job.commands] == [0.5, 0.1]


def test_incidents_unites_the_run_folder_and_the_journal(guard, job, tmp_path):
    both, mirrored = incident(1), incident(2, message="[bold]as typed[/] \x1b[2J", where="[red]")
    job.links[0].report(both.replace(count=5))
    job.links[0].report(incident(3))
    job.links[0].close(Outcome.FINISHED)
    job.coordinator.close()
    RunFolder(tmp_path, "gpt").write_record(RunRecord(run_id="id", incidents=(both, mirrored)))
    listed = json.loads(guard("incidents", "--name", "gpt", "--json")[1])
    assert [(each["step"], each["count"]) for each in listed] == [(1, 5), (2, 1), (3, 1)]
    assert {"step", "kind", "rank", "phase", "where", "message", "actions"} <= set(listed[0])
    text = guard("incidents", "--name", "gpt")[1]
    assert "[bold]as typed[/]" in text and "[red]" in text and "\x1b" not in text


def test_guard_address_finds_runs_that_have_no_folder_here(guard, job, connect, monkeypatch):
    connect(job.coordinator.address, run="elsewhere", job="other").report(incident(9))
    monkeypatch.setenv("GUARD_ADDRESS", job.coordinator.address)
    assert [run["name"] for run in json.loads(guard("status", "--json")[1])] == ["elsewhere", "gpt"]
    assert (
        eventually(lambda: json.loads(guard("incidents", "--name", "elsewhere", "--json")[1]))[0]["step"] == 9
    )
    assert guard("stop", "--name", "gtp")[0] == 2
    monkeypatch.setenv("GUARD_ADDRESS", address := free_address())
    code, text = guard("status")
    assert code == 1 and address in text
    assert guard("incidents", "--name", "gpt")[0] == 0


@pytest.mark.parametrize("command", ["status", "incidents", "stop", "rollback"])
def test_an_unknown_run_is_a_usage_error_that_lists_the_known(guard, tmp_path, command):
    RunFolder(tmp_path, "gpt").write_record(RunRecord())
    code, text = guard(command, "--name", "gtp")
    assert code == 2 and "it has: gpt" in text
    assert guard(command, "--name", "../gpt")[0] == 2


def test_a_damaged_run_folder_does_not_hide_the_others(guard, tmp_path, caplog):
    RunFolder(tmp_path, "gpt").write_record(RunRecord())
    RunFolder(tmp_path, "broken").write_file("run.json", b"{")
    code, text = guard("status")
    assert code == 0 and "gpt" in text and "broken/run.json is damaged" in caplog.text


def test_watch_goes_on_until_ctrl_c(job, tmp_path):
    command = [sys.executable, "-m", "guard", "status", "--dir", tmp_path, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as process:
        assert json.loads(process.stdout.readline())[0]["state"] == "running"
        job.links[0].close(Outcome.FINISHED)
        eventually(lambda: json.loads(process.stdout.readline())[0]["state"] == "finished")
        process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell starts background jobs with it ignored


ENDLESS_JOB = """
import sys, time, torch, guard

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

def train_step(batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss

run = guard.watch(model, optimizer, name="gpt", dir=sys.argv[1], config={"checkpoint.every": 10})
for step in run.train(train_step, list(torch.randn(50, 64, 2)), steps=10_000):
    if step.index == 25:
        print("under way", flush=True)
    time.sleep(0.01)
"""


def test_orders_reach_a_real_job_through_its_folder(guard, tmp_path):
    with subprocess.Popen([sys.executable, "-c", ENDLESS_JOB, tmp_path], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"under way\n"
            for order in (["rollback", "--to-step", "20"], ["set", "--lr-factor", "0.5"], ["stop"]):
                code, text = guard(*order, "--name", "gpt")
                assert code == 0, text
            process.communicate(timeout=60)
        finally:
            process.kill()
    history = load_history(tmp_path, "gpt")
    assert [each.actions for each in history.incidents] == [("rollback",), ("lower_lr",), ("halt",)]
    assert (history.outcome, history.overrides.latest.lr_factor) == ("stopped", 0.5)
