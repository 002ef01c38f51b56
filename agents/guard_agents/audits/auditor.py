"""Runs the audits at the start and at intervals, and warns of each finding once."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer

from guard.records import Incident, Kind, Settings
from guard_agents.audits.attention import AttentionGrowth
from guard_agents.audits.audit import Audit
from guard_agents.audits.clearing import UnclearedGradients
from guard_agents.audits.clipping import ScaledClipping
from guard_agents.audits.collapse import CollapsedEmbeddings
from guard_agents.audits.computation.check import Computation
from guard_agents.audits.coverage import OptimizerCoverage
from guard_agents.audits.duplicate_data import DuplicateData
from guard_agents.audits.eval_mode import EvalMode
from guard_agents.audits.learning_rate import LearningRates
from guard_agents.audits.masks import PruningAudit
from guard_agents.audits.movement.check import Movement
from guard_agents.audits.taps import Taps
from guard_agents.audits.training import GradientFlow
from guard_agents.comm.barrier import Barrier, Part
from guard_agents.comm.collectives import Collectives
from guard_agents.control.client import CoordinatorClient
from guard_agents.model.watched import Watched
from guard_agents.remedies.pruner import Pruner
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.step.runner import StepResult

_WINDOW_STEPS = 25
_FEWEST_WINDOW_STEPS = 10
_FIRST_STEPS = 4
"""What the step computes is known by then."""
_FIRST_INTERVAL = 100
"""Most silent faults show early, so the interval starts here and doubles."""


class Auditor:
    """Watches a stretch of steps now and then for faults that only call for a warning."""

    def __init__(
        self,
        barrier: Barrier,
        watched: Watched,
        pruner: Pruner,
        applier: SettingsApplier,
        ranks: Collectives,
        coordinator: CoordinatorClient,
        every: int,
    ) -> None:
        self._barrier = barrier
        self._watched = watched
        self._ranks = ranks
        self._coordinator = coordinator
        self._every = every
        self._length = min(_WINDOW_STEPS, max(every, _FEWEST_WINDOW_STEPS))
        self._rates = LearningRates()
        self._computation = Computation(watched)
        self._movement = Movement(watched, applier, coordinator.note)
        self._audits: list[Audit] = [
            PruningAudit(watched, pruner),
            self._computation,
            OptimizerCoverage(watched),
            GradientFlow(watched),
            self._movement,
            UnclearedGradients(watched),
            EvalMode(watched),
            ScaledClipping(watched),
            CollapsedEmbeddings(watched),
            AttentionGrowth(watched),
            *([DuplicateData(watched)] if ranks.size > 1 else []),
        ]
        for audit in self._audits:
            audit.barrier = barrier
        self._continuous = [audit for audit in self._audits if audit.is_continuous]
        self._opened_at: int | None = None
        self._steps: int | None = None
        """In the open window. None between windows."""
        self._has_updated = self._is_in_step = False
        self._taps: Taps | None = None
        self._untold: list[Incident] = []
        self._kinds_told = set[Kind]()

    @property
    def stale_masks(self) -> list[str]:
        return self._computation.stale_masks

    def compare_copies_with(self, saved_state: Callable[[], Any]) -> None:
        """Also warn of an average of the weights that is no part of this state. Call this on every rank."""
        self._movement.compare_copies_with(saved_state)

    def start_again(self) -> None:
        """After a restore, or a change of the model, what the open window saw no longer holds."""
        self._opened_at = None
        self.leave()

    def leave(self) -> None:
        """Ends the window with no verdict, and takes every hook off."""
        self.end_step()
        self._steps = None
        for audit in self._audits:
            # One that has failed may still have hooks on the model.
            self._barrier.alone(Part(f"closing of {audit.part.name}", audit.part.loss), audit.close)

    def is_due(self, step: int) -> bool:
        opened = self._opened_at
        return self._steps is None and (
            opened is None or step >= opened + min(self._every, max(_FIRST_INTERVAL, opened))
        )

    def open_window(self, step: int, settings: Settings) -> None:
        self._steps, self._opened_at, self._has_updated = 0, step, False
        self._ask(self._audits, lambda audit: audit.open(step, settings))
        self._tell()

    def begin_step(self) -> None:
        """The first run of a step. The audits hear nothing of replays."""
        self._is_in_step = True
        if self._steps is None:
            return
        is_sampled = self._steps in (1, self._length // 2, self._length - 1)
        if listeners := [audit for audit in self._audits if is_sampled or audit.asks_to_listen]:
            taps = self._taps = Taps(self._watched, self._barrier)
            self._ask(listeners, lambda audit: audit.listen(taps))

    def before_update(self, optimizer: Optimizer) -> None:
        if self._is_in_step:
            self._ask(self._listening(), lambda audit: audit.before_update(optimizer))

    def end_step(self) -> None:
        """However it has ended."""
        self._is_in_step = False
        if self._taps is not None:
            self._taps.remove()
            self._taps = None

    def observe(self, step: int, result: StepResult) -> None:
        """An accepted step."""
        rate = [] if Kind.LEARNING_RATE in self._kinds_told else self._rates.audit(step, result.verdict.lr)
        if rate:
            self._untold += rate
            self._tell()
        self._ask(self._listening(), lambda audit: audit.after_step(result))
        if self._steps is None:
            return
        self._steps += 1
        is_first_update = result.verdict.landed and not self._has_updated
        self._has_updated |= result.verdict.landed
        if self._steps >= self._length:
            self.close_window(step)
        elif is_first_update or self._steps in (_FIRST_STEPS, _FEWEST_WINDOW_STEPS):
            self._tell()

    def close_window(self, step: int) -> None:
        if self._steps is not None:
            mine = {_name(audit): audit.safely(audit.summary) for audit in self._audits}
            gathered = self._ranks.gather(mine)
            for audit in self._audits:
                if None not in (summaries := [each[_name(audit)] for each in gathered]):
                    explained = self._kinds_told | {each.kind for each in self._untold}
                    self._untold += audit.safely(audit.conclude, summaries, step, explained) or []
            self.leave()
        self._tell()

    def _listening(self) -> list[Audit]:
        return self._audits if self._steps is not None else self._continuous

    def _ask(self, audits: Sequence[Audit], event: Callable[[Audit], list[Incident] | None]) -> None:
        for audit in audits:
            if found := audit.safely(event, audit):
                self._untold += found

    def _tell(self) -> None:
        found, self._untold = self._untold, []
        if not self._ranks.any(bool(found)):
            return
        told = {(incident.kind, incident.where) for incident in self._coordinator.incidents}
        for part in self._ranks.gather_records(Incident, found):
            for incident in part:
                self._kinds_told.add(incident.kind)
                if (incident.kind, incident.where) not in told:
                    told.add((incident.kind, incident.where))
                    self._coordinator.note(incident)


def _name(audit: Audit) -> str:
    return type(audit).__name__
