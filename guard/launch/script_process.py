"""One attempt of the user's script on one rank: a child process, with its output and its exit."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO

from guard.launch.exits import WorkerExit, exit_of_status
from guard.launch.messages import Event, Exited, Output
from guard.launch.spare_client import through_spare

EXIT_SECONDS = 10.0
"""How long a script's exit handlers may take after an uncaught exception."""
_MAX_LINE_BYTES = 2**20
_STDERR_TAIL_BYTES = 2**16


class ScriptProcess:
    """Runs the script in a process group of its own, and posts its output and its exit."""

    def __init__(
        self,
        rank: int,
        command: Sequence[str],
        cwd: str,
        environment: Mapping[str, str],
        post: Callable[[Event], None],
        spare: tuple[str, str] | None = None,
    ) -> None:
        """`spare` is the job and the node whose spare process is to run it."""
        self._rank = rank
        self._post = post
        self._reported: WorkerExit | None = None
        self._stderr_tail = b""
        self._over = threading.Event()
        # The leader of the script's process group. It kills the group when its input closes, so even a
        # Ray worker that dies by SIGKILL leaves nothing behind.
        self._leader = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -KILL 0"],
            stdin=subprocess.PIPE,
            process_group=0,
        )
        report, report_end = os.pipe()
        python = through_spare(*spare, [report_end]) if spare else [sys.executable]
        self._process = subprocess.Popen(
            [*python, "-u", "-P", "-m", "guard.launch.script_main", str(report_end), *command],
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[report_end],
            process_group=self._leader.pid,
        )
        os.close(report_end)
        self._readers = [
            _start(self._read_report, report),
            _start(self._forward, self._process.stdout, False),
            _start(self._forward, self._process.stderr, True),
        ]
        self._waiter = _start(self._await_end)

    def signal(self, number: int) -> None:
        """Signal the script alone: its DataLoader workers must live until it has saved."""
        self._process.send_signal(number)

    def kill(self) -> None:
        """End the script and all that it started, and wait until its last message is sent."""
        self._process.kill()
        self._waiter.join()

    def _await_end(self) -> None:
        status = self._process.wait()
        self._over.set()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._leader.pid, signal.SIGKILL)
        self._leader.communicate()
        for reader in self._readers:
            reader.join(timeout=5)  # a daemon that left the process group may hold the pipe open
        stderr = self._stderr_tail.decode(errors="replace")
        self._post(Exited(self._reported or exit_of_status(self._rank, status, stderr)))

    def _read_report(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb") as pipe:
            line = pipe.readline()
        if line.endswith(b"\n"):
            self._reported = WorkerExit.model_validate_json(line)
            if not self._over.wait(EXIT_SECONDS):
                self._process.kill()

    def _forward(self, pipe: IO[bytes], is_stderr: bool) -> None:
        with pipe:
            for lines in whole_lines(iter(lambda: os.read(pipe.fileno(), 2**16), b"")):
                if is_stderr:
                    self._stderr_tail = (self._stderr_tail + lines)[-_STDERR_TAIL_BYTES:]
                self._post(Output(self._rank, is_stderr, lines))


def whole_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Cut a stream only at line ends, so that ranks do not garble each other. A progress bar's \\r counts."""
    rest = b""
    for chunk in chunks:
        rest += chunk
        end = len(rest) if len(rest) > _MAX_LINE_BYTES else max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
        if end:
            yield rest[:end]
            rest = rest[end:]
    if rest:
        yield rest + b"\n"


def _start(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
