"""Connects the launcher to Ray: the user's own session, a cluster, or a private Ray on this machine."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

from guard.errors import UsageError
from guard.launch.local_ray import LocalRay

_TRAIN_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the launcher watches for drained nodes itself
}


@contextlib.contextmanager
def connect_to_ray(address: str | None, *, quiet: bool) -> Iterator[bool]:
    """Yield whether the Ray is a private one. With `quiet`, its workers' output is not shown."""
    import ray

    address = address or os.environ.get("RAY_ADDRESS")
    is_private = not ray.is_initialized() and address in (None, "", "local")
    with contextlib.ExitStack() as stack:
        for name in _TRAIN_SETTINGS.keys() - os.environ.keys():
            os.environ[name] = _TRAIN_SETTINGS[name]
            stack.callback(os.environ.pop, name, None)
        if is_private:
            address = _start_private_ray(stack)
        if quiet:  # Ray prints its own view of a dead worker or node whatever `log_to_driver` says
            _switch_off(stack, ray._private.worker, "_worker_logs_enabled")
        if not ray.is_initialized():
            _connect(str(address), quiet)
            stack.callback(ray.shutdown)
        yield is_private


def _start_private_ray(stack: contextlib.ExitStack) -> str:
    local = stack.enter_context(contextlib.closing(LocalRay()))
    import ray.train  # slow, so it is done while Ray starts

    # Or Ray swaps 127.0.0.1 for the outward address. It read its variable for this on import.
    _switch_off(stack, ray._private.ray_constants, "ENABLE_RAY_CLUSTER")
    return local.address()


def _switch_off(stack: contextlib.ExitStack, module: object, flag: str) -> None:
    stack.callback(setattr, module, flag, getattr(module, flag))
    setattr(module, flag, False)


def _connect(address: str, quiet: bool) -> None:
    import ray

    if address != "auto":
        _check_reachable(address)
    try:
        ray.init(address, log_to_driver=not quiet, logging_level=logging.ERROR if quiet else logging.WARNING)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise UsageError(f"cannot connect to Ray at {address}: {error}") from None


def _check_reachable(address: str) -> None:
    """Ray itself tries a wrong address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if "://" in address or not parts.hostname or not parts.port:
            raise ValueError
    except ValueError:
        raise UsageError(
            f"bad Ray address {address!r}: on a node of the cluster, give the head's HOST:PORT or `auto`"
        ) from None
    try:
        socket.create_connection((parts.hostname, parts.port), timeout=5).close()
    except OSError as error:
        raise UsageError(f"no Ray cluster answers at {address}: {error.strerror or error}") from None
