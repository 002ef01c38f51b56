"""What a script or a trainer may ask of its run, and tell it, apart from the steps themselves."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any

from guard.detectors.horizons import HISTORY_POINTS
from guard.detectors.rise import SHARE_OF_BASELINE
from guard.detectors.robust import noise
from guard.errors import UsageError
from guard.records import Action, Incident, Kind
from guard.text.messages import compose, in_retrospect
from guard_agents.control.client import CoordinatorClient
from guard_agents.engine.between_steps import BetweenSteps
from guard_agents.engine.signals import SignalRelay
from guard_agents.model.watched import Watched
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.restore.verification import Verifier
from guard_agents.step.detectors import Detectors
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepRunner

_NOT_SHOWN_BY_THE_LOSS = (
    Kind.COMMAND,
    Kind.REPLICA_MISMATCH,
    Kind.FAULTY_HOST,
    Kind.METRIC_COLLAPSE,
    Kind.DAMAGE,
)
_STEPS_FOR_NOISE = 30
_STEPS_FOR_A_LEVEL = 9
_SIGMAS_OF_A_JUMP = 6
_SIGMAS_OF_A_LEVEL = 2


class Controls:
    """The engine's side of `guard.Run`."""

    def __init__(
        self,
        name: str,
        user_state: dict[str, Any],
        progress: Progress,
        runner: StepRunner,
        between: BetweenSteps,
        relay: SignalRelay,
        detectors: Detectors,
        verifier: Verifier,
        applier: SettingsApplier,
        watched: Watched,
        coordinator: CoordinatorClient,
    ) -> None:
        self.name = name
        self.user_state = user_state
        self._progress = progress
        self._runner = runner
        self._between = between
        self._relay = relay
        self._detectors = detectors
        self._verifier = verifier
        self._applier = applier
        self._watched = watched
        self._coordinator = coordinator

    @property
    def index(self) -> int:
        """Inside a step, its position, also in a replay. Outside, that of the next step."""
        running = self._runner.running_index
        return self._progress.index if running is None else running

    @property
    def settled_before(self) -> int:
        """Training has stayed well after every earlier step."""
        return self._detectors.settled_before

    @property
    def high_since(self) -> int | None:
        """The onset of a clear rise of the loss that has had no verdict yet."""
        return self._detectors.high_since

    @property
    def holds_an_alarm(self) -> bool:
        """Whether the answer to that rise waits for the end of a ramp of the learning rate."""
        return self._detectors.holds_an_alarm

    @property
    def rising_since(self) -> int | None:
        """The step since which the loss or the gradient norm has been climbing abnormally, if it has."""
        return self._detectors.rising_since

    @property
    def floor(self) -> int:
        """No rollback goes to before this step."""
        return self._progress.floor

    def reach_back_to(self, step: int) -> None:
        """Let a rollback go as far as this step of an earlier start, whose very state has been resumed."""
        self._progress.floor = min(self._progress.floor, step)

    def trends(self) -> dict[str, Any]:
        """Return what the detectors have learnt, as JSON."""
        steps = range(self.index - HISTORY_POINTS, self.index)
        losses = [[step, loss] for step in steps for loss in self._detectors.losses(step, step + 1)]
        return {"detectors": self._detectors.state_dict(), "losses": losses}

    def recall_trends(self, trends: Mapping[str, Any]) -> None:
        """Have the detectors go on from the `trends` of an earlier start."""
        if len(trends["detectors"]["baselines"]) == len(self._watched.optimizers):
            self._detectors.load_state_dict(trends["detectors"])
            self._detectors.recall_losses(dict(trends["losses"]))

    @property
    def onset(self) -> int:
        """Of the fault that the latest remedy was for."""
        remedy = self._progress.overrides.remedies[-1]
        return remedy.from_step if remedy.kind is Kind.COMMAND else remedy.onset

    def may_be_spoilt(self, step: int) -> bool:
        """Tell whether the fault of the latest remedy had reached the weights before this step."""
        remedy = self._progress.overrides.remedies[-1]
        if remedy.kind in _NOT_SHOWN_BY_THE_LOSS:
            return True
        return self.may_have_risen(self._progress.floor or remedy.from_step, step)

    def has_rate_jumped_near(self, onset: int) -> bool:
        """Tell whether the script raised its learning rate, at about this step, above any it had before."""
        return self._detectors.rate_known_to_work(onset) is not None

    def may_have_risen(self, sound_at: int, step: int) -> bool:
        """Tell whether the loss was up by this step, or nothing is known of it.

        A rise is dated only roughly, so the losses up to this very step decide. Later ones are those of later
        weights.
        """
        sound = self._detectors.loss_near(sound_at)
        own = self._detectors.losses(step, step + 1)
        if not own or sound is None or not self._detectors.judges_loss:
            return True
        least_rise = SHARE_OF_BASELINE * abs(sound)
        sigma = noise(self._detectors.losses(sound_at - _STEPS_FOR_NOISE, sound_at + 1))
        # The losses up to an earlier rollback are those of weights that were given up.
        remedies = self._progress.overrides.remedies
        restarts = [remedy.seen_at + 1 for remedy in remedies if remedy.rolled_back and remedy.seen_at < step]
        latest = self._detectors.losses(max([step + 1 - _STEPS_FOR_A_LEVEL, *restarts]), step + 1)
        has_jumped = own[0] - sound > max(least_rise, _SIGMAS_OF_A_JUMP * sigma)
        has_level = len(latest) == _STEPS_FOR_A_LEVEL
        has_crept_up = has_level and median(latest) - sound > max(least_rise, _SIGMAS_OF_A_LEVEL * sigma)
        return has_jumped or has_crept_up

    def count_steps(self, steps: int) -> None:
        """Move on by so many steps, which a script has made although the session has not counted them."""
        self._progress.index += steps
        self._progress.updates += steps

    @property
    def incidents(self) -> Sequence[Incident]:
        return self._coordinator.incidents

    def start_at(self, index: int) -> None:
        """For a new run whose script has loaded a checkpoint of its own."""
        self._progress.start_at(index)

    def report(self, metrics: Mapping[str, float]) -> None:
        self._relay.report(metrics)
        self._detectors.note_metrics(metrics)

    def note_logged(self, scalars: Mapping[str, float]) -> None:
        """Hand on what the script has logged. Unlike `report`, it says nothing of a checkpoint's health."""
        if scalars:
            self._detectors.note_metrics(scalars)

    def expect_change(self) -> None:
        self._relay.expect_change()

    def expect_new_rate(self) -> None:
        """Take note that the script has resumed with another learning rate. Every rank calls this."""
        self._detectors.expect_new_rate()

    def set_probe(self, outputs: Callable[[], Any] | None) -> None:
        self._verifier.probe = outputs

    def warn(self, kind: Kind, text: str, *, topic: str | None = None, where: str | None = None) -> None:
        self._coordinator.warn(kind, self.index, text, topic=topic, where=where)

    def name_checkpoint(self, sentence: str) -> Incident | None:
        """Add the checkpoint to use to the latest rollback or halt, and return that. A collective."""
        for incident in reversed(self.incidents):
            if Action.ROLLBACK in incident.actions or Action.HALT in incident.actions:
                amended = incident.adding(checkpoint=in_retrospect(sentence))
                self._coordinator.correct(amended)
                return amended
        return None

    def warn_alone(self, kind: Kind, text: str, *, topic: str) -> None:
        """On any one rank. Only rank 0's warning is recorded."""
        self._coordinator.note(Incident(step=self.index, kind=kind, message=compose(text)), topic=topic)

    def reset_optimizer(self, names: Sequence[str]) -> None:
        if self._runner.running_index is not None:
            raise UsageError("call run.reset_optimizer between steps, not inside one")
        self._between.notice_outside_changes()
        if unknown := [name for name in names if not self._watched.keys_at([name])]:
            raise UsageError(f"no watched module or parameter is called {unknown[0]!r}")
        self._applier.reset_optimizers(self._watched.keys_at(names or ["*"]))
        self._between.request_snapshot()
        self._relay.expect_change()
        text = f"the script reset the optimizer's state for {', '.join(names) or 'all parameters'}"
        self._coordinator.warn(Kind.COMMAND, self.index, text, actions=(Action.RESET_OPTIMIZER,))
