"""fastai's optimizers, which are no `torch.optim.Optimizer`, and its search for a learning rate."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch

from guard_agents.frontends.unedited import hooks
from guard_agents.model.stand_in import StandIn

_SWITCHES = ("force_train", "do_wd")
"""The entries of a weight's state that a `Learner` sets, and that no update has learnt."""


class FastaiOptimizer(StandIn):
    """It shares the optimizer's state, but does not keep the optimizer alive."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(f"fastai's {type(optimizer).__name__}")
        self.lookahead: Callable[[], Any] = lambda: None
        """Returns the `Lookahead` around the optimizer, as `ranger` has one."""
        self.follow(optimizer)

    def follow(self, optimizer: Any) -> None:
        """A load gives the optimizer other dicts, and a schedule other rates."""
        pairs = zip(optimizer.param_lists, optimizer.hypers, strict=True)
        self.param_groups = [{"params": list(weights), "lr": hypers.get("lr")} for weights, hypers in pairs]
        self.state = optimizer.state

    def reset_state(self, weights: Iterable[torch.Tensor]) -> None:
        for weight in weights:
            if (slots := self.state.get(weight)) is not None:
                self.state[weight] = {name: slots[name] for name in _SWITCHES if name in slots}

    def after_rollback(self) -> None:
        if (lookahead := self.lookahead()) is not None:
            lookahead._copy_weights()


_stand_ins: weakref.WeakKeyDictionary[Any, FastaiOptimizer] = weakref.WeakKeyDictionary()


def install(module: ModuleType) -> None:
    hooks.wrap(module.Optimizer, "__init__", _make)
    hooks.wrap(module.Optimizer, "step", _step)
    hooks.wrap(module.Optimizer, "zero_grad", _zero_grad)
    hooks.wrap(module.Lookahead, "step", _look_ahead)


def install_search(module: ModuleType) -> None:
    hooks.wrap(module.Learner, "lr_find", hooks.leave_search_alone)


def _make(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if script := hooks.active_script():
        with script.harmless():
            script.expect(_stand_in_for(optimizer))


def _stand_in_for(optimizer: Any) -> FastaiOptimizer:
    if optimizer not in _stand_ins:
        _stand_ins[optimizer] = FastaiOptimizer(optimizer)
    return _stand_ins[optimizer]


def _step(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    script = hooks.active_script()
    stand_in = None
    if script is not None:
        with script.harmless():
            found = _stand_in_for(optimizer)
            found.follow(optimizer)
            stand_in = found
    if script is None or stand_in is None:
        return original(optimizer, *args, **kwargs)
    script.begin_turn(stand_in)
    result = None
    if not stand_in.is_left_out:
        with ExitStack() as rates:
            for hypers, group in zip(optimizer.hypers, stand_in.param_groups, strict=True):
                if group["lr"] is not hypers.get("lr"):
                    rates.callback(hypers.update, lr=hypers["lr"])
                    hypers["lr"] = group["lr"]
            result = original(optimizer, *args, **kwargs)
    script.end_turn(stand_in)
    return result


def _look_ahead(original: Any, lookahead: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (stand_in := _stand_ins.get(lookahead.opt)) is not None:
        stand_in.lookahead = weakref.ref(lookahead)
    return original(lookahead, *args, **kwargs)


def _zero_grad(original: Any, optimizer: Any) -> None:
    """After an overflow fastai leaves out the update, and that loss belongs to no step."""
    original(optimizer)
    if script := hooks.active_script():
        script.drop_unused_losses()
