"""Makes CUDA fail to start in every new process of one host."""

import os

from wrapt import register_post_import_hook


def _fail():
    raise RuntimeError("CUDA unknown error - this may be due to an incorrectly set up environment")


host = os.environ.get("SLURMD_NODENAME") or os.environ.get("RAY_CLOUD_INSTANCE_ID")
if host and host == os.environ.get("LOST_GPU_ON"):
    register_post_import_hook(lambda cuda: setattr(cuda, "init", _fail), "torch.cuda")
