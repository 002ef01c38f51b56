"""What every audit is: a few events that it may listen to, none of which waits for another rank."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.optim import Optimizer

from guard.device_errors import device_error
from guard.records import Incident, Kind, Settings
from guard_agents.audits.taps import Taps
from guard_agents.step.runner import StepResult

T = TypeVar("T")


class Audit:
    """Looks for one family of silent faults during a window of steps. The defaults do nothing."""

    is_continuous = False
    """It also hears of the updates and steps between windows, so these must cost next to nothing."""
    error: Exception | None = None
    """Once it has raised, it is dropped."""

    def open(self, step: int, settings: Settings) -> list[Incident]:
        return []

    def listen(self, taps: Taps) -> None:
        """Before the few steps of a window whose activations are sampled."""

    def before_update(self, optimizer: Optimizer) -> None: ...

    def after_step(self, result: StepResult) -> list[Incident]:
        """An accepted one."""
        return []

    def summary(self) -> Any:
        """At the window's end: JSON for all ranks, or None."""

    def conclude(self, summaries: list[Any], step: int, explained: set[Kind]) -> list[Incident]:
        """Given every rank's summary. What an earlier warning explains is not told again."""
        return []

    def close(self) -> None:
        """Also of a window that a rollback has cut short."""

    def safely(self, call: Callable[..., T], *arguments: Any) -> T | None:
        """Whatever an audit does goes through here, and so never ends the run."""
        if self.error is None:
            try:
                return call(*arguments)
            except Exception as error:
                if device_error(error):
                    raise
                self.error = error.with_traceback(None)  # whose frames may hold activations
        return None
