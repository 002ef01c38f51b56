"""What the ranks do about an exception in a step, and how it is told."""

import logging
import re
from collections.abc import Callable

from guard.config import GuardConfig
from guard.errors import GuardError
from guard.policy.causes import CAUSES
from guard.records import Kind, Phase
from guard.system.device_errors import device_error
from guard_agents.comm.collectives import Collectives
from guard_agents.parallel.topology import Topology
from guard_agents.step.context import Symptom
from guard_agents.step.pending import PendingCollectives

log = logging.getLogger("guard")

_RAISING_TOGETHER_SECONDS = 20.0
_QUOTED_CHARACTERS = 160
_FROM_A_WORKER = re.compile(r'(?s)Caught \w+ in .*\n  File "[^\n]*\n(?: [^\n]*\n)*([^\n]+)')


class StepErrors:
    """Brings a rank whose step raised to the step's all-reduce, where that is allowed and can be done."""

    def __init__(
        self,
        config: GuardConfig,
        topology: Topology,
        pending: PendingCollectives,
        ranks: Collectives,
        observes_only: Callable[[], bool],
    ) -> None:
        self._topology = topology
        self._pending = pending
        self._ranks = ranks
        self._observes_only = observes_only
        self.may_skip = config.on_step_error == "skip" and config.mode != "observe"
        """Whether an error that no bad value explains is looked into."""

    def begin_step(self) -> None:
        self._pending.begin_step()

    def end_step(self) -> None:
        self._pending.end_step()

    def reset(self) -> None:
        """The step raised on some rank."""
        self._topology.reset_after_error()
        self._pending.reset_after_error()

    def join(self, error: Exception, *, is_experiment: bool, is_replay: bool) -> bool:
        """False if the error has to propagate at once. `is_replay`: the step has passed before."""
        if self._observes_only() or device_error(error):
            return False
        is_wanted = is_experiment or (self.may_skip and not (is_replay or isinstance(error, GuardError)))
        if self._topology.joins_after_error and (
            is_experiment or may_be_explained(error) or (is_wanted and self._pending.are_only_ddps())
        ):
            if not is_experiment and self._ranks.size > 1:  # in case the others never come
                log.warning("rank %d: the step raised %s", self._ranks.rank, quoted(error))
            self._topology.join_after_error()
            return True
        # The others wait in collectives that cannot be stood in for, unless they have raised as well.
        return is_wanted and self._ranks.all_arrive(_RAISING_TOGETHER_SECONDS)


def cause_of(error: Exception) -> str | None:
    text = _text_of(error)
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return "out_of_memory"
    return next(
        (name for name, cause in CAUSES.items() if cause.error and re.search(cause.error, text)), None
    )


def may_be_explained(error: Exception) -> bool:
    """Whether a bad value may be behind it, which the probe could trace."""
    cause = cause_of(error)
    if cause is None:
        return isinstance(error, AssertionError | FloatingPointError | OverflowError)
    return CAUSES[cause].is_about_values


def quoted(error: BaseException) -> str:
    """For a message. Of an error that a loader passes on from its worker, the worker's own line."""
    text = _text_of(error)
    original = _FROM_A_WORKER.match(text)
    line = original[1] if original else f"{type(error).__name__}: {text}".partition("\n")[0]
    return line[: len(type(error).__name__) + 2 + _QUOTED_CHARACTERS].rstrip(".: ")


def symptom_of(error: Exception, *, in_loader: bool = False) -> Symptom:
    if in_loader:
        return Symptom(Kind.STEP_ERROR, Phase.INPUT, f"loading the batch raised {quoted(error)}")
    return Symptom(Kind.STEP_ERROR, None, f"the step raised {quoted(error)}")


def _text_of(error: BaseException) -> str:
    try:
        return str(error).strip()
    except Exception:  # the user's own __str__
        return ""
