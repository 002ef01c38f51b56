"""Notes Ctrl-C, SIGTERM and a hang-up, so that the launcher can end its workers in order."""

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
            meanings = {signal.SIGINT: signal.SIGINT, signal.SIGTERM: signal.SIGTERM}
            if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # and not under nohup
                meanings[signal.SIGHUP] = signal.SIGTERM
            for number in meanings:
                previous = signal.signal(
                    number, lambda got, _: received.append(meanings[signal.Signals(got)])
                )
                stack.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield received
