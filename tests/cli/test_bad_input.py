"""Bad input ends in a message that names its cause, and users' text cannot steer the terminal.

The commands run in this process, so a traceback is an exception that fails the test.
"""

import json
import math
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from guard.config import load_config
from guard.errors import UsageError
from guard.records import Incident
from guard.runs.run_folder import RunFolder, RunRecord

FIXTURES = Path(__file__).parents[1] / "fixtures"
READERS = [["status"], ["incidents"], ["report", "-o", "-"]]
READERS += [[*reader, "--json"] for reader in READERS]
HOSTILE = "a\x1b]0;title\x07\x1b[2J\x9b2J\r\x08\u202eb"
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")
LOG = "step,loss\n1,2.5\n2,1.5\n"


def write_run(**fields):
    incident = Incident(**{"step": 3, "kind": "non_finite", "message": "the loss is nan"} | fields)
    RunFolder("runs", "job").write_record(RunRecord(incidents=[incident]))


@pytest.mark.parametrize("reader", READERS, ids=" ".join)
@pytest.mark.parametrize("time", [1e300, 1.8e18, -1e300, -5.0, math.nan, math.inf])
def test_an_incident_with_an_impossible_time_is_still_shown(guard, reader, time):
    write_run(time=time)
    code, said = guard(*reader, "--name", "job")
    assert code == 0 and "the loss is nan" in said.lower()
    assert "--json" in reader or "at an unknown time" in said


@pytest.mark.parametrize("reader", READERS, ids=" ".join)
def test_control_characters_of_an_incident_are_shown_as_escapes(guard, reader):
    write_run(**dict.fromkeys(("message", "where", "operation", "source", "host"), HOSTILE + "\udce9"))
    code, said = guard(*reader, "--name", "job")
    assert code == 0 and "title" in said and not CONTROL.search(said)


def test_a_logged_incident_keeps_its_lines_and_letters():
    incident = Incident(step=1, kind="hang", message=f"größe\n\t{HOSTILE}")
    assert str(incident) == "step 1: größe\n\t" + r"a\x1b]0;title\x07\x1b[2J\x9b2J\r\x08\u202eb"


@pytest.mark.parametrize(
    "arguments",
    [
        ["replay", HOSTILE],
        ["replay", "folder"],
        ["replay", "folder", "--json"],
        ["replay", "folder", "--config", f"{HOSTILE}.yaml"],
        ["incidents", "--name", HOSTILE],
        ["incidents", "--name", "job", "--dir", HOSTILE],
        ["status", "--dir", f"folder/{HOSTILE}"],
        ["report", "--name", "job", "-o", f"{HOSTILE}.html"],
    ],
    ids=ascii,
)
def test_control_characters_of_a_path_are_shown_as_escapes(guard, caplog, arguments):
    write_run()
    Path("folder", HOSTILE, "job").mkdir(parents=True)
    Path("folder", HOSTILE, "metrics.csv").write_text(LOG)
    Path("folder", HOSTILE, "job", "run.json").write_text("{")
    said = guard(*arguments)[1] + "".join(caplog.messages)
    assert "title" in said and not CONTROL.search(said)


@pytest.mark.parametrize(
    "path", ["~no-such-user/x", "x" * 5000, "log.csv/x", "loop/x"], ids=lambda path: ascii(path[:9])
)
@pytest.mark.parametrize(
    "command",
    [
        *(f"{verb} --name job --dir {{}}" for verb in ("status", "incidents", "report", "rollback", "stop")),
        "set --name job --lr-factor 0.5 --dir {}",
        "report --name job -o {}",
        "replay {}",
        "replay log.csv --config {}.yaml",
        "replay log.csv --plot {}.svg",
        "serve --listen 127.0.0.1:0 --dir {}",
        "serve --listen 127.0.0.1:0 --tls-cert {} --tls-key {}",
        "check {}",
        "export {} out.safetensors",
    ],
)
def test_a_path_that_cannot_be_is_named(guard, command, path):
    write_run()
    Path("log.csv").write_text(LOG)
    Path("loop").symlink_to("loop")
    code, said = guard(*(word.replace("{}", path) for word in command.split()))
    assert code in (1, 2) and "error: " in said and ascii(path[:4])[1:-1] in said


