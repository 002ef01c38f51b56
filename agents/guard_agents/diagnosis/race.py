"""Trains from before a fault to past it under other settings, lap by lap, for the policy to choose."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from statistics import fmean, median

from guard.config import GuardConfig
from guard.detectors.damage import DamageDetector
from guard.policy import race_rules
from guard.policy.case import Case
from guard.policy.requests import LapRequest, next_lap
from guard.records import Fault, Lap
from guard.text.progress import SlowWork
from guard_agents.comm.collectives import Collectives
from guard_agents.diagnosis.gauges import Gauges
from guard_agents.diagnosis.obstacles import Inconclusive, Interrupted, holding_signals
from guard_agents.diagnosis.replayer import Replayer
from guard_agents.diagnosis.signs import SignWatch
from guard_agents.model.state_tree import Tree
from guard_agents.step.detectors import Detectors
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult
from guard_agents.step.verdict import Verdict

_FIRST_STEPS = 10
_LAST_STEPS = 40
_MOST_BAD_BATCHES = 5
_HOPELESS_RISE = 10
_ROUNDING = 1e-3
_LOSS = attrgetter("loss")

Measure = Callable[[Verdict], float | None]
"""What a step was worth, with lower being better."""


@dataclass
class _RunningLap:
    """What a lap has shown so far."""

    request: LapRequest
    measure: Measure
    detector: DamageDetector = field(default_factory=DamageDetector)
    verdicts: dict[int, Verdict] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    bad_batches: int = 0
    has_failed: bool = False
    sign: str | None = None
    state_at_end: Tree | None = None
    """Before the cool-down, if the run could go on from there."""

    @property
    def is_given_up(self) -> bool:
        return self.has_failed or self.sign is not None

    def as_record(self) -> Lap:
        judged = self.request.cool_down_steps // 2 or _LAST_STEPS
        return Lap(
            entry=self.request.entry,
            end=self.request.end,
            steps=len(self.verdicts) + self.bad_batches,
            first_loss=median(self.losses[:_FIRST_STEPS] or [0.0]),
            last_loss=None if self.is_given_up else fmean(self.losses[-judged:]),
            sign=self.sign,
        )


class Race:
    """Runs the laps that the policy asks for. Every rank makes the same calls."""

    def __init__(
        self,
        config: GuardConfig,
        replayer: Replayer,
        gauges: Gauges,
        signs: SignWatch,
        detectors: Detectors,
        progress: Progress,
        ranks: Collectives,
    ) -> None:
        self._config = config
        self._replayer = replayer
        self._gauges = gauges
        self._signs = signs
        self._detectors = detectors
        self._progress = progress
        self._ranks = ranks
        self._contenders: dict[str, _RunningLap] = {}
        """By their entries, those that have finished and may win, until the decision is carried out."""

    def after_proven_fault(self, fault: Fault, measure: Measure = _LOSS) -> Fault:
        """Add the laps to the evidence. That leaves the run anywhere, as the policy is bound to roll it back.

        After a SIGTERM the policy decides on the laps that have ended.
        """
        start: Tree | None = None
        try:
            while (request := self._next_lap(fault)) and self._replayer.can_rewind:
                start = start or self._replayer.state_at(request.start)
                lap = _RunningLap(request, measure)
                self._train(lap, self._replayer.train_to(start, request.end, request.overrides))
                if not (lap.losses or lap.has_failed):
                    raise Inconclusive("no step was left to try it on")
                fault = with_lap(fault, lap.as_record())
        except Inconclusive as obstacle:
            return with_remark(fault, f"a trial of a lower learning rate could not run ({obstacle})")
        return fault

    def after_sign(self, fault: Fault) -> Fault:
        """Add the laps to the evidence, and leave every bit of the run as it was, since it may be healthy."""
        allowed = with_allowance(fault, self._config, self._signs.spent)
        needs_none = race_rules.needs_no_race(Case(fault, self._progress.overrides, self._config))
        was_interrupted = False
        if not needs_none and self._next_lap(allowed) is not None:
            try:
                fault = self._race_in_a_sandbox(allowed)
            except Inconclusive as obstacle:
                self._contenders = {}
                was_interrupted = isinstance(obstacle, Interrupted)
                fault = not_raced(fault, obstacle)
        self._signs.after_race(fault, was_interrupted=was_interrupted)
        return fault

    def take_over_from_winner(self) -> bool:
        """After a rollback, go on from the end of the lap that has won, and do not train its steps twice."""
        lap = next(iter(self._contenders.values()), None)
        self._contenders = {}
        progress = self._progress
        if lap is None or lap.state_at_end is None:
            return False
        if progress.index != lap.request.start or progress.overrides != lap.request.overrides:
            return False
        for step, verdict in lap.verdicts.items():
            if step < lap.request.end:
                self._detectors.observe(step, verdict)
                self._signs.note_step(step, verdict)
        self._signs.take_over(lap.detector)
        self._replayer.go_on_from(lap.state_at_end)
        return True

    def _next_lap(self, fault: Fault) -> LapRequest | None:
        return next_lap(fault, self._progress.overrides, self._config)

    def _race_in_a_sandbox(self, fault: Fault) -> Fault:
        replayer = self._replayer
        step = fault.incident.step
        self._contenders = {}
        with racing(fault, self._ranks) as work, replayer.excursion() as present:
            starts = {step: present}
            while request := self._next_lap(fault):
                lap = _RunningLap(request, _LOSS)
                if request.start != step:
                    self._keep_only_winner(fault)  # so that the other copies of the state are freed first
                if request.start not in starts:
                    starts[request.start] = replayer.exact_state_at(request.start)
                work.now_at(
                    f"training steps {request.start} to {step} {race_rules.describe_entry(request.entry)}"
                )
                self._run_to_the_present(lap, starts[request.start])
                self._cool_down(lap)
                fault = with_lap(fault, lap.as_record())
        self._keep_only_winner(fault)
        return fault

    def _keep_only_winner(self, fault: Fault) -> None:
        winner = race_rules.standing(Case(fault, self._progress.overrides, self._config)).winner
        entry = None if winner is None else winner.entry
        self._contenders = {name: lap for name, lap in self._contenders.items() if name == entry}

    def _run_to_the_present(self, lap: _RunningLap, start: Tree) -> None:
        request = lap.request
        self._train(lap, self._replayer.train_to(start, request.end, request.overrides))
        if request.start == request.end or lap.is_given_up:
            return
        self._contenders[request.entry] = lap
        if not lap.bad_batches:
            with contextlib.suppress(Inconclusive):  # with no room for a copy, the steps are trained again
                lap.state_at_end = self._replayer.copy_to_go_on_from()

    def _cool_down(self, lap: _RunningLap) -> None:
        request = lap.request
        if lap.is_given_up:
            return
        steps = request.cool_down_steps
        end = request.end + steps
        judged_before = len(lap.losses)
        cooling = self._replayer.train_on(end, request.overrides, lambda step: (end - step) / steps)
        self._train(lap, cooling, heeds_layers=False)
        if not lap.is_given_up and len(lap.losses) - judged_before < steps // 2:
            raise Inconclusive("the run is about to end")

    def _train(self, lap: _RunningLap, steps: Iterator[StepResult], *, heeds_layers: bool = True) -> None:
        while not lap.is_given_up:
            is_sampled = heeds_layers and lap.detector.is_due
            with self._gauges.sampling() if is_sampled else contextlib.nullcontext():
                result = next(steps, None)
            if result is None:
                return
            if result.verdict.failed:  # the run itself would skip a few of these
                lap.bad_batches += 1
                is_undone = self._replayer.undo_if_vetoed(result)
                lap.has_failed = lap.bad_batches > _MOST_BAD_BATCHES or not is_undone
            else:
                self._note_step(lap, result, is_sampled=is_sampled)

    def _note_step(self, lap: _RunningLap, result: StepResult, *, is_sampled: bool) -> None:
        request, step, verdict = lap.request, result.context.index, result.verdict
        if request.cool_down_steps and request.start < request.end and not lap.verdicts:
            self._require_same_step(step, verdict, request)
        lap.verdicts[step] = verdict
        if (loss := lap.measure(verdict)) is not None:
            lap.losses.append(loss)
            lap.has_failed = _is_hopeless(lap.losses)
        if step >= request.end or not math.isfinite(verdict.loss):
            return
        lap.detector.note_loss(verdict.loss)
        sign = lap.detector.judge(self._gauges.take()) if is_sampled else None
        if sign is not None and request.heeds_signs:
            lap.sign = sign.name

    def _require_same_step(self, step: int, verdict: Verdict, request: LapRequest) -> None:
        """A race is unfair if the objective or the schedule hangs on state that has not gone back."""
        mark = self._signs.mark_at(step)
        changes = request.overrides.latest.differences_from(self._progress.overrides.settings_at(step))
        if mark is None:
            raise Inconclusive(f"the run has no record of step {step}")
        is_same_loss = math.isclose(verdict.loss, mark.loss, rel_tol=_ROUNDING)
        may_differ = not changes.keys() <= race_rules.OF_THE_UPDATE
        if not (is_same_loss or may_differ) or not math.isclose(
            verdict.lr or 0, mark.lr or 0, rel_tol=_ROUNDING
        ):
            raise Inconclusive(f"step {step} has another loss or learning rate when it is run again")


@contextlib.contextmanager
def racing(fault: Fault, ranks: Collectives) -> Iterator[SlowWork]:
    """Put this around the laps that a sign has started. It shows their progress, and holds signals back."""
    what = f"trying other settings at step {fault.incident.step}, since {fault.incident.headline}"
    with holding_signals(), SlowWork(what, shown=ranks.rank == 0) as work:
        yield work


def with_allowance(fault: Fault, config: GuardConfig, spent: int) -> Fault:
    allowance = race_rules.allowance(config, fault.incident.step, spent)
    return fault.replace(evidence=fault.evidence.replace(race_allowance=allowance))


def not_raced(fault: Fault, obstacle: object) -> Fault:
    return with_remark(fault, f"the guard could not test whether this harms the model ({obstacle})")


def with_lap(fault: Fault, lap: Lap) -> Fault:
    laps = (*fault.evidence.laps, lap)
    return fault.replace(evidence=fault.evidence.replace(laps=laps))


def with_remark(fault: Fault, remark: str) -> Fault:
    return fault.replace(incident=fault.incident.adding(evidence=remark))


def _is_hopeless(losses: list[float]) -> bool:
    usual = max(map(abs, losses[:_FIRST_STEPS]))
    return min(losses[-_FIRST_STEPS:]) > _HOPELESS_RISE * usual
