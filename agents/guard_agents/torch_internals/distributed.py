"""What the default process group knows about itself."""

import contextlib
import json
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def new_gloo_group(prefix: str, timeout: timedelta) -> Any:
    """Return a group of all ranks, which exchange their addresses under this prefix in the default store."""
    groups = dist.distributed_c10d._world.pg_map
    default: Any = dist.group.WORLD
    backend, store = groups[default]
    groups[default] = (backend, torch._C._distributed_c10d.PrefixStore(prefix, store))
    try:
        return dist.new_group(backend="gloo", timeout=timeout)
    finally:
        groups[default] = (backend, store)


def default_timeout() -> timedelta | None:
    """As the script gave it to `init_process_group`. None for a back end that does not tell."""
    group: Any = dist.group.WORLD
    options = [getattr(group._get_backend(device), "options", None) for device in group._device_types]
    return max((each._timeout for each in options if each is not None), default=None)


def collectives_started() -> int:
    """On the default group. It is safe to call from any thread."""
    group: Any = dist.group.WORLD
    return int(group._get_sequence_number_for_group())


def collectives_among_all() -> int:
    """Return how many have started on the default group, and on any other that holds every rank."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    whole = [group for group in groups if dist.get_world_size(group) == dist.get_world_size()]
    return sum(int(group._get_sequence_number_for_group()) for group in whole)


def has_nccl_communicator(device: torch.device) -> bool:
    """Whether a collective on the default group would find one, and not have to make it."""
    group: Any = dist.group.WORLD
    if group is None or "nccl" not in dist.get_backend_config():
        return False
    backend = group._get_backend(device)
    if not (hasattr(backend, "_is_initialized") and backend._is_initialized()):
        return False
    # Sends and receives make communicators of their own, for two ranks each.
    return group.bound_device_id is not None or backend._get_sequence_number_for_group() > 0


def unfinished_collective() -> str | None:
    """The oldest, if the flight recorder is on: NCCL's, or in newer releases gloo's. Safe on any thread."""
    for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"):
        with contextlib.suppress(AttributeError, RuntimeError, ValueError, LookupError):
            dump = getattr(torch._C._distributed_c10d, name)(includeCollectives=True, onlyActive=True)
            entry = next(filter(lambda each: not each["retired"], json.loads(dump)["entries"]), None)
            if entry is not None:
                number, group = entry["collective_seq_id"], entry["process_group"][0]
                return f"{entry['profiling_name']}, number {number} of group {group}, {entry['state']}"
    return None


def pipeline_stage_class() -> type:
    """Of the stages that are built by hand, and of those that the tracer builds."""
    from torch.distributed.pipelining.stage import _PipelineStageBase

    return _PipelineStageBase
