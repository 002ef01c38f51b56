"""Finds the adapters of the libraries that the script has imported, so that no other part names a library.

An adapter is a subclass of a contract, such as `OptimizerAdapter` or `Layout`. It lies in the module or
folder of `adapters/` that has its library's name, and needs no registering.
"""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

Contract = TypeVar("Contract", bound=type)

_PACKAGE = "guard_agents.adapters"
ADAPTED = tuple(module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("adapters"))]))
"""The libraries that have adapters, by the name under which they are imported."""


def adapters_of(contract: Contract) -> list[Contract]:
    """Return the subclasses of this contract that serve a library in use."""
    return [kind for library in ADAPTED if library in sys.modules for kind in _defined_for(library, contract)]


@functools.cache
def _defined_for(library: str, contract: type) -> list[Any]:
    return [
        kind
        for module in _modules_of(library)
        for kind in vars(module).values()
        if isinstance(kind, type) and issubclass(kind, contract) and kind.__module__ == module.__name__
    ]


def _modules_of(library: str) -> Iterator[ModuleType]:
    home = importlib.import_module(f"{_PACKAGE}.{library}")
    yield home
    for inner in pkgutil.iter_modules(getattr(home, "__path__", [])):
        yield importlib.import_module(f"{home.__name__}.{inner.name}")
