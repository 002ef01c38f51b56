"""The HTTP port: /metrics for Prometheus and /healthz for probes."""

import asyncio
import socket
import threading
from collections.abc import Callable, Iterable
from socketserver import ThreadingMixIn
from typing import Any, TypeVar
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from guard.coordinator.metrics import Metrics
from guard.errors import GuardError
from guard.wire.endpoint import join_address, split_address

T = TypeVar("T")

_PATIENCE_SECONDS = 10.0


class _QuietHandler(WSGIRequestHandler):
    timeout = _PATIENCE_SECONDS

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing: a line for every scrape would bury the training log."""


class _HttpServer(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _QuietHandler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up or stalls is not worth a traceback."""


class Exporter(Collector):
    def __init__(self, listen: str, metrics: Metrics) -> None:
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        ProcessCollector(registry=registry)
        self._scrape = make_wsgi_app(registry)
        host, port = split_address(listen)
        try:
            self._http = _HttpServer(host, port)
        except OSError as error:
            raise GuardError(f"cannot serve metrics on {listen}: {error.strerror}") from None
        self.address = join_address(host, self._http.server_port)
        self._http.set_app(self._answer)
        threading.Thread(
            target=self._http.serve_forever, args=(0.1,), name="guard-metrics", daemon=True
        ).start()

    def collect(self) -> list[Metric]:
        return self._on_the_loop(self._metrics.collect)

    def close(self) -> None:
        self._http.shutdown()
        self._http.server_close()

    def _answer(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] != "/healthz":
            page: Iterable[bytes] = self._scrape(environ, start_response)
            return page
        self._on_the_loop(lambda: None)  # a stuck loop is what the probe is there to find
        start_response("200 OK", [("Content-Type", "text/plain")])
        return [b"ok\n"]

    def _on_the_loop(self, work: Callable[[], T]) -> T:
        async def run() -> T:
            return work()

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result(_PATIENCE_SECONDS)
