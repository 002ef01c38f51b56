"""An optimizer's hooks, and a GradScaler's state without a read from the device."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

ScalerState = tuple[torch.Tensor, ...]


def takes_hooks(optimizer: Optimizer) -> bool:
    """False for a wrapper that never calls `Optimizer.__init__`."""
    has_its_own_way = type(optimizer).register_step_pre_hook is not Optimizer.register_step_pre_hook
    return has_its_own_way or hasattr(optimizer, "_optimizer_step_pre_hooks")


def scale_of(scaler: GradScaler) -> torch.Tensor | float:
    return scaler._init_scale if scaler._scale is None else scaler._scale.clone()


def scaler_state(scaler: GradScaler) -> ScalerState:
    """A copy. It is empty before the first loss has been scaled."""
    return tuple(each.clone() for each in (scaler._scale, scaler._growth_tracker) if each is not None)


@contextmanager
def scales_left_on_device(scalers: Iterable[GradScaler]) -> Iterator[None]:
    """Have their `state_dict` give the live tensors in place of the two numbers that it would wait for."""
    with ExitStack() as stack:
        for scaler in scalers:
            for getter, tensor in (("get_scale", "_scale"), ("_get_growth_tracker", "_growth_tracker")):
                if getattr(scaler, tensor, None) is not None and getter not in vars(scaler):
                    vars(scaler)[getter] = partial(getattr, scaler, tensor)
                    stack.callback(vars(scaler).pop, getter)
        yield


def set_scaler_state(scaler: GradScaler, state: ScalerState) -> None:
    copies: Any = [each.clone() for each in state] or (None, None)
    scaler._scale, scaler._growth_tracker = copies


def forget_unscaling(scaler: GradScaler) -> None:
    """Let a step that was cut short begin again."""
    scaler._per_optimizer_states.clear()
