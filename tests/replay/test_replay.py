"""What `guard replay` concludes from a log, and how it says so."""

import json
import math
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from guard.config import load_config
from guard.replay import Selection, read_log, replay
from tests.support.curves import learning_curve, raised

DIVERGING = raised(learning_curve(600), 3, since=300)


@pytest.fixture
def write(tmp_path):
    def write(loss, step=None, **columns):
        columns = {"step": step or range(len(loss)), "loss": loss, **columns}
        rows = [columns, *zip(*columns.values(), strict=True)]
        path = tmp_path / "log.csv"
        path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        return path

    return write


def verdicts(path, selection=None, **config):
    incidents = [finding.incident for finding in replay(read_log(path, selection), load_config(config))]
    return [(incident.step, incident.kind, "+".join(incident.actions)) for incident in incidents]


def replaced(values, changes):
    return [changes.get(step, value) for step, value in enumerate(values)]


def test_a_divergence_is_one_rollback_however_long_it_goes_on(write):
    losses = raised(raised(learning_curve(2000), 3, since=300), 9, since=1000)
    assert verdicts(write(losses)) == [(324, "divergence", "rollback+lower_lr")]


def test_a_second_divergence_after_a_recovery_is_news(write):
    losses = raised(raised(learning_curve(2000), 3, since=300, until=500), 3, since=1000)
    assert [step for step, *_ in verdicts(write(losses))] == [324, 1024]


def test_the_config_decides(write):
    assert verdicts(write(DIVERGING), mode="halt") == [(324, "divergence", "rollback+halt")]
    assert verdicts(write(DIVERGING), on_loss_rise="warn") == [(324, "divergence", "")]


def test_an_adversarial_loss_only_warns(write):
    path = write(DIVERGING, g_loss=DIVERGING, d_loss=learning_curve(600))
    assert verdicts(path, Selection(loss="g_loss")) == [(324, "divergence", "")]


def test_an_isolated_nan_is_a_skip(write):
    losses = replaced(learning_curve(), {0: math.nan, 200: math.nan, 201: math.inf, 399: math.nan})
    assert verdicts(write(losses)) == [(step, "non_finite", "skip") for step in (0, 200, 201, 399)]


@pytest.mark.parametrize("length", [2, 500])
def test_a_nan_that_stays_is_a_rollback(write, length):
    assert verdicts(write(learning_curve() + [math.nan] * length)) == [
        (400, "non_finite", "rollback+lower_lr")
    ]


def test_a_nan_from_the_first_step_is_a_halt(write):
    assert verdicts(write([math.nan] * 50, range(1, 51))) == [(1, "non_finite", "halt")]


def test_too_many_nans_are_not_skipped_for_ever(write):
    losses = replaced(learning_curve(), dict.fromkeys(range(100, 400, 3), math.nan))
    assert [actions for *_, actions in verdicts(write(losses))] == ["skip"] * 15 + ["rollback+lower_lr"]


def test_a_lone_overflow_is_nothing_and_a_huge_gradient_is_a_skip(write):
    norms = replaced([1.0] * 400, {100: math.inf, 101: math.nan, 200: 1e4})
    assert verdicts(write(learning_curve(), grad_norm=norms)) == [(200, "gradient_spike", "skip")]


def test_a_nan_that_the_trainer_logs_as_zero(write):
    path = write(learning_curve(200) + [0.0] * 200, grad_norm=[1.0] * 200 + [math.nan] * 200)
    step, kind, actions = verdicts(path)[0]
    assert (step, kind) == (224, "scale_collapse")
    assert "rollback" in actions


def test_a_running_average_that_stays_infinite_is_no_collapse(write):
    assert verdicts(write(learning_curve(), grad_norm=[1.0] * 200 + [math.inf] * 100 + [1.0] * 100)) == []


def test_a_log_that_ends_in_a_climb_gets_a_warning(write):
    assert verdicts(write([*learning_curve(), 40.0, 90.0])) == [(401, "loss_spike", "")]


def test_a_second_run_in_the_file_is_no_divergence(write):
    assert verdicts(write(learning_curve() * 2, [*range(400)] * 2)) == []


@pytest.mark.parametrize("has_epochs", [False, True])
def test_steps_that_start_again_in_each_epoch_are_counted_on(write, has_epochs):
    epochs = {"epoch": [step // 10 for step in range(600)]} if has_epochs else {}
    path = write(raised(learning_curve(600), 1, since=303), [*range(10)] * 60, **epochs)
    assert [step for step, *_ in verdicts(path)] == [329]


def test_a_resume_keeps_the_baseline_of_its_checkpoint(write):
    steps = [*range(400), *range(20, 200)]
    assert verdicts(write([learning_curve()[step] for step in steps], steps)) == []
    steps = [*range(400), *range(300, 500)]
    assert [step for step, *_ in verdicts(write(raised(learning_curve(600), 3, 400), steps))] == [324]


def test_endless_skips_are_counted_and_not_listed(write):
    losses = replaced(learning_curve(12_000), dict.fromkeys(range(0, 12_000, 50), math.nan))
    findings = replay(read_log(write(losses)), load_config())
    assert (len(findings), sum(finding.incident.count for finding in findings)) == (200, 240)


def guard_replay(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "guard", "replay", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_command_prints_json_and_plots_without_torch(write, tmp_path):
    done = guard_replay(write(DIVERGING + [math.nan] * 9), "--json", "--plot", tmp_path / "plot.svg")
    result = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (done.returncode, result["points"]) == (0, 609)
    assert [incident["kind"] for incident in result["incidents"]] == ["divergence", "non_finite"]
    assert {"step", "kind", "rank", "phase", "where", "message", "actions"} <= set(result["incidents"][0])
    assert "rollback, lower_lr" in "".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert not {"torch", "ray"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_the_text_shows_a_column_name_as_it_is(write):
    done = guard_replay(write(learning_curve(600), **{"[bold]x[/]": DIVERGING}), "--loss", "[bold]x[/]")
    assert "loss '[bold]x[/]'" in done.stdout
    assert "would have stepped in at step 324" in done.stdout


def test_an_unreadable_log_exits_2(tmp_path):
    done = guard_replay(tmp_path / "missing.csv")
    assert (done.returncode, done.stdout) == (2, "")
    assert "missing.csv: No such file" in done.stderr
