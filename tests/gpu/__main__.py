"""Runs the GPU tests and the GPT-2 benchmark from the source tree, with no network and no Ray.

Some packages are taken from the wheels in .tools/gpu-wheels, which `make gpu-wheels`
fetches on a machine with a network. Nothing is installed for good. It ends within nine minutes.

Usage: python -m tests.gpu [--minutes N] [--at-once N]
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tests import imitation

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / ".tools/gpu-wheels"
PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "-ra",
    "--tb=short",
    "-p",
    "pytest_timeout",
    "-p",
    "no:cacheprovider",
]
SLOWEST_FIRST = ["test_commands.py", "test_graphs.py", "test_layouts.py"]
SHARE_FOR_BENCHMARK = 0.35
VERDICTS = {0: "passed", 5: "has no test for a real GPU"}
"""By the exit code of pytest."""
PROBE = "import torch, guard.cli.app, guard_agents.frontends.loop; print(torch.cuda.get_device_name())"


class Stage(NamedTuple):
    name: str
    command: list[str]


def run(stage: Stage, deadline: float) -> bool:
    """Run a stage until it ends or its time does, print its output, and return whether it passed."""
    began = time.monotonic()
    if began >= deadline:
        print(f"== {stage.name}: NOT RUN, as the time is up", flush=True)
        return False
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(stage.command, cwd=ROOT, stdout=output, stderr=output, process_group=0)
        try:
            verdict = VERDICTS.get(process.wait(deadline - began), "FAILED")
        except subprocess.TimeoutExpired:
            verdict = "CUT SHORT, as the time is up"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        print(f"== {stage.name}: {verdict} ({time.monotonic() - began:.0f} s)\n{output.read()}", flush=True)
    return verdict in VERDICTS.values()


def use_source_tree_and_wheels(packages: str) -> None:
    if wheels := sorted(WHEELS.glob("*.whl")):
        options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--root-user-action=ignore"]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, "--target", packages, *wheels], check=True
        )
    entries = [os.environ.get("PYTHONPATH"), str(ROOT), str(ROOT / "agents"), packages]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, entries))
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # the machine may have no other interface
        os.environ.setdefault(variable, "lo")


def stages_of_tests() -> list[Stage]:
    """Return a stage for each file, with the `extra` tests too: those of one rank are among them."""
    names = [*SLOWEST_FIRST, *sorted(path.name for path in ROOT.glob("tests/gpu/test_*.py"))]
    chosen = ["-m", "gpu and not imitation and not alone"]
    return [Stage(name, [*PYTEST, *chosen, f"tests/gpu/{name}"]) for name in dict.fromkeys(names)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=8.75, help="what is unfinished by then fails")
    parser.add_argument("--at-once", type=int, default=max(1, min(6, os.cpu_count() // 2)), help="test files")
    options = parser.parse_args()
    began, seconds = time.monotonic(), 60 * options.minutes
    in_time = partial(run, deadline=began + seconds)
    tiny = ["--tiny", "--steps=5"] if imitation.IS_ACTIVE else []
    with tempfile.TemporaryDirectory() as packages:
        use_source_tree_and_wheels(packages)
        if not in_time(Stage("the device and the packages", [sys.executable, "-c", PROBE])):
            sys.exit("This needs a GPU, and the packages in docs/reference/gpus.md. Try `make gpu-wheels`.")
        # These two need the device to themselves.
        benchmark = Stage("benchmark", [sys.executable, "benchmarks/gpu_step.py", *tiny])
        passed = [run(benchmark, began + SHARE_FOR_BENCHMARK * seconds)]
        passed.append(in_time(Stage("a nearly full device", [*PYTEST, "-m", "alone", "tests/gpu"])))
        with ThreadPoolExecutor(options.at_once) as pool:
            passed += pool.map(in_time, stages_of_tests())
    print(f"{sum(passed)} of {len(passed)} stages passed in {time.monotonic() - began:.0f} s")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