@pytest.mark.parametrize(
    ("suffix", "text", "cause"),
    [
        ("yaml", "mode: halt\ncheck_replicas: !!bool perhaps", "line 2: 'perhaps' is no bool"),
        ("yaml", "audit_every: !!int\n", "is no int"),
        ("yaml", "mode: !!timestamp soon", "is no timestamp"),
        ("yaml", "checkpoint: !!map [1]", "mapping"),
        ("yaml", "checkpoint: !!set x", "mapping"),
        ("yaml", "mode: 2024-13-45", "month"),
        ("yaml", "snapshot: {memory: .inf}", "snapshot.memory: should be a finite number"),
        ("yaml", "snapshot: {memory: -1}", "snapshot.memory"),
        ("yaml", "repro: {max_size: 1e999GiB}", "repro.max_size"),
        ("yaml", f"repro: {{max_size: {'9' * 400}GiB}}", "repro.max_size"),
        ("yaml", "audit_every: 1e999", "audit_every"),
        ("yaml", f"mode: 0x{'f' * 5000}", "mode"),
        ("yaml", f"lr_factor: {'9' * 400}", "lr_factor"),
        ("yaml", "pruning: &loop {include: *loop}", "pruning.include"),
        ("yaml", 'pruning: {include: "\\ud800"}', "pruning.include"),
        ("yaml", '"\\ud800": 1', "bad config"),
        ("yaml", "mode: \x01", "special characters"),
        ("yaml", "mode: " + "[" * 1000, "nested too deeply"),
        ("json", '{"mode": ' + "[" * 1000, "nested too deeply"),
        ("toml", "mode = " + "[" * 1000, "nested too deeply"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_config_is_refused_with_its_cause(guard, suffix, text, cause):
    Path("log.csv").write_text(LOG)
    Path(f"guard.{suffix}").write_text(text)
    code, said = guard("replay", "log.csv", "--config", f"guard.{suffix}")
    assert code == 2 and f"guard.{suffix}" in said and cause in said


def test_a_nul_in_a_path_is_named():
    for use in (load_config, lambda path: RunFolder(path, "job")):
        with pytest.raises(UsageError, match="NUL"):
            use("a\0.yaml")


def test_a_timeout_that_means_never_fits_a_timer():
    config = load_config({"hang_timeout": 1e300, "decision_timeout": 1e300, "preemption_grace": 1e300})
    assert config.hang_timeout == config.decision_timeout == config.preemption_grace == 30 * 86400


def with_numbers(value, change):
    if isinstance(value, dict):
        return {key: each if key == "version" else with_numbers(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [with_numbers(each, change) for each in value]
    return change.get(type(value), value)


@pytest.mark.parametrize("reader", READERS, ids=" ".join)
@pytest.mark.parametrize(
    "change",
    [
        {float: 1e308},
        {float: -1.0},
        {float: 0.0},
        {float: "NaN"},
        {float: "Infinity"},
        {int: 10**400},
        {int: -1},
    ],
    ids=lambda change: str(change)[:30],
)
def test_wild_numbers_in_a_journal_are_shown_or_named(guard, reader, change):
    journal = Path(shutil.copytree(FIXTURES / "journal_v1", "runs"), "journal.sqlite")
    with closing(sqlite3.connect(journal)) as db, db:
        db.create_function("wild", 1, lambda body: json.dumps(with_numbers(json.loads(body), change)))
        db.execute("UPDATE entries SET body = wild(body)")
        db.execute("UPDATE runs SET body = json_set(wild(body), '$.config', json('{}'))")
        if float in change:
            values = "time = ?1, seconds = ?1, loss = ?1, grad_norm = -?1"
            db.execute(f"UPDATE steps SET {values} WHERE step % 2", [float(change[float])])
        [(name,)] = db.execute("SELECT name FROM runs LIMIT 1")
    code, said = guard(*reader, "--name", name)
    assert said and (code == 0 or "journal.sqlite" in said)
