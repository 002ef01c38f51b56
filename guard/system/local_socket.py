"""Messages between one user's processes on one Linux host, with file descriptors attached."""

import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

_LENGTHS = struct.Struct("!IQ")
_CREDENTIALS = struct.Struct("3i")
_MOST_DESCRIPTORS = 8


class Message(NamedTuple):
    """The receiver owns the descriptors."""

    header: Any
    payload: bytes
    descriptors: list[int]


def listen(name: str) -> socket.socket:
    """The name is no file, so nothing is left behind however the process ends."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{name}")
    listener.listen(socket.SOMAXCONN)
    return listener


def connect(name: str, timeout: float | None) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"\0{name}")
        peer_of(connection)
    except OSError:
        connection.close()
        raise
    connection.settimeout(timeout)
    return connection


def peer_of(connection: socket.socket) -> int:
    """The process at the other end. Anyone can use such a name, so another user's is refused."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(credentials)
    if user != os.geteuid():
        raise PermissionError(f"the process at the other end belongs to user {user}")
    return int(pid)


def send(
    connection: socket.socket, header: Any, payload: bytes = b"", descriptors: Sequence[int] = ()
) -> None:
    text = json.dumps(header).encode()
    frame = _LENGTHS.pack(len(text), len(payload)) + text + payload
    sent = socket.send_fds(connection, [frame[:1]], descriptors) if descriptors else 0
    connection.sendall(frame[sent:], socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> Message:
    """Raises `ConnectionError` at the end, also where that cuts a message short."""
    first, descriptors, _, _ = socket.recv_fds(connection, _LENGTHS.size, _MOST_DESCRIPTORS)
    text, payload = _LENGTHS.unpack(first + _exactly(connection, _LENGTHS.size - len(first)))
    content = _exactly(connection, text + payload)
    return Message(json.loads(content[:text]), content[text:], descriptors)


def _exactly(connection: socket.socket, count: int) -> bytes:
    parts = []
    while count:
        parts.append(connection.recv(count))
        if not parts[-1]:
            raise ConnectionError("the other process has closed the connection")
        count -= len(parts[-1])
    return b"".join(parts)
