"""Gets the guard into every Python process that a command starts."""

import os
from collections.abc import Mapping
from pathlib import Path

_BOOTSTRAP = str(Path(__file__).with_name("bootstrap"))


def with_bootstrap(environment: Mapping[str, str]) -> dict[str, str]:
    entries = environment.get("PYTHONPATH", "").split(os.pathsep) if environment.get("PYTHONPATH") else []
    path = [_BOOTSTRAP, *(entry for entry in entries if entry != _BOOTSTRAP)]
    return {**environment, "PYTHONPATH": os.pathsep.join(path)}


def has_bootstrap(environment: Mapping[str, str]) -> bool:
    return _BOOTSTRAP in environment.get("PYTHONPATH", "").split(os.pathsep)
