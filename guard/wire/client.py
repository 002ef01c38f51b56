"""Blocking calls to a coordinator, in records and the guard's own errors."""

import random
import threading
import time
from collections.abc import Callable
from typing import Protocol, Self

import grpc

from guard.errors import CoordinatorUnavailable
from guard.wire import codec, limits
from guard.wire.endpoint import PINNED_NAME, PLAINTEXT_VARIABLE, Endpoint
from guard.wire.methods import Method, Refused, Reply, Request, error_of

_OPTIONS = [
    ("grpc.max_receive_message_length", limits.REPLY_BYTES),
    # gRPC adds jitter to these. Its own ceiling, two minutes, would outlast a decision's timeout.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # Pings during a call find a connection whose other end vanished with its host.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.dns_min_time_between_resolutions_ms", 2000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
]
_ENTROPY = random.SystemRandom()  # the global generator belongs to the training job


def jittered(seconds: float) -> float:
    return seconds * _ENTROPY.uniform(0.75, 1.0)


class InProcess(Protocol):
    """A coordinator in the caller's own process. Going round by gRPC would take the job's CPU time."""

    def answer(self, method: str, request: bytes, timeout: float) -> bytes:
        """Return the encoded reply. Raises a `Refused` or `CoordinatorUnavailable`."""

    def on_operator(self, listener: Callable[[], None]) -> None:
        """Have this called whenever an operator places an order or asks for the status."""


class Client:
    """A gRPC channel to one coordinator. With `in_process`, the channel never connects."""

    def __init__(self, endpoint: Endpoint, in_process: InProcess | None = None) -> None:
        self.address = endpoint.address
        self._in_process = in_process
        self._closed = threading.Event()
        self._exposes_token = endpoint.exposes_token
        self._metadata = (("authorization", f"Bearer {endpoint.token}"),) if endpoint.token else ()
        if endpoint.ca:
            credentials = grpc.ssl_channel_credentials(endpoint.ca.encode())
            naming = [("grpc.ssl_target_name_override", PINNED_NAME)] if endpoint.is_pinned else []
            self._channel = grpc.secure_channel(self.address, credentials, [*_OPTIONS, *naming])
        else:
            self._channel = grpc.insecure_channel(self.address, _OPTIONS)

    def call(self, method: Method[Request, Reply], request: Request, timeout: float) -> Reply:
        """Call once. Raises a `Refused` or `CoordinatorUnavailable`."""
        if self._in_process is not None:
            reply = self._in_process.answer(method.name, codec.encode(request), timeout)
            return codec.decode(method.reply, reply)
        if self._exposes_token:
            raise Refused(
                f"the token would reach {self.address} unencrypted, so it is not sent: set GUARD_TLS_CA to "
                f"the coordinator's certificate, or {PLAINTEXT_VARIABLE}=1 if the network is encrypted"
            )
        data = codec.encode(request)
        try:
            stub: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(method.path)
            reply = stub(data, timeout, self._metadata)
        except grpc.RpcError as error:
            raise error_of(error.code(), error.details(), self.address) from None
        except ValueError:
            raise CoordinatorUnavailable(f"the connection to {self.address} is closed") from None
        return codec.decode(method.reply, reply)

    def call_with_retries(self, method: Method[Request, Reply], request: Request, deadline: float) -> Reply:
        """Try until the deadline, on the monotonic clock."""
        pause = 0.02
        while True:
            try:
                return self.call(method, request, max(deadline - time.monotonic(), 0.05))
            except CoordinatorUnavailable:
                left = deadline - time.monotonic()
                if left <= 0 or self._closed.wait(min(jittered(pause), left)):
                    raise
            pause = min(2 * pause, 0.5)

    def close(self) -> None:
        self._closed.set()
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
