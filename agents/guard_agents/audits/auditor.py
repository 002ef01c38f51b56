"""Runs the audits at the start and at intervals, and warns of each finding once."""

from guard.records import Incident, Kind, Settings
from guard_agents.audits import masks, training
from guard_agents.audits.finding import finding
from guard_agents.audits.learning_rate import LearningRates
from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.control.client import CoordinatorClient
from guard_agents.model.watched import Watched
from guard_agents.remedies.pruner import Pruner
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.step.runner import StepResult

_WINDOW_STEPS = 25


class Auditor:
    """Watches a stretch of steps now and then for faults that only call for a warning."""

    def __init__(
        self,
        watched: Watched,
        pruner: Pruner,
        applier: SettingsApplier,
        ranks: Collectives,
        coordinator: CoordinatorClient,
        every: int,
    ) -> None:
        self._watched = watched
        self._pruner = pruner
        self._applier = applier
        self._ranks = ranks
        self._coordinator = coordinator
        self._every = every
        self._rates = LearningRates()
        self._regrowth = masks.Regrowth(watched)
        self._window: training.AuditWindow | None = None
        self._built: masks.StaleMasks | None = None
        self._opened_at: int | None = None
        self._kinds_told = set[Kind]()
        self.stale_masks: list[str] = []

    def start_again(self) -> None:
        """After a restore, or a change of the model, what the open window saw no longer holds."""
        self._window, self._opened_at = None, None

    def is_due(self, step: int) -> bool:
        return self._window is None and (self._opened_at is None or step >= self._opened_at + self._every)

    @collective
    def open_window(self, step: int, settings: Settings) -> None:
        with_masters = self._applier.uses_masters(settings)
        watched, pruner = self._watched, self._pruner
        self._window, self._opened_at = training.AuditWindow(watched, with_masters), step
        self._built = masks.StaleMasks(watched)
        self._tell(masks.emptied_layers(watched, pruner, step) + self._regrowth.audit(pruner, step))

    @collective
    def observe(self, step: int, result: StepResult) -> None:
        """An accepted step."""
        if Kind.LEARNING_RATE not in self._kinds_told and (
            found := self._rates.audit(step, result.verdict.lr)
        ):
            self._tell(found)
        window, context = self._window, result.context
        if window is None:
            return
        window.add(context, result.verdict.lr)
        if self._built is not None and result.verdict.landed:
            self._audit_first_update(step, result, self._built)
            self._built = None
        if window.steps >= min(_WINDOW_STEPS, max(self._every, 10)):
            self.close_window(step)

    @collective
    def close_window(self, step: int) -> None:
        window, self._window = self._window, None
        if window is None:
            return
        pruner, usage = self._pruner, dict[str, int]()
        for levels in self._ranks.gather(window.usage()):
            usage.update({key: max(level, usage.get(key, 0)) for key, level in levels.items()})
        self._tell(masks.emptied_layers(self._watched, pruner, step) + self._regrowth.audit(pruner, step))
        self._tell(window.findings(usage, step, self._kinds_told))

    def _audit_first_update(self, step: int, result: StepResult, built: masks.StaleMasks) -> None:
        watched, context = self._watched, result.context
        fed = {
            watched.key_of.get(id(each))
            for reading in context.gradients.values()
            for each in reading.parameters
        }
        self.stale_masks = [key for key in built.unbuilt() if key in fed]
        text = "the pruning hook of {} never runs, so the masked weight is not rebuilt"
        advice = (
            "Its parent reads the weight without calling it, as `MultiheadAttention` does with `out_proj`"
        )
        stale = finding(watched, step, Kind.STALE_MASK, self.stale_masks, text, advice)
        self._tell(stale + training.optimizer_coverage(watched, context, step))

    def _tell(self, found: list[Incident]) -> None:
        told = {(incident.kind, incident.where) for incident in self._coordinator.incidents}
        for part in self._ranks.gather_records(Incident, found):
            for incident in part:
                self._kinds_told.add(incident.kind)
                if (incident.kind, incident.where) not in told:
                    told.add((incident.kind, incident.where))
                    self._coordinator.note(incident)
