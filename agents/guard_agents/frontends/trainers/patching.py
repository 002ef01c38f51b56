"""Replaces methods of one trainer, never of its class, and checks that those we lean on exist."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

from guard.errors import UsageError

_INHERITED = object()


class LeaveLoop(BaseException):
    """Raised by a replaced method to get out of the trainer's loop, once the update is done."""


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


def wrapped(thing: Any, **wrappers: Callable[..., Any]) -> AbstractContextManager[None]:
    """Each wrapper gets the method that it replaces as its first argument."""
    return replaced(thing, **{name: partial(each, getattr(thing, name)) for name, each in wrappers.items()})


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
