"""Gives `state_dict` and `load_state_dict` to watched objects whose own are missing or will not do."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer


class GeneratorState:
    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"state": self._generator.get_state()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self._generator.set_state(state["state"])


class NestedScheduler:
    """A scheduler whose state holds another one. A copy of that would drive a copy of the optimizer."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def state_dict(self) -> dict[str, Any]:
        state = dict(self._scheduler.state_dict())
        for key, part in live_parts(state).items():
            state[key] = None if isinstance(part, Optimizer) else NestedScheduler(part).state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parts = live_parts(self._scheduler.state_dict())
        for key, part in parts.items():
            if not isinstance(part, Optimizer):
                NestedScheduler(part).load_state_dict(state[key])
        self._scheduler.load_state_dict({**state, **parts})


def live_parts(state: Any) -> dict[str, Any]:
    """The optimizers and schedulers that a `state_dict` holds as objects."""
    return {
        key: value
        for key, value in (state.items() if isinstance(state, Mapping) else ())
        if isinstance(value, Optimizer) or (hasattr(value, "optimizer") and hasattr(value, "load_state_dict"))
    }
