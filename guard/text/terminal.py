"""Writes the guard's lines to a stderr that the script is using too."""

import contextlib
import logging
import sys

from guard.text.display import printable


def write_line(text: str) -> None:
    """Write above the script's tqdm bars, which are then drawn again. Rich redirects stderr by itself."""
    bars = getattr(sys.modules.get("tqdm"), "tqdm", None)
    # To make tqdm's lock would fix the start method of `multiprocessing`, which the script may yet set.
    above_bars = bars.external_write_mode(sys.stderr, nolock=True) if bars else contextlib.nullcontext()
    # The script may have closed the stream, or another thread a bar.
    with contextlib.suppress(OSError, ValueError, RuntimeError), above_bars:
        sys.stderr.write(f"guard: {printable(text)}\n")  # scripts replace `print`
        sys.stderr.flush()


class StderrHandler(logging.Handler):
    """Prints warnings with `write_line`."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)

    def emit(self, record: logging.LogRecord) -> None:
        write_line(record.getMessage())


class _LastResort(logging.Handler):
    """Stands in for Python's own, which does not say whose message it prints."""

    def emit(self, record: logging.LogRecord) -> None:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger is not None:
            if any(handler is not self for handler in logger.handlers):
                return
            logger = logger.parent if logger.propagate else None
        write_line(self.format(record))


_LAST_RESORT = _LastResort(logging.WARNING)


def sign_messages() -> None:
    """Have the guard's warnings printed with `write_line`, for as long as the script sets up no logging."""
    logging.getLogger("guard").addHandler(_LAST_RESORT)
