"""Does for a Ray Train worker what torchrun's agent does: hosts the store and sets the variables."""

import contextlib
import ipaddress
import socket
import sys
from functools import partial
from pathlib import Path

import ray
import ray.train

from guard.launch.messages import Ready, Start
from guard.launch.sealing import Recipient
from guard.launch.spare_client import service_name
from guard.runs.assignment import ASSIGNMENT_VARIABLE
from guard.system.gpu_health import watch_gpus

_BACKLOG = 4096


class Rendezvous:
    """One attempt's meeting point, as one worker sees it."""

    def __init__(self) -> None:
        self._context = ray.train.get_context()
        self._ip: str = ray.util.get_node_ip_address()
        self.node_id: str = ray.get_runtime_context().get_node_id()
        self.rank: int = self._context.get_world_rank()
        self.local_rank: int = self._context.get_local_rank()
        # Left to itself torch's store listens on every interface, so it is handed a bound socket.
        self._listener: socket.socket | None = None
        if self.rank == 0:
            self._name, self._listener = _listen(self._ip)
        self._store: object = None
        self._recipient = Recipient()
        if ray.get_gpu_ids():
            watch_gpus()

    def ready(self) -> Ready:
        return Ready(
            rank=self.rank,
            node_id=self.node_id,
            node_rank=self._context.get_node_rank(),
            gpus=tuple(map(str, ray.get_gpu_ids())),
            actor=ray.get_runtime_context().current_actor,
            placement_group=ray.util.get_current_placement_group(),
            store=(self._name, self._listener.getsockname()[1]) if self._listener else None,
            python=sys.executable,
            public_key=self._recipient.public_key,
        )

    def serve(self) -> None:
        """On rank 0, start the store. Ranks that come earlier wait in the socket's backlog."""
        if self._listener is None:
            return
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        port = self._listener.getsockname()[1]
        descriptor = self._listener.detach()
        serve = partial(
            TCPStore, self._name, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
        )
        try:
            self._store = serve()
        except NotImplementedError:  # in torch 2.6, only the older server takes a socket
            self._store = serve(use_libuv=False)

    def service(self, start: Start) -> str | None:
        return service_name(start.assignment.job, self.node_id) if start.has_services else None

    def variables(self, start: Start, device_index: int | None) -> dict[str, str]:
        context = self._context
        assignment = start.assignment.replace(
            host=start.hosts[self.rank], device_index=device_index, service=self.service(start)
        )
        variables = {
            "RANK": self.rank,
            "WORLD_SIZE": context.get_world_size(),
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": context.get_local_world_size(),
            "GROUP_RANK": context.get_node_rank(),
            "NODE_RANK": context.get_node_rank(),
            "GROUP_WORLD_SIZE": start.node_count,
            "ROLE_NAME": "default",
            "ROLE_RANK": self.rank,
            "ROLE_WORLD_SIZE": context.get_world_size(),
            "MASTER_ADDR": start.store[0],
            "MASTER_PORT": start.store[1],
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RUN_ID": assignment.job,
            "TORCHELASTIC_RESTART_COUNT": assignment.attempt,
            ASSIGNMENT_VARIABLE: assignment.model_dump_json(),
        }
        if start.sealed_tokens:
            variables["GUARD_TOKEN"] = self._recipient.unseal(start.sealed_tokens[self.rank])
        return start.variables | {name: str(value) for name, value in variables.items()}

    def defaults(self) -> dict[str, str]:
        """Variables that the user's own values win over."""
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        if self._context.get_local_world_size() > 1:
            defaults["OMP_NUM_THREADS"] = "1"
        if ipaddress.ip_address(self._ip).is_loopback:
            interface = "lo0" if sys.platform == "darwin" else "lo"
            defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
        return defaults


def _listen(ip: str) -> tuple[str, socket.socket]:
    """Return the name that leads to the store, and a socket for it."""
    # torch dials 127.0.0.1 as ::ffff:127.0.0.1, and then asks the name server who that is.
    if ipaddress.ip_address(ip).is_loopback:
        with contextlib.suppress(OSError):
            if _hosts_file_has("::1", "localhost"):
                return "localhost", socket.create_server(("::1", 0), family=socket.AF_INET6, backlog=_BACKLOG)
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    return ip, socket.create_server((ip, 0), family=family, backlog=_BACKLOG)


def _hosts_file_has(address: str, name: str) -> bool:
    lines = Path("/etc/hosts").read_text(errors="replace").splitlines()
    return any(
        words[:1] == [address] and name in words for words in (line.split("#")[0].split() for line in lines)
    )
