"""Every private name of Ray that the launcher uses.

Each is looked up when it is needed, so a Ray that lacks one still does everything else.
"""

import contextlib
import functools
import logging
import os
import pkgutil
from collections.abc import Iterator
from typing import Any

import ray

from guard.errors import GuardError

logger = logging.getLogger(__name__)

NEWEST_TESTED = "2.61"

_AUTH_VARIABLE = "RAY_AUTH_MODE"
_PRIVATE_RAY = "start a Ray that stays on this machine (--ray-address does without that)"


class UnsupportedRay(GuardError):
    """The installed Ray lacks a private name that the launcher needs for what it was asked to do."""


def start_isolated_ray(folder: str, slots_per_core: int) -> None:
    """Start a Ray that contacts no other machine, with its files in `folder`, and connect to it.

    It changes Ray's classes for good, so call it in a process that does nothing else.
    Raises `UnsupportedRay` before anything has started.
    """
    node = _find("ray._private.node:Node", _PRIVATE_RAY)
    # Even without a dashboard and with usage stats off, the API server asks cloud metadata addresses where
    # it runs, and no setting turns it off. The monitor is the autoscaler.
    for method in ("start_api_server", "start_monitor"):
        _find(f"ray._private.node:Node.{method}", _PRIVATE_RAY)
        setattr(node, method, lambda *_, **__: None)
    count_cores = _find("ray._private.utils:get_num_cpus", _PRIVATE_RAY)
    cores = max(1, int(count_cores()))
    ray.init("local", num_cpus=slots_per_core * cores, include_dashboard=False, _temp_dir=folder)


def on_loopback() -> contextlib.AbstractContextManager[None]:
    """Keep Ray from swapping 127.0.0.1 for the outward address. It read its variable for that on import."""
    return _switched_off("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", _PRIVATE_RAY)


@contextlib.contextmanager
def with_token() -> Iterator[None]:
    """Have Ray ask for its token, unless the user has chosen. Its older releases do not by default."""
    if _AUTH_VARIABLE in os.environ:
        yield
        return
    reload_settings = _find("ray._raylet:Config.initialize", _PRIVATE_RAY)  # Ray read them on import
    os.environ[_AUTH_VARIABLE] = "token"
    reload_settings("")
    try:
        yield
    finally:
        os.environ.pop(_AUTH_VARIABLE, None)
        reload_settings("")


@contextlib.contextmanager
def without_ray_messages() -> Iterator[None]:
    """Hide Ray's own view of a dead worker or node, which it prints whatever `log_to_driver` says."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(UnsupportedRay):  # the messages do no harm
            stack.enter_context(_switched_off("ray._private.worker", "_worker_logs_enabled", "keep quiet"))
        yield


def draining_node_ids() -> set[str]:
    """Return the nodes that Ray is about to take away. If Ray cannot tell, warn once and return none."""
    try:
        draining = _find("ray._private.state:state.get_draining_nodes", "save before a node is drained")
    except UnsupportedRay as error:
        _warn_once(str(error))
        return set()
    return set(draining())


def autoscaler_limits() -> dict[str, float]:
    """Return the most of each resource that an autoscaler may provide, or nothing if there is none."""
    limits = _find(
        "ray._private.state:state.get_max_resources_from_cluster_config",
        "tell whether an autoscaler may add what the cluster lacks",
    )
    return dict(limits() or {})


def drop_idle_callbacks(trainer: Any, *, reads_data: bool) -> None:
    """Keep Ray Train from starting processes that this job has no use for. It only saves time."""
    try:
        dashboard_url = _find("ray._private.services:get_webui_url_from_internal_kv", "start sooner")
        create_callbacks = trainer._create_default_callbacks
    except (UnsupportedRay, AttributeError):
        return
    idle = set()
    if not dashboard_url():  # the cleaner asks the dashboard, and without one only delays the end
        idle.add("PlacementGroupCleanerCallback")
    if not reads_data:
        idle.add("DatasetsCallback")

    def create_needed_callbacks() -> list[Any]:
        return [callback for callback in create_callbacks() if type(callback).__name__ not in idle]

    trainer._create_default_callbacks = create_needed_callbacks


def _find(name: str, purpose: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise UnsupportedRay(
            f"Ray {ray.__version__} has no {name.replace(':', '.')}, which the guard needs to {purpose}. "
            f"Install a newer training-guard, or Ray {NEWEST_TESTED}."
        ) from None


@contextlib.contextmanager
def _switched_off(module_name: str, flag: str, purpose: str) -> Iterator[None]:
    previous = _find(f"{module_name}:{flag}", purpose)
    module = pkgutil.resolve_name(module_name)
    setattr(module, flag, False)
    try:
        yield
    finally:
        setattr(module, flag, previous)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
