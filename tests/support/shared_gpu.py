"""Lets several NCCL ranks run on a machine with one GPU."""

import os

import torch


def device_of(rank, world_size):
    """Return the index of this rank's GPU. Call this before NCCL starts.

    NCCL refuses two ranks on one GPU of a host. So each claims a host of its own, and they talk over sockets.
    """
    if torch.cuda.device_count() >= world_size:
        return rank
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return 0
