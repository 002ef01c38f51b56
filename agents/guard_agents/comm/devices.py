"""This worker's device, and its place in the default process group."""

import os

import torch
import torch.distributed as dist


def join_process_group() -> None:
    """Join the other workers that torchrun or `guard run` started, unless the script already has."""
    if not dist.is_available() or dist.is_initialized() or int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return
    device = local_device()
    dist.init_process_group(dist.get_default_backend_for_device(device))


def local_device() -> torch.device:
    """This worker's accelerator, made current, or the CPU."""
    if not torch.accelerator.is_available() or (kind := torch.accelerator.current_accelerator()) is None:
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ and kind.type != "mps":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
    return torch.device(kind.type, torch.accelerator.current_device_index())
