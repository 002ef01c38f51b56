"""`guard exec` and `guard run` as their callers see them."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.launching import assert_all_end

GUARD = [sys.executable, "-m", "guard"]
TRAIN = """
import os, sys, torch
from torch.utils.data import DataLoader
if "RANK" in os.environ or "--group" in sys.argv:
    torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
if torch.distributed.is_initialized():
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
rows = torch.randn(80, 4)
rows[slice(0, None) if "--always" in sys.argv else 30] = float("nan")
for batch in DataLoader(rows, 8, num_workers=1):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
is_finite = all(each.isfinite().all() for each in model.parameters())
print("finite" if is_finite else "NaN", os.environ.get("RANK"))
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
"""


def guard(folder, *arguments, **options):
    (folder / "train.py").write_text(TRAIN)
    return subprocess.run([*GUARD, *arguments], cwd=folder, capture_output=True, text=True, **options)


def actions(folder, name="job"):
    listed = json.loads(guard(folder, "incidents", "--name", name, "--json").stdout)
    return [(incident["step"], *incident["actions"]) for incident in listed]


def test_a_script_is_guarded_and_its_loader_workers_are_left_alone(tmp_path):
    done = guard(tmp_path, "exec", "--name", "job", "--", sys.executable, "-m", "train")
    assert (done.returncode, done.stdout) == (0, "finite None\n"), done.stderr
    starts = [line.split()[1] for line in done.stderr.splitlines() if line.startswith("guard: ")]
    assert starts[:2] == ["guarding", "step"] and len(starts) == 3 and "1 incident (1 skip)" in done.stderr
    assert actions(tmp_path) == [(3, "skip")]
    assert [each.name for each in (tmp_path / "runs").iterdir()] == ["job"]


def test_a_halt_exits_with_1_and_no_traceback(tmp_path):
    done = guard(tmp_path, "exec", sys.executable, "train.py", "--always")
    assert (done.returncode, done.stdout) == (1, "")
    assert "Halted because" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    done = guard(tmp_path, "exec", "--name", "job", "--", *torchrun, "train.py")
    assert (done.returncode, done.stdout.count("finite")) == (0, 2), done.stderr
    assert done.stderr.count("guarding") == 1 and actions(tmp_path) == [(3, "skip")]


def test_stdin_stdout_the_exit_code_and_the_users_sitecustomize_pass_through(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    code = "import sys; print(input()); sys.exit(7)"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = guard(tmp_path, "exec", "--", sys.executable, "-c", code, input="typed\n", env=environment)
    assert (done.returncode, sorted(done.stdout.split())) == (7, ["mine", "mine", "typed"])


def test_a_command_that_does_not_train_is_told_so_and_leaves_nothing(tmp_path):
    done = guard(tmp_path, "exec", "--", "true")
    assert done.returncode == 0 and "nothing was guarded" in done.stderr
    assert not (tmp_path / "runs").exists()


def test_a_command_that_does_not_exist(tmp_path):
    done = guard(tmp_path, "exec", "--", "pyhton", "train.py")
    assert done.returncode == 2 and "cannot run pyhton" in done.stderr


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGUSR1, 9), (signal.SIGTERM, -15), (signal.SIGKILL, -9)]
)
def test_signals_reach_the_command(tmp_path, number, code):
    script = "trap 'exit 9' USR1; echo $$; while :; do sleep 0.05; done"
    with subprocess.Popen(
        [*GUARD, "exec", "sh", "-c", script], cwd=tmp_path, stdout=subprocess.PIPE
    ) as wrapper:
        child = psutil.Process(int(wrapper.stdout.readline()))
        wrapper.send_signal(number)
        assert wrapper.wait() == code
    assert_all_end([child])


SIGNALLED_AT_THE_START = """
import runpy, signal, subprocess

class Signalled(subprocess.Popen):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, stdout=subprocess.PIPE, **options)
        self.stdout.readline()
        signal.raise_signal(signal.SIGUSR1)

subprocess.Popen = Signalled
runpy.run_module("guard", run_name="__main__")
"""


def test_a_signal_that_comes_as_the_command_starts_reaches_it(tmp_path):
    script = "trap 'exit 9' USR1; echo ready; while :; do sleep 0.05; done"
    command = [sys.executable, "-c", SIGNALLED_AT_THE_START, "exec", "sh", "-c", script]
    assert subprocess.run(command, cwd=tmp_path, check=False).returncode == 9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "arguments", "printed"),
    [
        ([], [], "finite None"),
        pytest.param([], ["--group"], "finite 0", marks=pytest.mark.extra),
        pytest.param(["--workers", "2"], [], "finite 1", marks=pytest.mark.extra),
        pytest.param(["--no-auto"], [], "NaN 0", marks=pytest.mark.extra),
    ],
)
def test_guard_run(tmp_path, options, arguments, printed):
    done = guard(tmp_path, "run", "--name", "job", *options, "train.py", *arguments)
    assert done.returncode == 0 and printed in done.stdout, done.stderr
    assert "--no-auto" in options or actions(tmp_path) == [(3, "skip")]
