"""Puts the coordinator behind gRPC: checks the caller, decodes, and answers once the journal is safe."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias

import grpc

from guard.coordinator import stored
from guard.coordinator.access import Access
from guard.coordinator.committer import Committer
from guard.coordinator.core import Coordinator
from guard.coordinator.peers import LocalPeers
from guard.coordinator.status import status
from guard.coordinator.stored import JournalError
from guard.errors import UsageError
from guard.runs.run_folder import DamagedFile
from guard.wire import codec, methods
from guard.wire.messages import (
    History,
    Order,
    OrderRequest,
    OrderState,
    RegisterReply,
    RegisterRequest,
    RunQuery,
    StatusReply,
    SyncReply,
    SyncRequest,
)
from guard.wire.methods import Method, Refused, Reply, Request, Role, UnknownRun, WrongRole

log = logging.getLogger(__name__)

_HEARTBEAT_ON_REQUEST_SECONDS = 0.05

Observer = Callable[[str, grpc.StatusCode, float], None]
Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"


class Failure(NamedTuple):
    """How a call ends that has no reply."""

    code: grpc.StatusCode
    details: str


class _Route(NamedTuple):
    method: Method[Any, Any]
    answer: Callable[[Any], Awaitable[Any]]


class Service:
    """The gRPC handlers of `guard.v1.Coordinator`."""

    def __init__(
        self, coordinator: Coordinator, committer: Committer, access: Access, observe: Observer
    ) -> None:
        self._coordinator = coordinator
        self._committer = committer
        self._access = access
        self._observe = observe
        self.closing = False
        self.peers: LocalPeers | None = None
        """Set once the server has its port."""
        self.before_register: Callable[[RegisterRequest], None] | None = None
        self.ask_for_heartbeat: Callable[[], None] | None = None
        """Set where rank 0 is in this process. It then reports seldom, unless it is asked to."""
        routes = [
            _Route(methods.REGISTER, self._durably(self._register)),
            _Route(methods.SYNC, self._sync),
            _Route(methods.DECIDE, self._durably(coordinator.decide)),
            _Route(methods.SUPERVISE, self._durably(coordinator.supervise)),
            _Route(methods.STATUS, self._status),
            _Route(methods.PLACE_ORDER, self._order),
            _Route(methods.READ_HISTORY, self._history),
        ]
        self._routes = {route.method.name: route for route in routes}

    def handler(self) -> grpc.GenericRpcHandler:
        handlers = {name: self._handler_of(name) for name in self._routes}
        return grpc.method_handlers_generic_handler(methods.SERVICE, handlers)

    async def answer(self, name: str, data: bytes, context: "Context | None" = None) -> bytes | Failure:
        """Answer one call. With no `context` it comes from this process, which needs no admission."""
        method, answer = self._routes[name]
        began = time.perf_counter()
        code = grpc.StatusCode.OK
        try:
            if context is not None:
                self._admit(method.role, context)
            return codec.encode(await answer(codec.decode(method.request, data)))
        except Exception as error:
            code, details = _status_of(error, name)
            return Failure(code, details)
        finally:
            self._observe(name, code, time.perf_counter() - began)

    def _handler_of(self, name: str) -> "grpc.RpcMethodHandler[Any, Any]":
        async def handle(data: bytes, context: Context) -> bytes:
            reply = await self.answer(name, data, context)
            if isinstance(reply, Failure):
                return await context.abort(reply.code, reply.details)
            return reply

        return grpc.unary_unary_rpc_method_handler(handle)

    def _admit(self, role: Role, context: Context) -> None:
        if not self._access.goes_by_account:
            self._access.check(role, dict(context.invocation_metadata() or ()).get("authorization"))
        elif self.peers is None or not self.peers.is_own(context.peer()):
            raise WrongRole("this coordinator has no token, so it answers only the account that started it")

    def _durably(self, answer: Callable[[Request], Reply]) -> Callable[[Request], Awaitable[Reply]]:
        async def answer_durably(request: Request) -> Reply:
            reply = answer(request)
            await self._committer.commit()
            return reply

        return answer_durably

    def _register(self, request: RegisterRequest) -> RegisterReply:
        if self.before_register:
            self.before_register(request)
        return self._coordinator.register(request)

    async def _sync(self, request: SyncRequest) -> SyncReply:
        reply = self._coordinator.sync(request)
        reports = request.steps or request.incidents or request.checkpoints or request.confirmations
        is_confirmed = any(each.confirmations for each in request.relayed)
        # A bare heartbeat need not wait for the disk.
        if reports or is_confirmed or request.decisions or request.outcome or reply.commands:
            await self._committer.commit()
        return reply

    async def _status(self, query: RunQuery) -> StatusReply:
        if self.ask_for_heartbeat:
            self.ask_for_heartbeat()
            await asyncio.sleep(_HEARTBEAT_ON_REQUEST_SECONDS)
        return status(self._coordinator, query)

    async def _order(self, request: OrderRequest) -> Order:
        deadline = time.monotonic() + request.wait
        is_told = False
        while True:
            order = self._coordinator.order(request)
            await self._committer.commit()
            if order.state is OrderState.WAITING and self.ask_for_heartbeat and not is_told:
                self.ask_for_heartbeat()
                is_told = True
            if order.settled or self.closing or time.monotonic() >= deadline:
                return order
            await asyncio.sleep(0.02)

    async def _history(self, query: RunQuery) -> History:
        def read() -> History | None:
            with stored.reading(self._coordinator.journal.path) as reader:
                return reader.history(query) if reader else None

        history = await asyncio.to_thread(read)
        if history:
            return history
        raise UnknownRun(f"the coordinator's journal has no run named {query.name!r:.120}")


def _status_of(error: Exception, method: str) -> tuple[grpc.StatusCode, str]:
    if isinstance(error, Refused):
        return error.code, str(error)
    if isinstance(error, UsageError):
        return grpc.StatusCode.INVALID_ARGUMENT, str(error)
    if isinstance(error, JournalError | DamagedFile):
        return grpc.StatusCode.UNAVAILABLE, str(error)
    log.error("%s failed", method, exc_info=error)
    return grpc.StatusCode.INTERNAL, f"{method} failed with {type(error).__name__}: see the coordinator's log"
