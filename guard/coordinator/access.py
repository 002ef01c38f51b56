"""Who may call the coordinator, and over what."""

import hmac
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Self

from guard.wire.endpoint import as_ip
from guard.wire.methods import BadToken, Role, WrongRole


@dataclass(frozen=True)
class Certificate:
    """A server's TLS certificates and private key, as PEM text."""

    chain: str
    key: str = field(repr=False)


@dataclass(frozen=True)
class Access:
    """With no token, the server's own account has both roles. With one token, its holders have."""

    agent_token: str | None = field(default=None, repr=False)
    operator_token: str | None = field(default=None, repr=False)
    certificate: Certificate | None = None
    allows_anonymous: bool = False
    """With no token, anyone who can connect has both roles."""

    @property
    def goes_by_account(self) -> bool:
        return not (self.agent_token or self.operator_token or self.allows_anonymous)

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


def self_signed(host: str, common_name: str = "guard") -> Certificate:
    # These are slow to import, and a coordinator that listens on loopback needs no certificate.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
    address = as_ip(host)
    name = x509.IPAddress(address) if address else x509.DNSName(host)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # a worker's clock may be behind
        .not_valid_after(now + timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName([name]), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Certificate(certificate.public_bytes(pem).decode(), secret.decode())
