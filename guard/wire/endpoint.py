"""Where a coordinator is, and the credentials to reach it with."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from guard.errors import UsageError
from guard.system.paths import user_path
from guard.wire.methods import Role

PLAINTEXT_VARIABLE = "GUARD_ALLOW_PLAINTEXT"
PINNED_NAME = "coordinator.training-guard.invalid"
"""The name in a certificate that `guard serve` made for itself, not knowing what clients will call it."""
_ADDRESS = re.compile(r"(\[[\w:.%]+\]|[\w.-]*):(\d{1,5})", re.ASCII)


def split_address(address: str) -> tuple[str, int]:
    """Return the host, without an IPv6 address's brackets, and the port."""
    match = _ADDRESS.fullmatch(address.strip())
    if not match or int(match[2]) > 65535:
        raise UsageError(f"bad address {address!r:.100}: write HOST:PORT, such as 127.0.0.1:7450")
    return match[1].strip("[]") or "0.0.0.0", int(match[2])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = as_ip(host)
    return address.is_loopback if address else host.lower() == "localhost"


def token_from(variable: str) -> str | None:
    token = os.environ.get(variable, "").strip()  # a secret read from a file often ends in a newline
    if not (token.isascii() and token.isprintable()):
        raise UsageError(f"{variable} may hold printable ASCII characters only")
    return token or None


def read_pem(path: Path) -> str:
    try:
        text = user_path(path).read_text(errors="replace")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if "-----BEGIN" not in text:
        raise UsageError(f"{path} is not a PEM file")
    return text


@dataclass(frozen=True)
class Endpoint:
    """A coordinator's address, with the token and the certificates for it."""

    address: str
    token: str | None = field(default=None, repr=False)
    ca: str | None = field(default=None, repr=False)
    """The PEM certificates to trust. Without them the connection is not encrypted."""

    @property
    def exposes_token(self) -> bool:
        """Whether a call would send the token over a network in the clear, with no leave from the user."""
        if not self.token or self.ca or os.environ.get(PLAINTEXT_VARIABLE) == "1":
            return False
        return not is_loopback(split_address(self.address)[0])

    @property
    def is_pinned(self) -> bool:
        """Whether `ca` is a server's own certificate, which proves that server under any host name."""
        if not self.ca:
            return False
        from cryptography import x509  # slow to import, and most jobs use no TLS

        try:
            certificate = x509.load_pem_x509_certificate(self.ca.encode())
        except ValueError:
            return False
        return certificate.subject.rfc4514_string() == f"CN={PINNED_NAME}"

    @classmethod
    def from_environment(cls, address: str, role: Role = "agent") -> Self:
        token = token_from("GUARD_OPERATOR_TOKEN") if role == "operator" else None
        ca = os.environ.get("GUARD_TLS_CA", "")
        if ca and "-----BEGIN" not in ca:
            ca = read_pem(Path(ca))
        return cls(join_address(*split_address(address)), token or token_from("GUARD_TOKEN"), ca or None)
