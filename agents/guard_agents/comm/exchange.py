"""Collectives over JSON values. torch's own `all_gather_object` would unpickle what peers send."""

import json
from typing import Any

import torch
import torch.distributed as dist

from guard.errors import CheckpointError
from guard_agents.comm.waits import Waiter


class CheckpointUnreachable(CheckpointError):
    """Storage, a peer or memory failed. This says nothing against the checkpoint."""


def gather_json(value: Any, group: dist.ProcessGroup | None, waiter: Waiter | None = None) -> list[Any]:
    """Every rank's `value`, in rank order, on a gloo group. None stands for a lone process."""
    payload = bytearray(json.dumps(value, separators=(",", ":")).encode())
    if group is None:
        return [json.loads(payload)]
    waiter = waiter or Waiter()
    sizes = [int(size) for size in _gather(torch.tensor([len(payload)], device="cpu"), group, waiter)]
    padded = torch.frombuffer(payload.ljust(max(sizes)), dtype=torch.uint8)
    return [json.loads(part.numpy().tobytes()) for part in _gather(padded, group, waiter)]


def _gather(tensor: torch.Tensor, group: dist.ProcessGroup, waiter: Waiter) -> list[torch.Tensor]:
    parts = [torch.empty_like(tensor, device="cpu") for _ in range(group.size())]
    waiter.for_collective(dist.all_gather(parts, tensor, group=group, async_op=True))
    return parts
