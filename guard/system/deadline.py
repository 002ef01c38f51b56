"""A time limit for a call that can block for ever, such as one to a stalled file system."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


def call_with_timeout(function: Callable[[], T], seconds: float, what: str) -> T:
    """Returns or raises what `function` does, or raises TimeoutError, naming `what`.

    A call cannot be interrupted, so one that times out goes on and may still take effect.
    """
    future = start(function)
    if not wait([future], seconds).done:
        raise TimeoutError(f"{what} did not finish in {seconds:g} s")
    return future.result()


def start(function: Callable[[], T]) -> "Future[T]":
    """Calls `function` on a daemon thread: an executor's would hold up the process's exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="guard-deadline", daemon=True).start()
    return future
