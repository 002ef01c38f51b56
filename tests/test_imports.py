import subprocess
import sys

import pytest

import guard

LOADED = "print(sorted({'torch', 'ray'} & set(sys.modules)))"
HELP = "from guard.cli.app import build_app; build_app()(['--help'], standalone_mode=False)"


@pytest.mark.parametrize("code", ["import guard; guard.GuardConfig(); guard.Incident", HELP])
def test_neither_torch_nor_ray_is_imported(code):
    output = subprocess.check_output([sys.executable, "-c", f"import sys; {code}; {LOADED}"], text=True)
    assert output.splitlines()[-1] == "[]"


def test_every_public_name_resolves():
    assert [name for name in guard.__all__ if not callable(getattr(guard, name))] == []
