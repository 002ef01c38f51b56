"""What `torch.compile` has done in this process, without importing it."""

import sys

import torch
from torch import nn


def has_compiled_code() -> bool:
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(frames.input_codes.seen)


def is_compiled_wrapper(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def is_under_a_transform() -> bool:
    """A dispatch mode or `vmap`. Selective checkpointing counts operations, so none may be added."""
    return bool(torch._C._len_torch_dispatch_stack()) or torch._C._are_functorch_transforms_active()
