"""Leaves out a call of `optimizer.step`, for which torch's hooks have no way.

torch wraps each optimizer class's `step` in a function that runs the hooks. What that function calls is
replaced here, so this also reaches a `step` that a scheduler, a wrapper or `torch.compile` took earlier.
"""

import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

_HOOKED_STEP = Optimizer.profile_hook_step(print).__code__
_TAKES_ORDERS = "_guard_takes_orders"
_HOME = sys.modules[Optimizer.__module__]
_HOOK_TABLES = (
    ("_global_optimizer_pre_hooks", "_optimizer_step_pre_hooks"),
    ("_global_optimizer_post_hooks", "_optimizer_step_post_hooks"),
)
"""The names of the hooks of all optimizers, in `_HOME`, and of one optimizer's own."""


class Order(Enum):
    """What is to become of the call whose pre-hooks are running. Its post-hooks run in either case."""

    LEAVE_OUT = auto()
    MAY_BE_CUT_SHORT = auto()


class CutShort(BaseException):
    """A closure raises this to end a call that has `Order.MAY_BE_CUT_SHORT`, which then returns `result`."""

    def __init__(self, result: Any) -> None:
        super().__init__()
        self.result = result


class Listener(NamedTuple):
    """It is called right around the update, so after all pre-hooks and before all post-hooks."""

    before: Callable[[], None]
    after: Callable[[], None]


_orders: dict[int, Order] = {}
_listeners: dict[int, Listener] = {}


def give_order(optimizer: Optimizer, order: Order) -> None:
    """Call this from a pre-hook, and `withdraw_order` once the call is over."""
    _take_over(optimizer)
    _orders[id(optimizer)] = order


def listen(optimizer: Optimizer, listener: Listener) -> bool:
    """Call this from a pre-hook, as `give_order`. Return whether the listener will hear of the call."""
    if not _take_over(optimizer):
        return False
    _listeners[id(optimizer)] = listener
    return True


def count_step_hooks(optimizer: Optimizer) -> int:
    """Return how many hooks run before and after a `step` of this optimizer, the global ones included."""
    own = vars(optimizer)
    count = 0
    for global_name, own_name in _HOOK_TABLES:
        count += len(getattr(_HOME, global_name, ())) + len(own.get(own_name, ()))
    return count


def withdraw_order(optimizer: Optimizer) -> bool:
    """Return whether the order was still waiting, which means that it did not reach the call."""
    _listeners.pop(id(optimizer), None)
    return _orders.pop(id(optimizer), None) is not None


def is_nested_step() -> bool:
    """From a step hook, tell whether a wrapper's `step` has called this one, or a subclass its parent's."""
    return sum(frame.f_code is _HOOKED_STEP for frame, _ in traceback.walk_stack(sys._getframe())) > 1


@contextmanager
def without_step_hooks(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Meanwhile these optimizers step without their own hooks, and without the global ones."""
    with ExitStack() as stack:
        for owner, name in _hook_tables(optimizers):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, OrderedDict())
        yield


def _hook_tables(optimizers: Sequence[Optimizer]) -> list[tuple[Any, str]]:
    tables: list[tuple[Any, str]] = []
    for global_name, own_name in _HOOK_TABLES:
        tables.append((_HOME, global_name))
        tables += [(optimizer, own_name) for optimizer in optimizers]
    return [(owner, name) for owner, name in tables if name in vars(owner)]


def _take_over(optimizer: Optimizer) -> bool:
    """Return whether its class has a `step` that torch has wrapped."""
    is_found = False
    for kind in type(optimizer).__mro__:
        step = vars(kind).get("step")
        while step is not None:
            if getattr(step, "__code__", None) is _HOOKED_STEP:
                _make_take_orders(step)
                is_found = True
            step = getattr(step, "__wrapped__", None)
    return is_found


def _make_take_orders(hooked_step: Any) -> None:
    cell = hooked_step.__closure__[_HOOKED_STEP.co_freevars.index("func")]
    step: Callable[..., Any] = cell.cell_contents
    if getattr(step, _TAKES_ORDERS, None) is hooked_step:
        return

    def step_as_ordered(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        order = _orders.pop(id(optimizer), None)
        listener = _listeners.pop(id(optimizer), None)
        if order is Order.LEAVE_OUT:
            return None
        if listener is not None:
            listener.before()
        try:
            result = step(optimizer, *args, **kwargs)
        except CutShort as cut:
            if order is None:
                raise
            result = cut.result
        if listener is not None:
            listener.after()
        return result

    # The compiler passes over this frame alone, so a compiled `step` stays compiled.
    replacement = torch.compiler.disable(step_as_ordered, recursive=False)
    setattr(replacement, _TAKES_ORDERS, hooked_step)
    cell.cell_contents = replacement
