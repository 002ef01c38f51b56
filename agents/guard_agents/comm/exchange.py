"""Collectives over JSON values. torch's own `all_gather_object` would unpickle what peers send."""

import json
from typing import Any

import torch
import torch.distributed as dist

from guard.errors import CheckpointError


class CheckpointUnreachable(CheckpointError):
    """Storage, a peer or memory failed. This says nothing against the checkpoint."""


def gather_json(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    """Every rank's `value`, in rank order, on a gloo group. None stands for a lone process."""
    payload = bytearray(json.dumps(value, separators=(",", ":")).encode())
    if group is None:
        return [json.loads(payload)]
    sizes = [int(size) for size in _gather(torch.tensor([len(payload)], device="cpu"), group)]
    padded = torch.frombuffer(payload.ljust(max(sizes)), dtype=torch.uint8)
    return [json.loads(part.numpy().tobytes()) for part in _gather(padded, group)]


def _gather(tensor: torch.Tensor, group: dist.ProcessGroup) -> list[torch.Tensor]:
    parts = [torch.empty_like(tensor, device="cpu") for _ in range(group.size())]
    dist.all_gather(parts, tensor, group=group)
    return parts
