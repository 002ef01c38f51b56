"""What the default process group knows about itself."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def default_timeout() -> timedelta | None:
    """As the script gave it to `init_process_group`. None for a back end that does not tell."""
    group: Any = dist.group.WORLD
    options = [getattr(group._get_backend(device), "options", None) for device in group._device_types]
    return max((each._timeout for each in options if each is not None), default=None)


def collectives_started() -> int:
    """On the default group. It is safe to call from any thread."""
    group: Any = dist.group.WORLD
    return int(group._get_sequence_number_for_group())


def pipeline_stage_class() -> type:
    """Of the stages that are built by hand, and of those that the tracer builds."""
    from torch.distributed.pipelining.stage import _PipelineStageBase

    return _PipelineStageBase
