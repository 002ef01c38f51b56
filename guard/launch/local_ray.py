"""A private Ray on this machine, which listens on loopback and contacts nothing else.

A process of its own hosts it, outside the terminal's process group. When the launcher ends, however it ends,
the host's input closes, and the host kills all that Ray and the workers started.
"""

import contextlib
import ctypes
import functools
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from guard.errors import GuardError

SLOTS_PER_CORE = 2
"""Ray's CPUs are only tickets. With one per core, Ray Data would find none left beside the workers."""

_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds every server to 127.0.0.1, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",  # Ray Train cannot use idle workers, and they slow the start
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # or any other busy process on the machine starves the script
    "RAY_memory_monitor_refresh_ms": "0",  # it kills workers at 95% of the memory, where they would go on
    "GRPC_DNS_RESOLVER": "native",
}
_PR_SET_CHILD_SUBREAPER = 36
_TOKEN_VARIABLE = "RAY_AUTH_TOKEN"


class LocalRay:
    """Starts Ray in the background. `address` waits for it."""

    def __init__(self) -> None:
        self._has_own_token = not _can_ray_keep_a_token()
        if self._has_own_token:
            os.environ[_TOKEN_VARIABLE] = _token_of_this_process()
        # Ray's sockets lie in this folder, and their paths may not pass 107 bytes.
        parent = os.environ.get("RAY_TMPDIR") or min(tempfile.gettempdir(), "/tmp", key=len)
        self._folder = Path(tempfile.mkdtemp(prefix="ray", dir=parent))
        with (self._folder / "host.log").open("wb") as log:
            self._host = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(self._folder)],
                env=os.environ | _SETTINGS,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )

    def address(self) -> str:
        assert self._host.stdout
        address = self._host.stdout.readline().decode().strip()
        if address:
            return address
        raise GuardError(
            f"Ray did not start:\n{(self._folder / 'host.log').read_text(errors='replace')[-2000:]}"
        )

    def close(self) -> None:
        self._host.communicate(b"\n")  # a forked child of ours may hold the pipe open
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._has_own_token:
            os.environ.pop(_TOKEN_VARIABLE, None)


def _can_ray_keep_a_token() -> bool:
    """Return whether Ray has a token, or can write one to the home folder, which may be read-only."""
    if os.environ.get(_TOKEN_VARIABLE) or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return True
    try:
        token = Path.home() / ".ray" / "auth_token"
        if token.exists():
            return os.access(token, os.R_OK)
        token.parent.mkdir(exist_ok=True)
    except (OSError, RuntimeError):  # the latter for a user with no home
        return False
    return os.access(token.parent, os.W_OK)


@functools.cache
def _token_of_this_process() -> str:
    """Return the same token for each launch, since Ray remembers the first that it reads."""
    return secrets.token_hex(32)


def _host(folder: str) -> None:
    # A scheduler sends SIGTERM to every process of a job. Ray's inherit this mask, and so outlive the save.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if sys.platform == "linux":  # orphans stay our descendants
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    ending = threading.Thread(target=_end_with_launcher, args=(folder,))
    ending.start()
    with answer:
        print(_start_ray(folder), file=answer)
    ending.join()


def _start_ray(folder: str) -> str:
    import ray

    from guard.launch.ray_internals import start_isolated_ray

    start_isolated_ray(folder, SLOTS_PER_CORE)
    return str(ray.get_runtime_context().gcs_address)


def _end_with_launcher(folder: str) -> None:
    os.read(0, 1)
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if psutil.wait_procs(descendants, timeout=5)[1]:
            break  # stuck in the kernel
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    _host(sys.argv[1])
