"""Finds a stretch of data that has harmed the model, once it has ended."""

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from statistics import fmean

from guard.config import GuardConfig
from guard.detectors import stretches
from guard.detectors.history import BLOCK
from guard.detectors.state import Stateful
from guard.records import Comparison, Evidence, Fault, Incident, Kind
from guard.text.messages import compose
from guard_agents.comm.collectives import Collectives
from guard_agents.data.digest import digest
from guard_agents.diagnosis.earlier_weights import EarlierWeights
from guard_agents.diagnosis.obstacles import Inconclusive, holding_signals
from guard_agents.diagnosis.replayed_losses import LatestSteps, PastStep, run_again
from guard_agents.diagnosis.replayer import Replayer
from guard_agents.diagnosis.samples import MOST_SAMPLES, with_samples
from guard_agents.step.detectors import Detectors
from guard_agents.step.progress import Progress

_SHORTEST = 12
_LONGEST = 200
"""Beyond that it is a change of the data, and the restore points from before it may be gone."""
_FEWEST_STEPS_AFTER = 2
_HARMED = 1.1


@dataclass
class Stretch(Stateful):
    """The stretch that is being followed. It is saved with the run."""

    start: int | None = None
    """None while there is none."""
    usual_loss: float = 0.0
    stuck_on: int | None = None
    """The digest of this rank's batch, if that repeats. None for a stretch with a high loss."""
    samples: list[int] = field(default_factory=list)
    quiet_until: int = 0


