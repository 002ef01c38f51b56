"""`guard report` on what a real job left behind."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from guard import Halted
from tests.support import troubled_job
from tests.support.deployment import ROOT
from tests.support.pages import Page


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The options that name the run, the steps that its loop saw, and its halt."""
    folder, seen = tmp_path_factory.mktemp("runs"), []
    with pytest.raises(Halted) as halted:
        seen.extend(troubled_job.train(name="troubled", dir=folder))
    return ("--dir", folder, "--name", "troubled"), seen, halted.value.incident


def test_the_branches_are_the_steps_that_the_loop_saw(guard, job):
    run, seen, _ = job
    report = json.loads(guard("report", *run, "--json")[1])
    kept, *abandoned = report["branches"]
    assert dict(zip(kept["step"], kept["loss"], strict=True)) == {step.index: step.loss for step in seen}
    assert troubled_job.BAD_BATCH not in kept["step"]

    divergence = next(each for each in report["incidents"] if each["kind"] == "divergence")
    first_try = {step.index: step.loss for step in reversed(seen)}
    assert abandoned[0]["step"][0] == divergence["rollback_to"] <= divergence["evidence"]["onset"]
    *yielded, alarming = abandoned[0]["step"]
    assert alarming == divergence["step"]
    assert abandoned[0]["loss"][:-1] == [first_try[step] for step in yielded]
    assert 0 < report["time"]["lost_seconds"] < report["time"]["step_seconds"]


def test_the_page_leads_with_the_halt_and_shows_evidence_remedies_and_checkpoints(guard, job):
    run, _, halt = job
    assert guard("report", *run) == (0, "troubled-report.html\n")
    page = Page(Path("troubled-report.html").read_text())
    (header,) = page.texts("header")
    assert header.startswith(f"Run troubled Halted at step {halt.step} {halt.headline.replace('`', '')}")
    assert "Halted because" in header and "Find what writes these values" in header
    entries = page.texts("article")
    assert "same batch: failed" in entries[0]
    assert "the previous batch: passed" in entries[0]
    assert any("divergence rollback lower lr" in entry for entry in entries)
    [skips] = (entry for entry in entries if "Skipped the batch" in entry)
    assert skips.startswith(f"Steps {troubled_job.BAD_BATCH}, {troubled_job.CORRUPT_FROM}")
    assert re.search(r"Overrides in force learning rate .0\.\d+", page.texts("dl")[0])
    assert {"healthy", "rejected"} <= set(page.texts("b"))
    assert {"halt", "rollback, lower lr", "skip"} <= set(page.texts("text"))


def test_without_the_journal_it_has_the_incidents_and_says_what_is_missing(guard, job, tmp_path):
    (_, folder, *name), _, halt = job
    (tmp_path / "runs/troubled").mkdir(parents=True)
    shutil.copy(folder / "troubled/run.json", tmp_path / "runs/troubled")
    page = Page(guard("report", *name, "--output", "-")[1])
    assert page.texts("h1") == [f"Halted at step {halt.step}"]
    assert "Last healthy checkpoint unknown Time lost unknown" in page.texts("dl")[0]
    assert "GUARD_ADDRESS" in page.texts("code")


def test_a_wrong_name_or_output_is_a_usage_error(guard, job, tmp_path):
    run, *_ = job
    code, said = guard("report", *run[:-1], "trouble")
    assert (code, "it has: troubled" in said) == (2, True)
    code, said = guard("report", *run, "--output", tmp_path)
    assert (code, f"cannot write {tmp_path}" in said) == (2, True)


def test_the_wheel_writes_a_report_without_importing_torch(job, tmp_path):
    run, _, halt = job
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    command = [sys.executable, "-v", "-m", "guard", "report", *run, "--output", "-"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert f"{tmp_path}/guard/report/page.py" in done.stderr
    assert not re.search("^import '(torch|ray|numpy)'", done.stderr, re.M)
    assert Page(done.stdout).texts("h1") == [f"Halted at step {halt.step}"]
