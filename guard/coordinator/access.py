"""Who may call the coordinator, and over what."""

import hmac
import ipaddress
import secrets
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from guard.wire.methods import BadToken, Role, WrongRole


@dataclass(frozen=True)
class Certificate:
    chain: str
    key: str = field(repr=False)


@dataclass(frozen=True)
class Access:
    """With no token, anyone who can connect has both roles. With one token, its holders have."""

    agent_token: str | None = field(default=None, repr=False)
    operator_token: str | None = field(default=None, repr=False)
    certificate: Certificate | None = None

    @classmethod
    def generate(cls, host: str) -> Self:
        return cls(secrets.token_urlsafe(32), secrets.token_urlsafe(32), self_signed(host))

    def check(self, role: Role, authorization: str | bytes | None) -> None:
        tokens = {
            "agent": self.agent_token or self.operator_token,
            "operator": self.operator_token or self.agent_token,
        }
        if tokens[role] is None:
            return
        offered = authorization.encode() if isinstance(authorization, str) else authorization or b""
        roles = [
            name for name, token in tokens.items() if hmac.compare_digest(offered, f"Bearer {token}".encode())
        ]
        variable = "GUARD_TOKEN" if role == "agent" else "GUARD_OPERATOR_TOKEN"
        if not roles:
            problem = "refused the token" if offered else "needs a token"
            raise BadToken(f"the coordinator {problem}: set {variable} to its {role} token")
        if role not in roles:
            raise WrongRole(f"this call needs the {role} token, not the {roles[0]} token: set {variable}")


def is_loopback(host: str) -> bool:
    address = _as_ip(host)
    return address.is_loopback if address else host.lower() == "localhost"


def self_signed(host: str) -> Certificate | None:
    """A certificate for the host; None without an `openssl` program, as Python alone cannot make one."""
    openssl = shutil.which("openssl")
    if openssl is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        key = Path(folder, "key.pem")
        request = (
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 3650 -subj /CN=guard"
        )
        name = f"subjectAltName={'IP' if _as_ip(host) else 'DNS'}:{host}"
        made = subprocess.run(
            [openssl, *request.split(), "-addext", name, "-keyout", key],
            capture_output=True,
            text=True,
            check=False,
        )
        return Certificate(made.stdout, key.read_text()) if made.returncode == 0 else None


def _as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
