"""A coordinator as a process of its own."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import ssl
from pathlib import Path

from guard.coordinator.access import Access, Certificate, self_signed
from guard.coordinator.journal import Journal
from guard.coordinator.server import Server, ServerOptions
from guard.errors import UsageError
from guard.wire import discovery
from guard.wire.endpoint import PINNED_NAME, Endpoint, is_loopback, read_pem, split_address, token_from

log = logging.getLogger(__name__)

CERTIFICATE_FILE = "coordinator.crt"
_KEY_FILE = "coordinator.key"


def access_for(
    dir: Path,
    listen: str,
    cert: Path | None = None,
    key: Path | None = None,
    *,
    allow_anonymous: bool = False,
    allow_plaintext: bool = False,
) -> Access:
    """Beyond loopback it takes a token, and TLS for that token, unless the options waive them."""
    if str(dir).partition("/")[0].endswith(":"):
        raise UsageError("the journal needs a folder on a file system, not a URL")
    agent_token = token_from("GUARD_TOKEN")
    operator_token = token_from("GUARD_OPERATOR_TOKEN")
    has_token = bool(agent_token or operator_token)
    certificate = _certificate(cert, key)
    if not is_loopback(split_address(listen)[0]):
        if not has_token and not allow_anonymous:
            raise UsageError(
                f"anyone who can reach {listen} could stop your runs: "
                "set a token in GUARD_TOKEN and GUARD_OPERATOR_TOKEN, or pass --allow-anonymous"
            )
        if has_token and certificate is None and not allow_plaintext:
            certificate = _own_certificate(dir)
    return Access(agent_token, operator_token, certificate, allow_anonymous)


def _own_certificate(dir: Path) -> Certificate | None:
    """Makes one at the first start, and keeps it so that clients go on trusting the server."""
    cert = dir / CERTIFICATE_FILE
    key = dir / _KEY_FILE
    try:
        if not cert.exists():
            made = self_signed(PINNED_NAME, common_name=PINNED_NAME)
            dir.mkdir(parents=True, exist_ok=True)
            key.unlink(missing_ok=True)
            key.touch(0o600, exist_ok=False)
            key.write_text(made.key)
            cert.write_text(made.chain)
    except OSError as error:
        raise UsageError(f"cannot keep a TLS certificate in {dir}: {error.strerror}") from None
    return _certificate(cert, key)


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
    """Serve until SIGTERM or SIGINT."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    _allow_a_socket_per_agent()
    options = ServerOptions(listen, metrics, access, os.environ.get("GUARD_WEBHOOK"))
    asyncio.run(_serve(dir.expanduser(), options))


async def _serve(dir: Path, options: ServerOptions) -> None:
    stop = asyncio.Event()
    access = options.access
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with Server(Journal(dir), options) as server:
        ca = access.certificate.chain if access.certificate else None
        endpoint = Endpoint(server.address, ca=ca)
        discovery.announce(dir, endpoint)
        if endpoint.is_pinned:
            log.info("clients need a copy of %s, and its path in GUARD_TLS_CA", dir / CERTIFICATE_FILE)
        if bool(access.agent_token) != bool(access.operator_token):
            log.warning("only one token is set, so it has the rights of agents and of operators")
        if server.metrics_address:
            log.info("metrics on http://%s/metrics", server.metrics_address)
        log.info("listening on %s (%s), journal in %s", server.address, "TLS" if ca else "no TLS", dir)
        await stop.wait()
        discovery.withdraw(dir, endpoint)


def _allow_a_socket_per_agent() -> None:
    _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))
