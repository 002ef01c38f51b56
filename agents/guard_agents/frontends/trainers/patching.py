"""Replaces methods of one trainer, never of its class, and checks that those we lean on exist."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from guard.errors import UsageError

_INHERITED = object()


@contextmanager
def replaced(thing: Any, **attributes: Any) -> Iterator[None]:
    own = vars(thing)
    before = {name: own.get(name, _INHERITED) for name in attributes}
    own.update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _INHERITED:
                own.pop(name, None)
            else:
                own[name] = value


def do_nothing(*_: Any, **__: Any) -> None:
    return None


def require(trainer: Any, paths: str, library: str, tested: str) -> None:
    """`paths` are dotted attribute names, separated by white space."""
    for path in paths.split():
        try:
            attrgetter(path)(trainer)
        except AttributeError:
            raise UsageError(
                f"the guard cannot attach to {library}: its Trainer has no `{path}`. "
                f"Install {tested}, or train with `guard.watch` and a loop of your own."
            ) from None
