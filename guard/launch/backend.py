"""The Ray Train backend of a guarded job. It leaves the process group to the worker, and catches SIGTERM."""

import signal
from collections.abc import Callable
from typing import Any

from ray.train.backend import Backend, BackendConfig

_sigterm_callbacks: list[Callable[[], object]] = []


def on_sigterm(callback: Callable[[], object]) -> None:
    """Call this when the Ray worker gets SIGTERM. It works from any thread."""
    _sigterm_callbacks.append(callback)


def _catch_sigterm() -> None:
    def handle(*_: object) -> None:
        for callback in _sigterm_callbacks:
            callback()

    signal.signal(signal.SIGTERM, handle)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


class _GuardBackend(Backend):
    """Shares a node's GPUs among its workers, and installs their SIGTERM handler."""

    share_cuda_visible_devices = True  # NCCL needs it, and LOCAL_RANK then picks the device

    def on_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
        worker_group.execute(_catch_sigterm)  # on the main thread, which the training function never has


class GuardBackendConfig(BackendConfig):
    """Selects the guard's backend in place of Ray's `TorchConfig`."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _GuardBackend
