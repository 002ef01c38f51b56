import subprocess
import sys

import pytest

from guard.system.deadline import call_with_timeout


def test_the_result_or_the_error_of_the_call_comes_back():
    assert call_with_timeout(lambda: 3, 60, "adding") == 3
    with pytest.raises(ZeroDivisionError):
        call_with_timeout(lambda: 1 / 0, 60, "dividing")


def test_a_call_that_never_returns_times_out_and_lets_the_process_exit():
    script = (
        "import threading; from guard.system.deadline import call_with_timeout;"
        "call_with_timeout(threading.Event().wait, 0.01, 'reading run.json')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert b"TimeoutError: reading run.json did not finish in 0.01 s" in done.stderr
