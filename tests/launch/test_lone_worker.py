"""A job of one worker sees torchrun's variables only if it cannot do without them."""

import os

import pytest

from guard.exec.bootstrapping import with_bootstrap
from guard.launch.exits import ExitKind
from tests.launch.test_script_process import Child

ALONE = {"RANK": "0", "WORLD_SIZE": "1"}


def run_alone(folder, source):
    return Child(
        folder, source, **with_bootstrap(ALONE | {"PYTHONPATH": os.getenv("PYTHONPATH", "")})
    ).finish()


def test_a_script_that_only_asks_gets_none_and_a_plain_environment(tmp_path):
    source = """
        import os
        print(os.getenv("RANK"), "WORLD_SIZE" in os.environ, type(os.environ) is os._Environ)
    """
    ended, output = run_alone(tmp_path, source)
    assert (ended.kind, output) == (ExitKind.FINISHED, "None False True\n")


@pytest.mark.parametrize("on_error", ["raise", "sys.exit(1)"])
def test_a_script_that_fails_without_them_starts_again_with_them(tmp_path, on_error):
    source = f"""
        import os, sys
        os.chdir("code")
        try:
            print(os.environ["WORLD_SIZE"], os.getenv("RANK"))
        except KeyError:
            {on_error}
    """
    ended, output = run_alone(tmp_path, source)
    assert (ended.kind, output) == (ExitKind.FINISHED, "1 0\n")


def test_another_missing_variable_fails_the_script_once(tmp_path):
    ended, output = run_alone(tmp_path, "import os; print('began'); os.environ['NO_SUCH_VARIABLE']")
    assert (ended.kind, output) == (ExitKind.FAILED, "began\n")
