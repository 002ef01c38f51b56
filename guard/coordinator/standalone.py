"""A coordinator as a process of its own."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import ssl
from pathlib import Path

from guard.coordinator.access import Access, Certificate, is_loopback
from guard.coordinator.journal import Journal
from guard.coordinator.server import Server, ServerOptions
from guard.errors import UsageError
from guard.wire import discovery
from guard.wire.endpoint import Endpoint, read_pem, split_address, token_from

log = logging.getLogger(__name__)


def access_for(listen: str, cert: Path | None, key: Path | None, allow_anonymous: bool) -> Access:
    access = Access(token_from("GUARD_TOKEN"), token_from("GUARD_OPERATOR_TOKEN"), _certificate(cert, key))
    is_open = not (access.agent_token or access.operator_token)
    if is_open and not allow_anonymous and not is_loopback(split_address(listen)[0]):
        raise UsageError(
            f"anyone who can reach {listen} could stop your runs: "
            "set a token in GUARD_TOKEN and GUARD_OPERATOR_TOKEN, or pass --allow-anonymous"
        )
    return access


def _certificate(cert: Path | None, key: Path | None) -> Certificate | None:
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise UsageError("--tls-cert and --tls-key go together")
    certificate = Certificate(read_pem(cert), read_pem(key))
    try:  # gRPC would only say that it cannot bind
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert.expanduser(), key.expanduser(), "")
    except OSError:
        raise UsageError(f"{key} is not the unencrypted key of the certificate {cert}") from None
    return certificate


def serve(dir: Path, listen: str, metrics: str | None, access: Access) -> None:
    """Until SIGTERM or SIGINT."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    _allow_a_socket_per_agent()
    if str(dir).partition("/")[0].endswith(":"):
        raise UsageError("the journal needs a folder on a file system, not a URL")
    options = ServerOptions(listen, metrics, access, os.environ.get("GUARD_WEBHOOK"))
    asyncio.run(_serve(dir.expanduser(), options))


async def _serve(dir: Path, options: ServerOptions) -> None:
    stop, access = asyncio.Event(), options.access
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with Server(Journal(dir), options) as server:
        ca = access.certificate.chain if access.certificate else None
        discovery.announce(dir, Endpoint(server.address, ca=ca))
        if bool(access.agent_token) != bool(access.operator_token):
            log.warning("only one token is set, so it has the rights of agents and of operators")
        if server.metrics_address:
            log.info("metrics on http://%s/metrics", server.metrics_address)
        log.info("listening on %s (%s), journal in %s", server.address, "TLS" if ca else "no TLS", dir)
        await stop.wait()
        discovery.withdraw(dir)


def _allow_a_socket_per_agent() -> None:
    _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))
