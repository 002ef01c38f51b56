"""What a user's own loop needs when its objects went through Accelerate, which is never imported here."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from guard.errors import UsageError

_SUPPORTED = ("NO", "MULTI_", "FSDP", "DEEPSPEED")


def watchable(objects: Sequence[Any]) -> Sequence[Any]:
    """The objects, with the GradScaler that Accelerate hides and with an `Accelerator`'s own state."""
    if "accelerate" not in sys.modules:
        return objects
    is_named = len(objects) == 1 and isinstance(objects[0], Mapping)
    named = dict(objects[0]) if is_named else dict(enumerate(objects))
    for name, thing in list(named.items()):
        if not type(thing).__module__.startswith("accelerate."):
            continue
        if state := getattr(thing, "accelerator_state", None):
            refuse_unsupported(state)
        scaler = getattr(thing, "scaler", None)
        if scaler is not None and not any(scaler is each for each in named.values()):
            named["accelerate_scaler"] = scaler
        if type(thing).__name__ == "Accelerator":
            refuse_unsupported(thing.state)
            named[name] = _Accumulation(thing)
    return [named] if is_named else list(named.values())


def refuse_unsupported(state: Any) -> None:
    """`state` is an `AcceleratorState`."""
    kind = state.distributed_type.value
    if kind == "FSDP" and getattr(state.fsdp_plugin, "fsdp_version", 1) != 2:
        kind = "FSDP1"
    if not kind.startswith(_SUPPORTED):
        raise UsageError(
            f"the guard cannot protect training with {kind}, "
            "which keeps the gradients and the update out of its reach: use DDP or FSDP2"
        )


def syncing_once(step_fn: Callable[[Any], Any], accumulate: int) -> Callable[[Any], Any]:
    """Make `accelerator.accumulate` update once in each step.

    It updates whenever its loader has reached the end. A step's batches are all fetched beforehand, so in an
    epoch's last step it would update for each of them.
    """
    state = sys.modules.get("accelerate.state")
    if accumulate == 1 or state is None or not state.GradientState._shared_state:
        return step_fn
    gradient_state = state.GradientState()

    def step(batches: Sequence[Any]) -> Any:
        ends = gradient_state.end_of_dataloader or len(batches) < accumulate
        window = _Window(batches, ends, gradient_state.remainder)
        gradient_state._add_dataloader(window.loader)
        try:
            return step_fn(window)
        finally:
            gradient_state._remove_dataloader(window.loader)

    return step


class _Loader:
    """As much of a loader as Accelerate's `GradientState` looks at."""

    def __init__(self, end_of_dataloader: bool, remainder: int) -> None:
        self.end_of_dataloader, self.remainder = end_of_dataloader, remainder


class _Window(list[Any]):
    def __init__(self, batches: Sequence[Any], ends_epoch: bool, remainder: int) -> None:
        super().__init__(batches)
        self._ends_epoch = ends_epoch
        self.loader = _Loader(ends_epoch, remainder)

    def __iter__(self) -> Iterator[Any]:
        for count, batch in enumerate(super().__iter__(), 1):
            self.loader.end_of_dataloader = self._ends_epoch and count == len(self)
            yield batch


class _Accumulation:
    """An exception between two batches of a step would leave this count out of phase."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, int]:
        return {"step": self._accelerator.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._accelerator.step = state["step"]
