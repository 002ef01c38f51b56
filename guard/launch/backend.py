"""The Ray Train backend of a guarded job. It leaves the process group to the worker, and catches SIGTERM."""

import contextlib
import signal
from collections.abc import Callable
from typing import Any

from ray.exceptions import RayError
from ray.train.backend import Backend, BackendConfig

from guard.launch.mailbox import Mailbox
from guard.launch.messages import Ending, Release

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
    """Runs in Ray Train's controller. It shares a node's GPUs among its workers, and lets them save."""

    share_cuda_visible_devices = True  # NCCL needs it, and LOCAL_RANK then picks the device

    def on_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
        worker_group.execute(_catch_sigterm)  # on the main thread, which the training function never has

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        """Wait for the launcher: Ray Train ends all workers once one has died, while others may be saving."""
        with contextlib.suppress(RayError):
            backend_config.mailbox.post(Ending())
            for order in backend_config.mailbox.orders():
                if isinstance(order, Release):
                    return


class GuardBackendConfig(BackendConfig):
    """Selects the guard's backend in place of Ray's `TorchConfig`."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox = mailbox

    @property
    def backend_cls(self) -> type[Backend]:
        return _GuardBackend
