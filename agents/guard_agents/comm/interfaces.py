"""Binds the guard's gloo groups to an interface that the other hosts can reach."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch.distributed as dist

from guard_agents.torch_internals.distributed import default_store

_VARIABLE = "GLOO_SOCKET_IFNAME"
_MASTER_KEY = "guard/master"


def reachable_interface() -> str | None:
    """None where gloo's own choice is right: the address that the host's name resolves to.

    Debian resolves that name to loopback, which a job on NCCL never notices. The route to the master then
    tells the interface. The master's own host learns its address from the last rank, which is elsewhere.
    """
    master = _address_of(os.environ.get("MASTER_ADDR"))
    if dist.get_rank() == dist.get_world_size() - 1:
        default_store().set(_MASTER_KEY, master or "")
    if _VARIABLE in os.environ or _address_of(socket.gethostname()):
        return None
    master = master or default_store().get(_MASTER_KEY).decode()
    if not master:
        return None
    family = socket.AF_INET6 if ":" in master else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect((master, 1))  # which sends nothing
        own = route.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if own in (each.address for each in addresses)), None)


@contextmanager
def gloo_bound_to(interface: str | None) -> Iterator[None]:
    if interface is None:
        yield
        return
    os.environ[_VARIABLE] = interface
    try:
        yield
    finally:
        del os.environ[_VARIABLE]


def _address_of(host: str | None) -> str | None:
    """None for a name that is unknown, or that stands for loopback."""
    try:
        address = str(socket.getaddrinfo(host, None)[0][4][0]) if host else None
    except OSError:
        return None
    return None if address is None or ipaddress.ip_address(address).is_loopback else address
