"""The demo's first part: one script, run as it is and under `guard exec`."""

import subprocess
import sys
from collections.abc import Callable

from guard.coordinator.history import load_history
from guard.demo.results import Result
from guard.errors import GuardError

SCRIPT = "guard.demo.train"


def compare_unedited(name: str, dir: str, on_line: Callable[[str], None]) -> Result:
    """Run the script both ways at once, and pass each line that the guard prints to `on_line`."""
    command = [sys.executable, "-m", SCRIPT]
    guard_exec = [sys.executable, "-m", "guard", "exec", "--name", name, "--dir", dir, "--"]
    pipe = subprocess.PIPE
    with (
        subprocess.Popen(command, stdout=pipe, text=True) as plain,
        subprocess.Popen([*guard_exec, *command], stdout=pipe, stderr=pipe, text=True) as guarded,
    ):
        for line in guarded.stderr or ():
            on_line(line.rstrip("\n"))
        result = Result("A script with no edits", _final_loss(plain), _final_loss(guarded))
    for incident in load_history(dir, name, incidents_only=True).incidents:
        result.actions += incident.actions
    return result


def _final_loss(process: subprocess.Popen[str]) -> float:
    output, _ = process.communicate()
    if process.returncode != 0:
        raise GuardError(f"the demo's script, {SCRIPT}, ended with exit code {process.returncode}")
    return float(output)
