"""Connects the launcher to Ray: the user's own session, a cluster, or a private Ray on this machine."""

import contextlib
import logging
import os
import socket
import warnings
from collections.abc import Iterator
from urllib.parse import urlsplit

from guard.errors import UsageError
from guard.launch.local_ray import LocalRay


@contextlib.contextmanager
def connect_to_ray(address: str | None, *, quiet: bool) -> Iterator[bool]:
    """Yield whether the Ray is a private one. With `quiet`, its workers' output is not shown."""
    import ray

    from guard.launch import ray_internals

    address = address or os.environ.get("RAY_ADDRESS")
    is_private = not ray.is_initialized() and address in (None, "", "local")
    with contextlib.ExitStack() as stack:
        if is_private:
            stack.enter_context(ray_internals.on_loopback())
            stack.enter_context(ray_internals.with_token())
            local = stack.enter_context(contextlib.closing(LocalRay()))
            import ray.train  # slow, so it is done while Ray starts

            address = local.address()
        if quiet:
            stack.enter_context(ray_internals.without_ray_messages())
        if not ray.is_initialized():
            _connect(str(address), quiet)
            stack.callback(ray.shutdown)
        yield is_private


def _connect(address: str, quiet: bool) -> None:
    import ray

    if address != "auto":
        _check_reachable(address)
    level = logging.ERROR if quiet else logging.WARNING
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # tips for who calls `init`
            ray.init(address, log_to_driver=not quiet, logging_level=level)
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
