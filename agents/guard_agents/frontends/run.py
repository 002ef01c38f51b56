"""The run as its script sees it."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsFloat

from guard.errors import UsageError
from guard.records import Incident, Step
from guard_agents.data.cursor import SavedPosition
from guard_agents.engine.controls import Controls

log = logging.getLogger("guard")

BEFORE_OWN_GUARD: list[Callable[[], None]] = []
"""Called when the script calls `guard.watch` or `guard.attach`, before that opens its run."""
CALLED_BY_SCRIPT = threading.Event()
"""Set by `watch` and `attach`. A launcher then guards nothing of its own accord."""


def note_call_by_script() -> None:
    CALLED_BY_SCRIPT.set()
    while BEFORE_OWN_GUARD:
        BEFORE_OWN_GUARD.pop()()


class Run(ABC):
    """What `guard.watch` and `guard.attach` return. Under a trainer it begins when the trainer trains."""

    def __init__(self, name: str | None) -> None:
        self._name = name
        self._controls: Controls | None = None
        self._position = SavedPosition()
        self._early_state: dict[str, Any] = {}
        self._probe: Callable[[], Any] | None = None

    def _begin(self, controls: Controls, position: SavedPosition) -> None:
        controls.user_state.update(self.state)
        controls.set_probe(self._probe)
        self._controls, self._position = controls, position

    def _begun(self) -> Controls:
        if self._controls is None:
            raise UsageError("the run begins when the trainer starts to train")
        return self._controls

    @property
    def name(self) -> str:
        """The run's name, which the guard chooses if the script gave none."""
        return self._name if self._controls is None and self._name else self._begun().name

    @property
    def index(self) -> int:
        """The position in the data: inside the step its own, and outside that of the next step."""
        return self._controls.index if self._controls else 0

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0."""
        return self._position.epoch

    @property
    def state(self) -> dict[str, Any]:
        """A dict that is saved and restored with the run. It is copied on every step, so keep it small."""
        return self._controls.user_state if self._controls else self._early_state

    @property
    def incidents(self) -> list[Incident]:
        """Every incident so far, oldest first, including those of earlier starts."""
        return list(self._controls.incidents if self._controls else ())

    def report(self, **metrics: SupportsFloat) -> None:
        """Give validation results, from any rank.

        While a loss among them, or all of them, is not finite, no checkpoint becomes healthy.
        """
        try:
            numbers = {name: float(value) for name, value in metrics.items()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"run.report takes one number for each name: {error}") from None
        if self._controls is not None:
            self._controls.report(numbers)

    def expect_change(self, reason: str) -> None:
        """Announce an intended shift in the loss, such as a new data mix, from any rank.

        The detectors' baselines start again.
        """
        if self._controls is not None:
            log.info("step %d: expecting a change: %s", self.index, reason)
            self._controls.expect_change()

    def reset_optimizer(self, *names: str) -> None:
        """Clear the optimizers' state for these modules or parameters, or for all. Every rank calls this."""
        self._begun().reset_optimizer(names)

    def probe(self, outputs: Callable[[], Any]) -> None:
        """Record `outputs()` with each checkpoint, and refuse a restore after which it gives other tensors.

        It runs on every rank, without gradients and in evaluation mode, and catches state that `state_dict`
        misses.
        """
        self._probe = outputs
        if self._controls is not None:
            self._controls.set_probe(outputs)

    @abstractmethod
    def train(
        self,
        step_fn: Callable[[Any], Any],
        data: Iterable[Any] | Callable[[int], Iterable[Any]],
        *,
        steps: int | None = None,
        epochs: int | None = None,
        start: int = 0,
        accumulate: int = 1,
        on_epoch_end: Callable[[int], object] | None = None,
    ) -> Iterator[Step]:
        """Call `step_fn(batch)` for each position in `data`, and yield a `Step` for each accepted one.

        - `step_fn` makes one update, and returns the loss or a mapping with `"loss"` and other scalars. It
          may be called more than once for a batch. If it steps several optimizers, all commit or none do.
        - `data` is an iterable, or a function of the epoch that returns one. The guard calls
          `sampler.set_epoch`.
        - `steps` and `epochs` are totals for the run, across resumes and calls, and skipped steps count. The
          first to be reached ends the call. With neither, the call ends with its epoch.
        - `start` is the step at which a new run begins, for a script that has loaded a checkpoint of its own.
          A run that was saved under this name goes on from where it was.
        - With `accumulate` above 1, `step_fn` gets a list of that many batches, or fewer at an epoch's end.
        - `on_epoch_end` is called with the epoch, even if its last batch was skipped. Step an epoch scheduler
          or unfreeze layers there. Like the step, it may run again.

        Leaving the loop early saves and closes the run, unless the loop's body has just written to the
        weights. An iterator that you keep, as a progress bar does, saves on its `close()`, or else when the
        script ends. Several ranks must call `close()` before they destroy their process group.

        It raises `guard.Halted` when no remedy is left. An exception that comes from a bad value or from one
        batch is an incident. Any other propagates, after the last good state is saved if possible.
        """
