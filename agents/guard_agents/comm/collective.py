"""The mark of a function that waits for the other ranks."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def collective(function: F) -> F:
    """All ranks must call this function, in the same order. A call on one rank's word hangs the job."""
    return function
