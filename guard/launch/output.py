"""Where the workers' output goes."""

import os
import sys
from collections.abc import Callable

from guard.launch.messages import Output

_REMEMBERED_BYTES = 2**16


class TerminalOutput:
    """Writes to this process's stdout and stderr."""

    def __init__(self) -> None:
        self._tail = b""

    def __call__(self, output: Output) -> None:
        self._tail = (self._tail + output.lines)[-_REMEMBERED_BYTES:]
        stream = sys.stderr if output.is_stderr else sys.stdout
        try:
            stream.flush()
            stream.buffer.write(output.lines)
            stream.flush()
        except BrokenPipeError:  # `guard run ... | head` is no reason to end a job
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        except OSError:  # nor is a closed terminal, or a full disk under the log, which may have room later
            pass

    def has_just_shown(self, text: str) -> bool:
        return text.encode() in self._tail


def by_line(on_line: Callable[[int, str], None]) -> Callable[[Output], None]:
    def pass_on(output: Output) -> None:
        for line in output.lines.splitlines():
            on_line(output.rank, line.decode(errors="replace"))

    return pass_on
