"""The `guard` command, run in the test's own process."""

import sys

import pytest

from guard.cli.app import main


@pytest.fixture
def guard(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty working directory, and returns its exit code and its output."""
    monkeypatch.chdir(tmp_path)

    def guard(*arguments):
        monkeypatch.setattr(sys, "argv", ["guard", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, "".join(capsys.readouterr())

    return guard
