"""Finds objects that the script holds but never gave us."""

import gc
from collections.abc import Iterable
from typing import Any


def alive(kind: type[Any], heap: Iterable[Any] | None = None) -> list[Any]:
    """Not by `isinstance`, which would wake lazy modules and proxies."""
    return [thing for thing in (gc.get_objects() if heap is None else heap) if issubclass(type(thing), kind)]
