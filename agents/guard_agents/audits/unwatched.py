"""An average of the weights that the guard was not given, and so could not take back."""

from collections.abc import Callable
from typing import Any

import torch

from guard.records import Incident, Kind
from guard_agents.audits.audit import Audit
from guard_agents.model.copies import Copy, find_copies
from guard_agents.model.watched import Watched
from guard_agents.step.runner import StepResult
from guard_agents.tensors.shards import local
from guard_agents.tensors.trees import tensors_in

_LAST_LOOK = 1024


class UnwatchedCopies(Audit):
    """It looks only after the first skip and the first rollback: until then no harm is done."""

    is_continuous = True

    def __init__(self, watched: Watched, saved_state: Callable[[], Any]) -> None:
        self._watched = watched
        self._saved_state = saved_state
        self._next_index: int | None = None
        self._jumps_seen: set[bool] = set()
        self._copies: list[Copy] = []
        self._steps = 0

    def after_step(self, result: StepResult) -> list[Incident]:
        index = result.context.index
        expected, self._next_index = self._next_index, index + 1
        if expected not in (None, index) and (went_back := index < (expected or 0)) not in self._jumps_seen:
            self._jumps_seen.add(went_back)
            self._copies = find_copies(self._watched)
            self._steps = 0
        elif self._copies:
            self._steps += 1
            if self._steps.bit_count() == 1:  # an average may be updated only now and then
                return self._look(index)
        return []

    def _look(self, step: int) -> list[Incident]:
        moving = [each for each in self._copies if each.tensors() and each.has_moved]
        saved = [local(tensor) for _, tensor in tensors_in(self._saved_state())] if moving else []
        lost = next((each for each in moving if not _is_among(local(each.tensors()[0]), saved)), None)
        if lost or self._steps >= _LAST_LOOK:
            self._copies = []
        if lost is None:
            return []
        kind = f"`{lost.label.removeprefix('a ')}`"
        text = (
            f"a copy of the weights that keeps changing, as an EMA does, is not watched ({kind}), so no "
            "skip, rollback or resume takes it back. Pass it to `guard.watch`; under a trainer, make it part "
            "of the model."
        )
        return [Incident(step=step, kind=Kind.UNWATCHED_STATE, message=text)]


def _is_among(tensor: torch.Tensor, saved: list[torch.Tensor]) -> bool:
    alike = (each for each in saved if each.shape == tensor.shape and each.dtype is tensor.dtype)
    return any(torch.equal(each.to(tensor.device), tensor) for each in alike)
