"""What the guard needs to know of one call of a trainer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

from guard_agents.data.window import MicroBatches, Window
from guard_agents.restore.subclass_state import SubclassState
from guard_agents.step.checks import is_scalar
from guard_agents.step.metrics import MonitoredMetrics
from guard_agents.trackers.tracker import Tracker


class Stateful(Protocol):
    """Whatever can be saved and loaded."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def has_non_finite(values: Iterable[Any]) -> bool:
    return any(is_scalar(value) and not math.isfinite(value) for value in values)


class Adapter(ABC):
    """One call of `train()` or `fit()`, cut into the pieces that the `Driver` puts in order."""

    history: Stateful
    """What changes between steps: callbacks, logs and the best checkpoint."""
    subclass_state: SubclassState | None = None
    held_logs: list[Callable[[], object]]
    """Calls with which a step logged a value that is not finite. They are made only if the step stands."""
    is_rerun = False
    """The step is being run again, which loggers and the hooks that follow a batch must not see."""
    _last_logged = _logged_up_to = -1
    _step: Any
    """Runs one update, and holds what `after_step` reports of it."""

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Around experiments that come between a step and its `after_step`."""
        reported = dict(vars(self._step))
        try:
            yield
        finally:
            vars(self._step).update(reported)

    def may_log(self, step: int) -> bool:
        """Loggers cannot take back what they have been told, so they get each step once."""
        if self.is_rerun:
            return False
        self._last_logged = max(self._last_logged, step)
        return step > self._logged_up_to

    def note_restore(self) -> None:
        self._logged_up_to = self._last_logged

    @abstractmethod
    def objects(self) -> Sequence[Any]:
        """To be watched. One of them holds the counters and running sums that a step changes."""

    @abstractmethod
    def connect(self, metrics: MonitoredMetrics) -> None:
        """Describe the trainer to `metrics`, and from now on pass on what it logs of them."""

    @abstractmethod
    def trackers(self) -> Iterable[Tracker | None]:
        """Those that the trainer's own loggers write to."""

    @property
    @abstractmethod
    def global_step(self) -> int: ...

    @property
    @abstractmethod
    def has_own_resume(self) -> bool:
        """Whether the script has told the trainer to resume from a checkpoint."""

    @property
    @abstractmethod
    def max_steps(self) -> int | None:
        """Where training ends, if that is known."""

    @property
    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    def begin_epoch(self, epoch: int) -> None: ...

    @abstractmethod
    def before_step(self, window: Window) -> None:
        """Once for each position, however often the step runs."""

    @abstractmethod
    def step(self, batches: MicroBatches, index: int) -> dict[str, Any]:
        """Run the trainer's own code from the first forward pass to the scheduler.

        Returns the loss, and what the step logged of the monitored metrics.
        """

    def without_loss(self) -> AbstractContextManager[object]:
        """Have the steps inside do all but compute their loss. Only a `subclass_state` calls for it."""
        return nullcontext()

    @abstractmethod
    def skip(self, window: Window) -> None:
        """Move the counters and the scheduler past a step that did not happen."""

    @abstractmethod
    def after_step(self, *, skipped: bool) -> bool:
        """Log, evaluate and save. Returns whether the epoch has to end here."""

    @abstractmethod
    def end_epoch(self) -> None: ...

    @abstractmethod
    def forget_missing_checkpoints(self) -> None:
        """After a restore, the best checkpoint of that time may be gone."""
