"""Tests GPUs in a fresh process after an error. Only a failed test convicts a host of a bad GPU."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from guard.system.device_errors import Cause, device_error_in

_COMMAND = (sys.executable, "-P", "-m", "guard_agents.diagnosis.gpu_check")
_IMPORT_SECONDS = 180.0
_SECONDS_PER_GPU = 90.0
_POLL_SECONDS = 0.1
_QUOTED_CHARACTERS = 200
_OF_A_BAD_GPU = (Cause.HARDWARE, Cause.PROGRAM, Cause.LIBRARY, Cause.NO_GPU)
"""The computation has no bug, so even an illegal memory access is the GPU's."""
_NO_ROOM = ("out of memory", "busy or unavailable")
"""Other processes may still hold a sound GPU."""


class Verdict(Enum):
    """Ordered so that an earlier one outweighs a later one."""

    FAILED = "failed"
    UNKNOWN = "unknown"
    """The test could not run, which says nothing against the GPU."""
    PASSED = "passed"


class GpuTest(NamedTuple):
    """The result of testing some of a host's GPUs."""

    verdict: Verdict
    finding: str
    """A clause for a message."""


def run_gpu_test(
    environment: Mapping[str, str], indices: Sequence[int], *, are_allotted: bool = True
) -> GpuTest:
    """Test these of the environment's visible GPUs, and return the worst result. It takes seconds.

    Unless they `are_allotted` to the job by a scheduler, one that is missing may never have been there.
    """
    try:
        with tempfile.NamedTemporaryFile(prefix="guard-gpu-test-") as output:
            process = subprocess.Popen(
                [*_COMMAND, *map(str, indices)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
            )
            has_ended = _follow(process, Path(output.name))
            reports = _reports_in(Path(output.name))
    except OSError as error:
        return GpuTest(Verdict.UNKNOWN, f"the GPU test could not start: {error}")
    names = environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
    results = []
    for index in indices:
        name = f"GPU {names[index] if index < len(names) and names[index] else index}"
        is_hidden = index > 0 and name.startswith("GPU MIG-")  # a process sees only its first instance
        is_expected = are_allotted and not is_hidden
        results.append(_judge(name, index, reports, has_ended=has_ended, is_expected=is_expected))
    worst = min(results, key=lambda result: list(Verdict).index(result.verdict))
    if worst.verdict is Verdict.PASSED and len(results) > 1:
        return GpuTest(Verdict.PASSED, f"all {len(results)} GPUs passed a test in a fresh process")
    return worst


def _follow(process: subprocess.Popen[bytes], output: Path) -> bool:
    """Return whether the process ends in time. Each report gives it more."""
    deadline = time.monotonic() + _IMPORT_SECONDS
    reported = 0
    while process.poll() is None:
        count = len(_reports_in(output))
        if count > reported:
            reported = count
            deadline = time.monotonic() + _SECONDS_PER_GPU
        if time.monotonic() > deadline:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
                process.wait(1)
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _reports_in(output: Path) -> list[dict[str, Any]]:
    reports = []
    for line in output.read_text(errors="replace").splitlines():
        if line.startswith(('{"begins"', '{"ends"')):  # libraries print there too
            with contextlib.suppress(ValueError):
                reports.append(json.loads(line))
    return reports


def _judge(
    name: str, index: int, reports: list[dict[str, Any]], *, has_ended: bool, is_expected: bool
) -> GpuTest:
    def failed(how: str) -> GpuTest:
        return GpuTest(Verdict.FAILED, f"{name} failed a test in a fresh process: {how}")

    report = next((report for report in reports if report.get("ends") == index), None)
    if report is None:
        if not has_ended and {"begins": index} in reports:
            return failed(f"it gave no answer in {_SECONDS_PER_GPU:g} s")
        return GpuTest(
            Verdict.UNKNOWN, f"{name} could not be tested: the test's process did not get that far"
        )
    found = device_error_in(report.get("error", ""))
    is_absent = report.get("is_missing") or (found and found.cause is Cause.NO_GPU)
    if is_absent and not is_expected:
        return GpuTest(Verdict.UNKNOWN, f"{name} could not be tested: CUDA does not find it")
    if report.get("is_missing"):
        return failed("CUDA no longer finds it")
    if report.get("wrong"):
        return failed(f"{report['wrong']} gave a wrong result")
    if "error" not in report:
        return GpuTest(Verdict.PASSED, f"{name} passed a test in a fresh process")
    error = report["error"]
    if found and found.cause in _OF_A_BAD_GPU and not any(words in error for words in _NO_ROOM):
        return failed(found.summary)
    first_line = error.partition("\n")[0][:_QUOTED_CHARACTERS]
    return GpuTest(Verdict.UNKNOWN, f"{name} could not be tested: {first_line}")
