"""Encrypts the coordinator's token for one worker, since Ray's own connections are seldom encrypted."""

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_KEY_BYTES = 32
_NONCE = bytes(12)  # each message has a key of its own


class Recipient:
    """A worker's key pair. Only `public_key` leaves its process."""

    def __init__(self) -> None:
        self._key = X25519PrivateKey.generate()
        self.public_key = self._key.public_key().public_bytes_raw()

    def unseal(self, sealed: bytes) -> str:
        cipher = _cipher(self._key, sealed[:_KEY_BYTES])
        return cipher.decrypt(_NONCE, sealed[_KEY_BYTES:], None).decode()


def seal(secret: str, public_key: bytes) -> bytes:
    """Returns what only the `Recipient` with that key can read."""
    key = X25519PrivateKey.generate()
    encrypted = _cipher(key, public_key).encrypt(_NONCE, secret.encode(), None)
    return key.public_key().public_bytes_raw() + encrypted


def _cipher(own_key: X25519PrivateKey, other_key: bytes) -> AESGCM:
    shared = own_key.exchange(X25519PublicKey.from_public_bytes(other_key))
    return AESGCM(HKDF(hashes.SHA256(), _KEY_BYTES, salt=None, info=b"training-guard token").derive(shared))
