"""What it takes to watch a training loop from outside."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_pass() -> int | None:
    """Return the number of the running backward pass, or None in one that runs inside another.

    Reentrant checkpointing starts such an inner pass from the `backward` of an autograd function.
    """
    apply = BackwardCFunction.apply
    # `traceback.walk_stack` works out each line's number, which a hook of every pass would pay for.
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        # The globals go first, since each read of `f_code` calls the audit hooks.
        if frame.f_globals is apply.__globals__ and frame.f_code is apply.__code__:
            return None
        frame = frame.f_back
    return torch._C._current_graph_task_id()


def has_gradient_hooks(weight: torch.Tensor) -> bool:
    """Tell whether something is called once this weight's gradient is complete."""
    return bool(getattr(weight, "_post_accumulate_grad_hooks", None))


def has_uneven_inputs(ddp: Any) -> bool:
    """Inside `Join`, a rank that runs out of data stands in for DDP's collectives, and for no others."""
    return bool(ddp._join_config.enable)


@contextmanager
def unseen_by_autograd(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Writes inside do not break a graph that the script still holds."""
    with ExitStack() as stack:
        for tensor in tensors:
            stack.enter_context(torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor))
        yield
