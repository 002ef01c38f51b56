"""Stands in for `python`: has the node's spare process run the arguments, and is its proxy until it ends.

Usage: python -m guard.launch.spare_client JOB NODE DESCRIPTORS ARGUMENT ...

With `-` for NODE it takes Ray's. DESCRIPTORS is a JSON list of those to pass on beside the standard three.
"""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from guard.system import local_socket

_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_SERVICE_SECONDS = 2.0
_FORK_SECONDS = 30.0


def service_name(job: str, node: str) -> str:
    return f"guard/{job}/{node[:16]}"


def spare_name(service: str) -> str:
    return f"{service}/spare"


def through_spare(job: str, node: str = "-", descriptors: Sequence[int] = ()) -> list[str]:
    """Return the command to put in place of `python`."""
    return [sys.executable, "-P", "-m", "guard.launch.spare_client", job, node, json.dumps(descriptors)]


def prepare_spare(service: str, modules: Sequence[str], environment: Mapping[str, str] = os.environ) -> None:
    """Have the node's spare import these. A `VARIABLE=VALUE` among them holds for those after it."""
    request = ["prepare spare", modules, dict(environment), str(Path.cwd())]
    deadline = time.monotonic() + _SERVICE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), local_socket.connect(service, _SERVICE_SECONDS) as connection:
            local_socket.send(connection, request)
            return
        time.sleep(0.05)


def main() -> None:
    job, node, descriptors, *arguments = sys.argv[1:]
    if node == "-":
        node = next((each.partition("=")[2] for each in arguments if each.startswith("--node-id=")), "")
    passed = [0, 1, 2, *json.loads(descriptors)]
    request = {
        "arguments": arguments,
        "environment": dict(os.environ),
        "cwd": str(Path.cwd()),
        "numbers": passed,
    }
    try:
        connection = local_socket.connect(spare_name(service_name(job, node)), _FORK_SECONDS)
        local_socket.send(connection, request, descriptors=passed)
        pid = local_socket.receive(connection).header
    except OSError:
        os.execv(sys.executable, [sys.executable, *arguments])
    connection.settimeout(None)
    for number in _FORWARDED:
        signal.signal(number, lambda got, _: os.kill(pid, got))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)
    try:
        status = local_socket.receive(connection).header
    except OSError:  # nobody watches over it any more
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        status = -signal.SIGKILL
    if status < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


if __name__ == "__main__":
    main()
