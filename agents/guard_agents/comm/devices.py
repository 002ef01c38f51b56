"""This worker's device, and its place in the default process group."""

import functools
import multiprocessing
import os
import sys

import torch
import torch.distributed as dist

from guard.errors import UsageError
from guard.exec.slurm import Task, place
from guard.runs.assignment import Assignment
from guard.system.device_errors import GpuUnavailable

_ROLL_CALL_SECONDS = 300.0
"""The tasks come to it only after their imports, and perhaps after loading a model."""


def join_process_group(*, with_slurm_tasks: bool = False) -> None:
    """Join the other workers that torchrun or `guard run` started, unless the script already has.

    Slurm's tasks may as well be a sweep, so they are joined only for a script that asks for DDP.
    """
    if not dist.is_available() or dist.is_initialized():
        return
    assignment = Assignment.from_environment()
    if with_slurm_tasks and "RANK" not in os.environ and (assignment is None or assignment.task is None):
        os.environ.update(_ranks_from_slurm())
    is_inferred = assignment and assignment.has_slurm_ranks and "TORCHELASTIC_RUN_ID" not in os.environ
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or (is_inferred and not with_slurm_tasks):
        return
    if "RANK" not in os.environ and "SLURM_JOB_ID" in os.environ:  # the sbatch file exports the size to all
        return
    device = local_device()
    shares_gpu = assignment is not None and 0 < (assignment.gpus or 0) < 1  # which NCCL refuses
    dist.init_process_group("gloo" if shares_gpu else dist.get_default_backend_for_device(device))


@functools.cache
def _ranks_from_slurm() -> dict[str, str]:
    task = None if multiprocessing.parent_process() else Task.from_environment()  # a pool's worker is no rank
    return place(task, sys.argv, None, _ROLL_CALL_SECONDS).variables if task else {}


def local_device() -> torch.device:
    """This worker's accelerator, made current, or the CPU. One that was given GPUs never gets the CPU."""
    assignment = Assignment.from_environment()
    gpus, index = (assignment.gpus, assignment.device_index) if assignment else (None, None)
    kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if kind is None and gpus:
        raise _no_gpu_error()
    if kind is None or (kind.type == "cuda" and gpus == 0):  # Ray does not hide other jobs' GPUs
        return torch.device("cpu")
    if index is None and "LOCAL_RANK" in os.environ:
        index = int(os.environ["LOCAL_RANK"])
    # Any device but the first is current only because the script chose it.
    if index is not None and kind.type != "mps" and torch.accelerator.current_device_index() == 0:
        torch.accelerator.set_device_index(index % torch.accelerator.device_count())
    return torch.device(kind.type, torch.accelerator.current_device_index())


def _no_gpu_error() -> Exception:
    problem = f"this worker was given a GPU, but torch {torch.__version__}"
    if not (torch.backends.cuda.is_built() or torch.version.xpu):
        return UsageError(
            f"{problem} is built without GPU support: install a GPU build, "
            "or ask for no GPUs (--gpus-per-worker 0, or use_gpu=False)"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return GpuUnavailable(f"{problem} sees none (CUDA_VISIBLE_DEVICES={visible}): check the host's driver")
