"""Asks the operating system whether a loopback connection comes from this process's own account."""

import contextlib
import ipaddress
import os
import socket
import struct
import sys
from typing import NamedTuple
from urllib.parse import unquote

import psutil

from guard.wire.endpoint import split_address

# From linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_ESTABLISHED = 1
_HEADER = struct.Struct("=IHHII")
_QUERY = struct.Struct("=BBxxI")
_ENDS = struct.Struct("!HH16s16s4x8s")
_ANSWER = struct.Struct("=xB62xI")
_ANY_COOKIE = b"\xff" * 8
_ROOT = 0

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


class _End(NamedTuple):
    """One end of a TCP connection."""

    address: _Address
    port: int


class LocalPeers:
    """The callers of a server that listens on loopback."""

    def __init__(self, server_address: str) -> None:
        self._host, self._port = split_address(server_address)
        self._known_pids: set[int] = set()

    def is_own(self, peer: str) -> bool:
        """Return whether `peer`, as gRPC names it, is this account or root. An unknown caller is not.

        The answer is never kept, since another account could connect from the same port a moment later.
        """
        caller = _end_at(*split_address(unquote(peer).partition(":")[2]))
        host = self._host
        if host.lower() == "localhost":
            host = "127.0.0.1" if caller.address.version == 4 else "::1"
        server = _end_at(host, self._port)
        user = _user_by_kernel(caller, server)
        if user is None:
            return self._is_in_own_process(caller, server)
        return user in (os.geteuid(), _ROOT)

    def _is_in_own_process(self, caller: _End, server: _End) -> bool:
        """Search this account's processes, for macOS and for sandboxes with no socket diagnostics."""
        pids = set(psutil.pids())
        self._known_pids &= pids
        for pid in [*self._known_pids, *(pids - self._known_pids)]:
            if (caller, server) in _own_connections(pid):
                self._known_pids.add(pid)
                return True
        return False


def _end_at(host: str, port: int) -> _End:
    address = ipaddress.ip_address(host)
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        return _End(address.ipv4_mapped, port)
    return _End(address, port)


def _user_by_kernel(caller: _End, server: _End) -> int | None:
    """Returns who made the caller's socket, or None if the kernel does not say."""
    if sys.platform != "linux":
        return None
    family = socket.AF_INET if caller.address.version == 4 else socket.AF_INET6
    query = _QUERY.pack(family, socket.IPPROTO_TCP, 1 << _TCP_ESTABLISHED)
    query += _ENDS.pack(caller.port, server.port, caller.address.packed, server.address.packed, _ANY_COOKIE)
    header = _HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.settimeout(1.0)
            kernel.send(header + query)
            answer = kernel.recv(4096)
    except OSError:
        return None
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, user = _ANSWER.unpack_from(answer, _HEADER.size)
    return int(user) if state == _TCP_ESTABLISHED else None  # a closed socket is shown as root's


def _own_connections(pid: int) -> list[tuple[_End, _End]]:
    """Returns nothing for a process of another account."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.uids().effective in (os.geteuid(), _ROOT):
            return [
                (_end_at(*connection.laddr), _end_at(*connection.raddr))
                for connection in process.net_connections("tcp")
                if connection.status == psutil.CONN_ESTABLISHED
            ]
    return []
