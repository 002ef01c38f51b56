"""The contract between a session and the loop that it guards, whose steps can be run again or cannot."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from typing import Any, NamedTuple

from guard.config import Precision
from guard.records import Evidence, Fault, Incident, Overrides
from guard_agents.comm.barrier import Part
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.diagnosis import Diagnosis
from guard_agents.diagnosis.failure import Failure
from guard_agents.step.runner import StepResult

DIAGNOSIS = Part(
    "diagnosis", "A failed step is skipped with no search for its cause, and a rising loss is only reported"
)

Limits = list[float] | None
"""For each optimizer, the gradient norm above which its update is vetoed."""


class Retry(Enum):
    """What `Form.retry` returns in place of a step's result."""

    FIRST_RUN_STANDS = auto()


class Rollback(NamedTuple):
    """A rollback that has just been carried out."""

    to: int
    positions_back: int
    updates_undone: int
    evidence: Evidence


class Form(ABC):
    """Does all that depends on who owns the loop, so that no other part of the engine has to ask.

    A session gets its form once: a `ReplayingForm` or a `LiveForm`. Every rank makes the same calls.
    """

    @abstractmethod
    def begin(self, save_before_raising: Callable[[], None]) -> Diagnosis[Any]:
        """Begin a stretch of training, and return the diagnosis for it.

        The form may call `save_before_raising` when an error of the script's is about to end the run.
        """

    @property
    @abstractmethod
    def epoch(self) -> int:
        """The epoch of the present step."""

    @property
    @abstractmethod
    def is_told_to_end(self) -> bool:
        """Whether this rank has had a SIGTERM that is the guard's to answer."""

    @abstractmethod
    def passes_over(self, index: int) -> bool:
        """Return whether this step is left out because it was skipped on an earlier visit."""

    def overrides_for_step(self, decided: Overrides) -> Overrides:
        """Return what the next step runs under. Where no step is run again, that may hold a trial."""
        return decided

    @abstractmethod
    def before_step(self, batch: Batch | None) -> Limits:
        """Get the diagnosis ready for the step, and return the limits of its veto."""

    @abstractmethod
    def may_be_a_false_alarm(self, step: StepResult, limits: Limits) -> bool:
        """Return whether the failed step was judged by baselines that the script has since disowned."""

    @abstractmethod
    def investigate(self, failure: Failure, step: StepResult, batch: Batch | None) -> Fault:
        """Take the failed step back, and find its cause.

        Raises the script's own error if that is no fault, and `NoRestorePoint` if there is no way back.
        """

    @abstractmethod
    def retry(self, batch: Batch | None, limits: Limits) -> Any:
        """Answer a failed step that was neither skipped nor rolled back.

        Returns what a further run of it returns or raises, or else `Retry.FIRST_RUN_STANDS`.
        """

    @abstractmethod
    def undo_vetoed_step(self) -> None:
        """Take back what the guard may of a step whose update did not land."""

    def before_the_fetch(self) -> AbstractContextManager[None]:
        """Meanwhile, a restore point holds the run as it was before this step's batch was fetched."""
        return nullcontext()

    @abstractmethod
    def put_batch_back(self) -> None:
        """Undo the step's fetch, for a script that may catch the step's error and train on."""

    @abstractmethod
    def abandon_step(self) -> None:
        """Go back to before the fetch of a step that was taken back, for a run that ends there."""

    @abstractmethod
    def precisions(self) -> tuple[Precision, ...]:
        """Return the precisions in which the guard can run the step."""

    @abstractmethod
    def after_rollback(self, rollback: Rollback) -> int:
        """Follow a rollback, and return how many steps it has cost."""

    def with_units(self, incident: Incident) -> Incident:
        """Return the incident with a word on its numbers, if the user may know others, and on any trial."""
        return incident

    @abstractmethod
    def describe_data_after_rollback(self) -> str:
        """Return a sentence for the incident if the data has not gone back too, and else an empty one."""
