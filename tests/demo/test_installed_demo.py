"""The package as users get it: built, installed elsewhere, and run outside the checkout."""

import json
import math
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_takes_no_name_but_its_own(wheel):
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"guard", "guard_agents"}


def test_the_demo_recovers_from_every_fault(wheel, tmp_path):
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, wheel], check=True)

    def guard(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(site), "COLUMNS": "200"}
        return subprocess.check_output(
            [site / "bin/guard", *arguments], cwd=tmp_path, env=environment, text=True
        )

    shown = guard("demo")
    rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in shown.splitlines() if "│" in line]
    results = {job: (float(plain), float(guarded), actions) for job, plain, guarded, actions in rows}
    remedies = {
        "A script with no edits": "skip, rollback, lower_lr",
        "A bad batch": "skip",
        "Half precision": "change_precision",
        "Pruning": "adjust_pruning",
    }
    for job, remedy in remedies.items():
        plain, guarded, actions = results[job]
        assert math.isnan(plain) and guarded < 3 and remedy in actions, shown
    # This run never blows up, and ends below the loss of an untrained model, 4.85, even unguarded.
    plain, guarded, actions = results["Too high a learning rate"]
    assert guarded + 0.3 < plain < 4 and "lower_lr" in actions, shown

    name = re.search(r"--name (\S+)-high-rate", shown)[1]
    (incident,) = json.loads(guard("incidents", "--dir", "runs", "--name", f"{name}-bad-batch", "--json"))
    assert incident["rank"] == 1 and incident["actions"] == ["skip"]

    # As after `make -C checkout demo`: in another folder, and with no virtual environment on the PATH.
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    environment = {**os.environ, "PYTHONPATH": str(site), "PATH": os.defpath}
    for command in re.findall(r"(?m)^  (\S.*)", shown.rpartition("┘")[2]):
        subprocess.run(command, shell=True, cwd=elsewhere, env=environment, check=True)
    page = next(elsewhere.glob("*.html")).read_text()
    assert "lower" in page and "State unknown" not in page
