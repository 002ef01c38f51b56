"""What every audit is: a few events that it may listen to, none of which waits for another rank."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from torch.optim import Optimizer

from guard.records import Incident, Kind, Settings
from guard_agents.audits.taps import Taps
from guard_agents.comm.barrier import Barrier, Part
from guard_agents.step.runner import StepResult

T = TypeVar("T")


class Audit:
    """Looks for one family of silent faults during a window of steps. The defaults do nothing."""

    is_continuous = False
    """It also hears of the updates and steps between windows, so these must cost next to nothing."""
    barrier: Barrier
    """The auditor sets it."""

    @property
    def asks_to_listen(self) -> bool:
        """Whether `listen` is to be called before the window's next step, even if that is not sampled."""
        return False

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

    @cached_property
    def part(self) -> Part:
        return Part(f"audit {type(self).__name__}", "That kind of silent mistake goes unnoticed")

    def safely(self, call: Callable[..., T], *arguments: Any) -> T | None:
        """Whatever an audit does goes through here, and so never ends the run."""
        return self.barrier.alone(self.part, call, *arguments)
