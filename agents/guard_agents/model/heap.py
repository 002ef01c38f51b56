"""Finds objects that the script holds but never gave us. No other file scans the heap."""

import gc
import inspect
import sys
import traceback
from collections.abc import Iterable
from itertools import compress, repeat
from types import FrameType
from typing import Any


def everything() -> list[Any]:
    """Return all objects that can hold others, also those that `gc.freeze` has hidden from the collector."""
    objects = gc.get_objects()
    if not is_frozen(objects):
        return objects
    # Thawing and freezing again would freeze newer objects too, and the script could never free those.
    stacks = [traceback.walk_stack(frame) for frame in sys._current_frames().values()]
    variables = [value for stack in stacks for frame, _ in stack for value in variables_of(frame)]
    return _reachable_from([*objects, sys.modules, *variables])


def is_frozen(objects: list[Any]) -> bool:
    """Return whether the script has hidden objects from this list of the collector's."""
    return gc.get_freeze_count() > 0 and not any(thing is sys.modules for thing in objects)


def alive(kind: type[Any] | tuple[type[Any], ...], heap: Iterable[Any] | None = None) -> list[Any]:
    """Return the objects of these classes. It does not use `isinstance`, which would wake lazy proxies.

    A pass over the whole heap is slow, so ask for all classes at once and sort the result.
    """
    things = everything() if heap is None else list(heap)
    # A process has about a million objects, so no line of Python runs for each.
    return list(compress(things, map(issubclass, map(type, things), repeat(kind))))


def variables_of(frame: FrameType) -> list[Any]:
    """Return the values of a running function's variables, and keep none of them alive."""
    if frame.f_globals is globals():
        return []
    variables = frame.f_locals
    values = list(variables.values())
    # Before Python 3.13 the frame keeps this copy, which would outlive a `del` of the script's.
    is_only_a_copy = type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_only_a_copy and sys.getrefcount(variables) <= 3:
        variables.clear()
    return values


def _reachable_from(roots: list[Any]) -> list[Any]:
    found: dict[int, Any] = {}
    while roots:
        new = {id(thing): thing for thing in roots if id(thing) not in found and gc.is_tracked(thing)}
        found |= new
        roots = gc.get_referents(*new.values())
    return list(found.values())