class StretchWatch:
    """Looks at the loss every few steps, and at batches only after it has left its level.

    Every rank makes the same calls.
    """

    def __init__(
        self,
        config: GuardConfig,
        stretch: Stretch,
        latest: LatestSteps,
        replayer: Replayer,
        weights_before: Callable[[int], tuple[EarlierWeights, float]],
        detectors: Detectors,
        progress: Progress,
        ranks: Collectives,
    ) -> None:
        self._config = config
        self._stretch = stretch
        self._latest = latest
        self._replayer = replayer
        self._weights_before = weights_before
        self._detectors = detectors
        self._progress = progress
        self._ranks = ranks
        self._fewest_steps_after = _FEWEST_STEPS_AFTER

    @property
    def is_open(self) -> bool:
        """Whether a stretch is being followed."""
        return self._stretch.start is not None

    @property
    def is_due(self) -> bool:
        """Whether `look` is to be called after the step that has just been accepted."""
        return self._progress.index % BLOCK == 0 and self._detectors.judges_loss

    def look(self, untrained_loss: float, *, is_urgent: bool) -> Fault | None:
        """Return a fault for a bad stretch that has just ended.

        If it `is_urgent`, the weights are about to be blamed, and one sound batch has to show the end.
        """
        self._fewest_steps_after = 1 if is_urgent else _FEWEST_STEPS_AFTER
        now = self._progress.index
        stretch = self._stretch
        if stretch.start is None:
            if now >= stretch.quiet_until:
                self._open(now, untrained_loss)
            return None
        try:
            return self._follow(stretch.start, now, untrained_loss)
        except Inconclusive:
            self._close()
            return None

    def _open(self, now: int, untrained_loss: float) -> None:
        losses = self._detectors.losses(now - stretches.USUAL_STEPS - 2 * stretches.LATEST_STEPS, now)
        departure = stretches.departure(
            losses[-stretches.USUAL_STEPS - stretches.LATEST_STEPS :], untrained_loss
        )
        if departure is None or self._ranks.any(self._detectors.is_adversarial):
            return
        stretch = self._stretch
        steps = self._latest.on_all(self._ranks)
        digests = [_digest_of(step) for step in steps]
        repeats = min(self._ranks.gather(_repeats_at_end(digests)))
        if repeats >= departure.steps:
            stretch.start = steps[-repeats].position
            stretch.stuck_on = digests[-1]
        elif departure.is_up and len(steps) > departure.steps:
            # Its first batches may have been skipped for their gradients.
            stretch.start = steps[-departure.steps - 1].position + 1
        else:
            return
        stretch.usual_loss = departure.usual
        self._note_samples([step for step in steps if step.position >= stretch.start])

    def _follow(self, start: int, now: int, untrained_loss: float) -> Fault | None:
        if now - start > _LONGEST or start < self._progress.floor:
            raise Inconclusive("the stretch cannot be taken back")
        steps = [step for step in self._latest.on_all(self._ranks) if step.position >= start]
        if len(steps) <= _FEWEST_STEPS_AFTER:
            raise Inconclusive("too few batches are kept")
        if self._stretch.stuck_on is None:
            return self._follow_high_loss(start, steps, untrained_loss)
        return self._follow_stuck_reader(start, steps)

    def _follow_high_loss(self, start: int, steps: list[PastStep], untrained_loss: float) -> Fault | None:
        """A harmed model does badly on sound data too, so only earlier weights show where this ends."""
        usual = self._stretch.usual_loss
        logged = [step.loss for step in steps]
        if not stretches.is_like_untrained(logged[:3], untrained_loss):
            raise Inconclusive("the model is learning this data")
        step, earlier = self._on_earlier_weights(start, steps, lambda loss: stretches.is_high(loss, usual))
        if len(earlier) < self._fewest_steps_after:
            self._note_samples(steps[: len(steps) - len(earlier)])
            return None
        if len(earlier) == len(steps):
            raise Inconclusive("the earlier weights do well on this data, so the rise is the weights'")
        after = steps[-len(earlier) :]
        losses = self._detectors.losses(start, after[0].position)
        if len(losses) < _SHORTEST or not stretches.was_not_learnt(losses, untrained_loss):
            raise Inconclusive("the model was learning this data")
        self._note_samples(steps[: -len(earlier)])
        text = (
            f"on the data of steps {start} to {after[0].position - 1} the loss went from {usual:.3g} to "
            f"{fmean(losses[-BLOCK:]):.3g}, and stayed no better than an untrained model's"
        )
        return self._as_fault(text, "garbage_data", start, after, _compared(step, after, earlier))

    def _follow_stuck_reader(self, start: int, steps: list[PastStep]) -> Fault | None:
        own = sum(_digest_of(step) != self._stretch.stuck_on for step in steps)
        moved_on = max(self._ranks.gather(own))
        if moved_on < self._fewest_steps_after:
            return None
        after = steps[-moved_on:]
        end = after[0].position
        if end - start < _SHORTEST:
            raise Inconclusive("a batch may be used a few times on purpose")
        comparison = None
        if self._may_probe:
            step, earlier = self._on_earlier_weights(start, after, lambda loss: False)
            comparison = _compared(step, after, earlier)
        return self._as_fault(
            f"steps {start} to {end - 1} all had the same batch", "stuck_reader", start, after, comparison
        )

    @property
    def _may_probe(self) -> bool:
        return self._replayer.may_race and bool(self._config.race_steps) and self._config.mode == "repair"

    def _on_earlier_weights(
        self, start: int, steps: list[PastStep], stops_at: Callable[[float], bool]
    ) -> tuple[int, list[float]]:
        """Return the step of the weights from before `start`, and their losses from the last batch back."""
        if not self._may_probe:
            raise Inconclusive("the step may not be run again")
        weights, _ = self._weights_before(start)
        losses: list[float] = []
        with holding_signals(), self._replayer.sandbox(holds_counters=True) as sandbox:
            for step in reversed(steps):
                verdict = run_again(step, weights.put_in, sandbox, self._replayer)
                if verdict.failed or stops_at(verdict.loss):
                    break
                losses.append(verdict.loss)
        return weights.step, losses

    def _as_fault(
        self, text: str, cause: str, start: int, after: list[PastStep], comparison: Comparison | None
    ) -> Fault | None:
        samples = [index for of_a_rank in self._ranks.gather(self._stretch.samples) for index in of_a_rank]
        self._close()
        if comparison is not None:
            if not comparison.logged > _HARMED * comparison.earlier:
                return None
            harm = (
                f"on the batches after them, the loss is {comparison.logged:.3g} with the current weights "
                f"and {comparison.earlier:.3g} with the weights of step {comparison.step}"
            )
            text = compose(text, evidence=harm)
        incident = with_samples(
            Incident(step=self._progress.index, kind=Kind.BAD_STRETCH, message=text), samples, ()
        )
        evidence = Evidence(onset=start, stretch_end=after[0].position, cause=cause, comparison=comparison)
        return Fault(incident=self._ranks.share(Incident, [incident])[0], evidence=evidence)

    def _note_samples(self, steps: list[PastStep]) -> None:
        samples = self._stretch.samples
        for step in steps:
            if len(samples) >= MOST_SAMPLES:
                return
            indices = (
                index for part in step.batch.parts for index in part.indices if isinstance(index, Integral)
            )
            samples += [index for index in dict.fromkeys(map(int, indices)) if index not in samples]

    def _close(self) -> None:
        self._stretch.load_state_dict({"quiet_until": self._progress.index + stretches.USUAL_STEPS})


def _digest_of(step: PastStep) -> int:
    return digest([part.value for part in step.batch.parts], reads_devices=True)


def _repeats_at_end(digests: list[int]) -> int:
    """Return how many of the last batches are one and the same, if those before them all differ."""
    before = [value for value in digests if value != digests[-1]]
    is_new = len(before) > 1 and len(set(before)) == len(before) and digests[: len(before)] == before
    return len(digests) - len(before) if is_new else 0


def _compared(step: int, after: list[PastStep], earlier: list[float]) -> Comparison:
    if not earlier:
        raise Inconclusive("the step fails on the earlier weights")
    logged = fmean(past.loss for past in after)
    return Comparison(step=step, logged=logged, present=logged, earlier=fmean(earlier))
