"""Notes Ctrl-C and SIGTERM, so that the launcher can end its workers in order."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Yield a list that grows by each signal received. Off the main thread it stays empty."""
    received: list[int] = []
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, lambda number, _: received.append(number))
                stack.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield received
