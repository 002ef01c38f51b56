"""A coordinator on a background thread of rank 0 or of the launcher."""

import asyncio
import atexit
import logging
import os
import threading
from collections.abc import Coroutine
from functools import cache
from pathlib import Path
from typing import Any, Self

from guard.coordinator.access import Access
from guard.coordinator.server import Server, ServerOptions
from guard.wire import discovery
from guard.wire.endpoint import Endpoint, join_address
from guard.wire.messages import RegisterRequest

log = logging.getLogger(__name__)


class EmbeddedCoordinator:
    """Serves whichever runs register, on a free port, with its journal and its address file in `dir`.

    With no `host` it listens on loopback and is open to this machine. With one, it generates tokens and a
    certificate, and workers need `environment`. With `follow_run`, `dir` is only a scratch folder: the
    journal goes to the folder of the first run that registers, if this machine sees it.
    """

    def __init__(
        self, dir: Path, *, metrics: str | None = None, host: str | None = None, follow_run: bool = False
    ) -> None:
        self._dir = Path(dir).absolute()
        self._announced = [self._dir]
        access = Access.generate(host) if host else Access()
        if host and access.certificate is None:
            log.warning("openssl is missing or too old, so the coordinator's traffic is not encrypted")
        listen = join_address(host or "127.0.0.1", 0)
        webhook = os.environ.get("GUARD_WEBHOOK")
        self._server = Server(ServerOptions(self._dir, listen, metrics, access, webhook, embedded=True))
        _wait_for(self._server.__aenter__())
        self._pid: int | None = os.getpid()
        atexit.register(self.close)
        self.address = self._server.address
        self.metrics_address = self._server.metrics_address
        ca = access.certificate.chain if access.certificate else None
        self.endpoint = Endpoint(self.address, access.agent_token, ca)
        """For a `Supervisor` in this process."""
        self._for_operators = Endpoint(self.address, access.operator_token, ca)
        discovery.announce(self._dir, self._for_operators)
        if follow_run:
            self._server.service.before_register = self._move_to_run_folder

    def _move_to_run_folder(self, request: RegisterRequest) -> None:
        coordinator = self._server.coordinator
        folder = Path(request.folder) if request.folder and "://" not in request.folder else None
        if folder and folder.is_dir() and not coordinator.runs and not folder.samefile(self._dir):
            coordinator.journal.open(folder)
            self._announced.append(folder)
            discovery.announce(folder, self._for_operators)

    @property
    def environment(self) -> dict[str, str]:
        """What workers need to reach this coordinator. It holds a secret."""
        return {
            "GUARD_ADDRESS": self.address,
            "GUARD_TOKEN": self.endpoint.token or "",
            "GUARD_TLS_CA": self.endpoint.ca or "",
            "GUARD_COORDINATOR_DIR": str(self._dir),
        }

    def close(self) -> None:
        if self._pid != os.getpid():  # closed already, or a forked child
            return
        self._pid = None
        atexit.unregister(self.close)
        for folder in self._announced:
            discovery.withdraw(folder)
        _wait_for(self._server.__aexit__())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_starting = threading.Lock()


def _wait_for(work: Coroutine[Any, Any, object]) -> None:
    with _starting:
        loop = _loop_of(os.getpid())
    asyncio.run_coroutine_threadsafe(work, loop).result()


@cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    """One for the whole process: grpc.aio logs errors when loops on several threads share its poller."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="guard-coordinator", daemon=True).start()
    return loop
