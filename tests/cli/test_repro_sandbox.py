"""No writer changes a file under `guard repro`."""

import subprocess
import sys
from pathlib import Path

import pytest

from guard.exec import sandbox

WRITES = "echo new > log; echo more >> kept; rm gone; mv moved elsewhere; mkdir made; cat log > scratch/seen"


def files(folder):
    return {
        path: path.is_file() and path.read_text() for path in folder.rglob("*") if "scratch" not in path.parts
    }


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "scratch").mkdir()
    for name in ("log", "kept", "gone", "moved"):
        (tmp_path / name).write_text("old\n")
    return tmp_path


def test_writes_seem_to_succeed_and_are_lost(folder):
    before = files(folder)
    command = sandbox.around(["sh", "-ec", WRITES], str(folder / "scratch"), folder / "scratch/exit")
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert files(folder) == before
    if "--allow-writes" in done.stderr:
        pytest.skip("this system permits no overlay")
    assert (folder / "scratch/seen").read_text() == "new\n"


def test_without_an_overlay_writes_fail(folder):
    before = files(folder)
    program = (
        "import os, pathlib, runpy, sys; "
        "runpy.run_path(sys.argv[1])['_deny_writes'](pathlib.Path('scratch')); os.system(sys.argv[2])"
    )
    done = subprocess.run(
        [sys.executable, "-I", "-c", program, sandbox.__file__, WRITES], cwd=folder, capture_output=True
    )
    if b"OSError" in done.stderr:
        pytest.skip("this kernel has no Landlock")
    assert files(folder) == before
    assert (folder / "scratch/seen").read_text() == "old\n"


def test_a_command_that_is_not_there_exits_2(folder):
    exit_file = Path(folder, "scratch/exit")
    subprocess.run(sandbox.around(["no-such-command"], str(exit_file.parent), exit_file), capture_output=True)
    assert exit_file.read_text() == "2"
