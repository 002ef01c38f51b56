"""A coordinator on a background thread of rank 0 or of the launcher."""

import asyncio
import atexit
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

from fsspec.implementations.local import LocalFileSystem

from guard.coordinator.access import Access
from guard.coordinator.journal import Database, Journal
from guard.coordinator.server import Server, ServerOptions
from guard.coordinator.service import Failure
from guard.errors import CoordinatorUnavailable, GuardError
from guard.runs.fence import Fence
from guard.system import deadline
from guard.wire import discovery
from guard.wire.endpoint import Endpoint, join_address
from guard.wire.messages import RegisterRequest
from guard.wire.methods import NameTaken, error_of

log = logging.getLogger(__name__)

T = TypeVar("T")

_START_SECONDS = 20.0
_MOVE_SECONDS = 4.0  # less than rank 0 waits for its registration
_CLOSE_SECONDS = 10.0


class EmbeddedCoordinator:
    """Serves whichever runs register, on a free port, with its journal and its address file in `dir`.

    With no `dir`, or one that cannot hold a journal, it uses a temporary folder. With `follow_run` the
    journal moves on to the folder of the first run that registers, if this machine sees it.

    With no `host` it listens on loopback and answers this account alone. With one, it generates tokens and a
    certificate, and workers need `environment`. It writes no more once `job` has lost the folder's run.
    """

    def __init__(
        self,
        dir: Path | None,
        *,
        metrics: str | None = None,
        host: str | None = None,
        follow_run: bool = False,
        job: str | None = None,
    ) -> None:
        self._job = job
        access = Access.generate(host) if host else Access()
        listen = join_address(host or "127.0.0.1", 0)
        options = ServerOptions(listen, metrics, access, os.environ.get("GUARD_WEBHOOK"), embedded=True)
        database = _open_in_time(Path(dir).absolute(), _START_SECONDS) if dir else None
        self._is_temporary = database is None
        database = database or Database.open(Path(tempfile.mkdtemp(prefix="guard")), embedded=True)
        self._dir = database.path.parent
        self._announced = [self._dir]
        self._journal = Journal(database)
        self._fence_journal()
        self._server = Server(self._journal, options)
        _wait_for(self._server.__aenter__(), _START_SECONDS)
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
        folder = Path(request.folder) if request.folder and "://" not in request.folder else None
        if not folder or self._server.coordinator.runs or not folder.is_dir() or folder.samefile(self._dir):
            return
        database = _open_in_time(folder, _MOVE_SECONDS)
        if database:
            self._journal.move_to(database)
            self._fence_journal()
            self._announced.append(folder)
            discovery.announce(folder, self._for_operators)

    def _fence_journal(self) -> None:
        if self._job is not None:
            fence = Fence(LocalFileSystem(), str(self._journal.path.parent), self._job)
            self._journal.check_fence = fence.check

    @property
    def environment(self) -> dict[str, str]:
        """What workers need to reach this coordinator. It holds a secret."""
        return {
            "GUARD_ADDRESS": self.address,
            "GUARD_TOKEN": self.endpoint.token or "",
            "GUARD_TLS_CA": self.endpoint.ca or "",
            "GUARD_COORDINATOR_DIR": str(self._dir),
        }

    def answer(self, method: str, request: bytes, timeout: float) -> bytes:
        """Answer a call of this process's own, as the server would."""
        if self._pid != os.getpid():
            raise CoordinatorUnavailable(f"the coordinator at {self.address} is closed")
        reply = _wait_for(self._server.service.answer(method, request), timeout)
        if isinstance(reply, Failure):
            raise error_of(reply.code, reply.details, self.address)
        return reply

    def on_operator(self, listener: Callable[[], None]) -> None:
        """Have this called whenever an operator places an order or asks for the status."""
        self._server.service.ask_for_heartbeat = listener

    def close(self) -> None:
        if self._pid != os.getpid():  # closed already, or a forked child
            return
        self._pid = None
        atexit.unregister(self.close)
        try:
            _wait_for(self._stop(), _CLOSE_SECONDS)
        except GuardError as error:
            log.warning("the journal in %s may lack the last reports: %s", self._announced[-1], error)

    async def _stop(self) -> None:
        for folder in self._announced:
            discovery.withdraw(folder, self._for_operators)
        await self._server.__aexit__()
        if self._is_temporary:
            shutil.rmtree(self._dir, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _open_in_time(dir: Path, seconds: float) -> Database | None:
    """Open the folder's journal, or warn and return None. Raises if another coordinator has it."""
    opening = deadline.start(lambda: Database.open(dir, embedded=True))
    try:
        return opening.result(seconds)
    except NameTaken:
        raise
    except TimeoutError:
        opening.add_done_callback(_close_unused)
        log.warning("the journal in %s did not open in %g s; using a temporary one", dir, seconds)
    except GuardError as error:
        log.warning("%s; using a temporary one", error)
    return None


def _close_unused(opening: "Future[Database]") -> None:
    if opening.exception() is None:
        opening.result().close()


_starting = threading.Lock()


def _wait_for(work: Coroutine[Any, Any, T], seconds: float) -> T:
    with _starting:
        loop = _loop_of(os.getpid())
    try:
        return asyncio.run_coroutine_threadsafe(work, loop).result(seconds)
    except TimeoutError:
        raise CoordinatorUnavailable(f"the embedded coordinator did not respond in {seconds:g} s") from None


@cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    """Return the process's one loop: grpc.aio logs errors when several loops share its poller."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="guard-coordinator", daemon=True).start()
    return loop
