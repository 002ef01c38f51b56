"""`guard run` on its private Ray, with scripts that know nothing of the guard."""

import contextlib
import io
import os
import signal
import socket
import sys
import textwrap
import time

import psutil
import pytest
from typer.testing import CliRunner

from guard.cli.app import build_app
from guard.errors import UsageError
from guard.launch.messages import Output
from guard.launch.output import TerminalOutput
from guard.launch.script import launch_script
from tests.support.launching import assert_all_end, guard_run

TORCHRUN_SCRIPT = """
    import argparse, os, signal, sys
    import torch
    import torch.distributed as dist
    from sibling import GREETING

    parser = argparse.ArgumentParser()
    parser.add_argument("--name")
    signal.signal(signal.SIGUSR1, print)
    dist.init_process_group("gloo")
    total = torch.tensor(int(os.environ["LOCAL_RANK"]) + 1)
    dist.all_reduce(total)
    name, data = parser.parse_args().name, open("data.txt").read()
    print(dist.get_rank(), int(total), GREETING, name, data, os.environ["HOME"])
    dist.destroy_process_group()
    sys.exit(0)
"""

SLEEPER = """
    import subprocess, time
    subprocess.Popen(["sleep", "500"], start_new_session=True)
    print("training")
    time.sleep(500)
"""


def write(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def kill(launch, title):
    """Wait for one of the launcher's processes to have this title, and kill it."""
    while launch.process.poll() is None:
        for process in launch.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                if title in str(process.cmdline()):
                    return process.kill()
        time.sleep(0.05)
    raise AssertionError(f"the launcher ended with no {title}")


def test_a_torchrun_script_runs_unchanged_and_only_its_own_output_is_shown(tmp_path):
    write(tmp_path / "code/train.py", TORCHRUN_SCRIPT)
    write(tmp_path / "code/sibling.py", "GREETING = '[bold]hello'")
    write(tmp_path / "data.txt", "rows")
    with guard_run("--workers", 2, "code/train.py", "--name", "its own", cwd=tmp_path) as launch:
        assert launch.finish() == 0
    home = os.environ["HOME"]
    *own, last = launch.output.splitlines()
    assert sorted(own) == [f"{rank} 3 [bold]hello its own rows {home}" for rank in (0, 1)]
    assert last.startswith("guard: nothing was guarded")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["code", "data.txt"]


def test_ctrl_c_leaves_no_process(tmp_path):
    with guard_run(write(tmp_path / "train.py", SLEEPER), cwd=tmp_path) as launch:
        launch.await_line("training")
        processes = launch.descendants()
        os.killpg(launch.process.pid, signal.SIGINT)
        assert launch.finish() == 130
    assert launch.output == "training\nguard: interrupted\n"
    assert_all_end(processes)


@pytest.mark.slow
def test_killing_the_launcher_leaves_no_process(tmp_path):
    with guard_run(write(tmp_path / "train.py", SLEEPER), cwd=tmp_path) as launch:
        launch.await_line("training")
        processes = launch.descendants()
        launch.process.kill()
    assert_all_end(processes)


@pytest.mark.slow
@pytest.mark.parametrize("first", [signal.SIGTERM, pytest.param(signal.SIGHUP, marks=pytest.mark.extra)])
def test_a_save_is_not_cut_short_by_more_sigterms_to_every_process(tmp_path, first):
    source = """
        import pathlib, signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print("training")
        signal.sigwait([signal.SIGTERM])
        print("saving")
        while not pathlib.Path("repeated").exists():
            time.sleep(0.05)
        time.sleep(3)
        pathlib.Path("saved").touch()
    """
    with guard_run(write(tmp_path / "train.py", source), cwd=tmp_path) as launch:
        launch.await_line("training")
        os.killpg(launch.process.pid, first)
        launch.await_line("saving")
        for process in (launch.process, *launch.descendants()):
            process.terminate()
        (tmp_path / "repeated").touch()
        assert launch.finish() == 0
    assert (tmp_path / "saved").exists()


@pytest.mark.slow
@pytest.mark.extra
def test_a_job_outlives_the_ray_actors_that_run_it(tmp_path):
    source = """
        import os, time
        print("training")
        time.sleep(500 * (int(os.environ["TORCHELASTIC_RESTART_COUNT"]) < 3))
    """
    with guard_run(write(tmp_path / "train.py", source), cwd=tmp_path) as launch:
        kill(launch, "ray::_Box")  # before there are workers, which costs no restart
        for actor in ("ray::_Box", "ray::TrainController", "ray::fit"):
            launch.await_line("training")
            kill(launch, actor)
        assert launch.finish() == 0
    assert launch.output.count("restarting the workers") == 3


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_under_the_log_does_not_end_the_job(tmp_path, monkeypatch):
    terminal = TerminalOutput()
    with io.TextIOWrapper(io.FileIO("/dev/full", "w")) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        terminal(Output(0, False, b"step 1\n"))
    assert terminal.has_just_shown("step 1")


def test_more_workers_than_the_machine_can_hold_are_refused(tmp_path):
    with guard_run("--workers", 5000, write(tmp_path / "train.py", ""), cwd=tmp_path) as launch:
        assert launch.finish() == 2
    assert launch.output.startswith("error: cannot start 5000 workers")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"script": "missing.py"}, "no script missing.py"),
        ({"gpus_per_worker": 1.5}, "whole GPUs or a fraction of one"),
        ({"name": "../elsewhere"}, "bad run name"),
        ({"dir": "train.py/runs"}, "is a file"),
        ({"config": {"hang_timout": 5}}, "did you mean 'hang_timeout'"),
        ({"ray_address": "ray://127.0.0.1:10001"}, "bad Ray address"),
        ({"ray_address": "127.0.0.1"}, "bad Ray address"),
    ],
)
def test_wrong_input_is_refused_before_anything_starts(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "train.py", "")
    with pytest.raises(UsageError, match=message):
        launch_script(**{"script": "train.py"} | options)


def test_an_address_where_no_ray_listens_is_refused(tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        result = CliRunner().invoke(
            build_app(), ["run", "--ray-address", address, str(write(tmp_path / "t.py", ""))]
        )
    assert isinstance(result.exception, UsageError)
    assert address in str(result.exception)
