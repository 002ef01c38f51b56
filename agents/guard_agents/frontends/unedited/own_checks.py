"""Explains the end of a script that stops itself on a loss that is not finite."""

import re
import traceback
from collections.abc import Iterable, Sequence
from itertools import islice
from types import FrameType
from typing import NamedTuple, Self

import torch

from guard.detectors.horizons import RECENT_STEPS
from guard.records import Action, Incident
from guard.system.deadline import call_with_timeout
from guard.system.device_errors import device_error, is_loss_of_peer
from guard.text.messages import compose
from guard_agents.frontends.unedited.losses import Losses
from guard_agents.model.watched import Watched
from guard_agents.step.errors import quoted
from guard_agents.tensors.norms import is_finite

_READ_SECONDS = 2.0
_FRAMES_READ = 6
_SPEAKS_OF_NAN = re.compile(r"\b(nan|inf|(in|non-?)?finite)\b", re.IGNORECASE)
_ADVICE = "If the script checks for NaN itself, switch that check off, and the guard will skip such a step"


class Ending(NamedTuple):
    """How a script has ended."""

    error: BaseException | None
    losses: list[torch.Tensor]
    """The scalars that follow from the weights, in the variables of the code that ended it."""

    @classmethod
    def of(cls, error: BaseException | None, frames: Iterable[FrameType]) -> Self:
        """The frames are given from the innermost on."""
        values = (value for frame in islice(frames, _FRAMES_READ) for value in list(frame.f_locals.values()))
        tensors = (value for value in values if type(value) is torch.Tensor)
        return cls(error, [each.detach() for each in tensors if each.requires_grad and each.numel() == 1])

    @classmethod
    def by(cls, error: BaseException | None) -> Self:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)]
        return cls.of(error, reversed(frames))


def explain_end(
    ending: Ending, losses: Losses, watched: Watched, step: int, incidents: Sequence[Incident]
) -> str | None:
    """Return what to tell of a script that has ended in this step, perhaps with an error. Else None."""
    error = ending.error
    if error is not None and (device_error(error) or is_loss_of_peer(error)):
        return None
    skips = [incident.step for incident in incidents if incident.actions == (Action.SKIP,)]
    if skips[-1:] == [step - 1] and not losses.passes:
        ending = Ending(error, [])  # the variables may still hold the loss of the step that was skipped
    how = "ended" if error is None else f"raised {quoted(error)}"
    if not _is_finite_so_far(ending, losses, watched):
        text = f"the loss or a gradient is NaN or inf, and the script {how} before the update"
        return compose(text, advice=_ADVICE)
    if error is None or not skips or step - skips[-1] > RECENT_STEPS or not _SPEAKS_OF_NAN.search(str(error)):
        return None
    return compose(f"the script {how}, though the update of step {skips[-1]} was skipped", advice=_ADVICE)


def _is_finite_so_far(ending: Ending, losses: Losses, watched: Watched) -> bool:
    """A GPU that waits for a lost peer never answers, and that must not keep the process from ending."""

    def read() -> bool:
        tensors: list[torch.Tensor | None] = [*ending.losses]
        if losses.passes and not watched.scalers:  # under a scaler, sound steps overflow too
            tensors += [weight.grad for weight in watched.parameters.values()]
        return losses.are_finite() and all(is_finite(each) for each in tensors if each is not None)

    try:
        return call_with_timeout(read, _READ_SECONDS, "the read")
    except TimeoutError:
        return True
