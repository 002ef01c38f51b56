"""`guard.prepare`: from a bare model to one that is ready for this worker."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from guard.config import Precision
from guard.runs.assignment import Assignment
from guard.runs.run_folder import RunFolder
from guard_agents.comm.devices import join_process_group, local_device
from guard_agents.control.record_reader import peek_overrides
from guard_agents.remedies.half_weights import cast_half_weights
from guard_agents.remedies.precision import DTYPES
from guard_agents.tensors.shards import is_sharded


def prepare(model: nn.Module, **ddp_options: Any) -> nn.Module:
    """Join the process group, move the model to this worker's device, and wrap it in DDP if there are others.

    It also applies the run's precision. Calling it is optional: a model that you wrap yourself works too.
    Build the optimizer afterwards. `ddp_options` go to `DistributedDataParallel`.
    """
    join_process_group(with_slurm_tasks=True)
    device = local_device()
    is_parallel = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    if is_parallel or any(map(is_sharded, model.parameters())):
        return model
    model.to(device)
    if precision := _precision_in_force():
        cast_half_weights(model, DTYPES[precision])
    is_trained = any(parameter.requires_grad for parameter in model.parameters())
    if not (is_trained and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return model
    return DistributedDataParallel(
        model, **{"device_ids": None if device.type == "cpu" else [device], **ddp_options}
    )


def _precision_in_force() -> Precision | None:
    """After a restart. Where only the script knows the run's folder, `guard.watch` applies it instead."""
    assignment = Assignment.from_environment()
    if assignment is None or assignment.name is None or assignment.dir is None:
        return None
    return peek_overrides(RunFolder(assignment.dir, assignment.name)).latest.precision
