"""Collectives over JSON values. torch's own `all_gather_object` would unpickle what peers send."""

import json
from collections.abc import Callable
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


def together(work: Callable[[], Any], group: dist.ProcessGroup | None) -> list[Any]:
    """Every rank's JSON result of `work`. If it fails on any rank, all raise the same error.

    That is CheckpointUnreachable, unless `work` itself raised another CheckpointError.
    """
    cause = None
    try:
        mine = {"result": work()}
    except Exception as error:
        cause = error
        message = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        is_damage = isinstance(error, CheckpointError) and not isinstance(error, CheckpointUnreachable)
        mine = {"error": message, "outage": not is_damage}
    try:
        replies = gather_json(mine, group)
    except RuntimeError as error:
        raise CheckpointUnreachable(f"lost contact with another rank: {error}") from error
    failures = [(reply["outage"], rank) for rank, reply in enumerate(replies) if "error" in reply]
    if not failures:
        return [reply["result"] for reply in replies]
    outage, rank = min(failures)  # damage that one rank saw outweighs another's outage
    message = replies[rank]["error"] + (f" (on rank {rank})" if len(replies) > 1 else "")
    raise (CheckpointUnreachable if outage else CheckpointError)(message) from cause


def _gather(tensor: torch.Tensor, group: dist.ProcessGroup) -> list[torch.Tensor]:
    parts = [torch.empty_like(tensor, device="cpu") for _ in range(group.size())]
    dist.all_gather(parts, tensor, group=group)
    return parts
