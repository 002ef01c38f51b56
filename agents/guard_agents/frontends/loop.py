"""The guarded loop: fetch, step, check, agree, and then commit or recover."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from guard.detectors import Alarm
from guard.records import (
    Action,
    Activity,
    Directive,
    Evidence,
    Fault,
    Incident,
    Kind,
    Phase,
    Step,
    StepReport,
)
from guard_agents.data.feed import Batch, Feed
from guard_agents.diagnosis.diagnosis import Inquiry, first_sight
from guard_agents.diagnosis.experiments import Failure
from guard_agents.diagnosis.replayer import NoWayBack, Rewinder
from guard_agents.diagnosis.repro import save_repro
from guard_agents.engine.assembly import Agent
from guard_agents.step.checks import Sighting
from guard_agents.step.runner import Result


class Loop:
    def __init__(self, agent: Agent, step_fn: Callable[[Any], Any], feed: Feed, steps: int | None) -> None:
        self._agent = agent
        self._state, self._stepper, self._upkeep = agent.state, agent.stepper, agent.upkeep
        self._step_fn = step_fn
        self._feed = feed
        self._steps = steps
        self._rewinder = Rewinder(step_fn, feed, agent.stepper, agent.state, agent.points, agent.heartbeat)
        self._inquiry = Inquiry(step_fn, feed, agent.stepper, agent.state, self._rewinder)
        self._earlier_batch: Batch | None = None
        self._observes_only = agent.config.mode == "observe"
        self._first_update = agent.state.updates

    def __iter__(self) -> Iterator[Step]:
        state, heartbeat = self._state, self._agent.heartbeat
        while True:
            started, heartbeat.step = time.monotonic(), state.index
            heartbeat.enter(Activity.SAVING)
            batch = self._next_batch()
            if batch is None:
                if self.finish():
                    return
            elif (step := self.take(batch, started)) is not None:
                heartbeat.enter(Activity.USER_CODE)
                yield step

    def take(self, batch: Batch, started: float) -> Step | None:
        """Train on the batch of the next position. None if it was skipped or the run rolled back."""
        state = self._state
        if self._feed.cursor.can_rewind and state.index in state.overrides.skipped:
            self._stepper.effects.arrive_at(state.index, state.overrides)
            state.index += 1
            return None
        return self._take_step(batch, started)

    def finish(self, *, save_again: bool = False) -> bool:
        """False if the last audit has rolled the run back."""
        self._agent.heartbeat.enter(Activity.SAVING)
        has_trained = self._state.updates != self._first_update
        return self._upkeep.finish(save_again=has_trained and (save_again or self._feed.has_callback))

    def _next_batch(self) -> Batch | None:
        state, feed = self._state, self._feed
        if self._steps is not None and state.index >= self._steps:
            if feed.cursor.at_known_end and not feed.cursor.epoch_closed:
                feed.close_epoch()
            return None
        self._upkeep.before_step()
        feed.lost_batches |= self._agent.recovery.rollbacks > 0
        return None if self._upkeep.stopped else feed.next(state.index)

    def _take_step(self, batch: Batch, started: float) -> Step | None:
        state, stepper = self._state, self._stepper
        limits: list[float] | None = stepper.trends.limits
        announced = False
        while True:
            result = self._attempt(batch, limits)
            verdict, alarm = result.verdict, None
            if not verdict.failed or self._observes_only:
                alarm = stepper.trends.observe(state.index, verdict)
                collapsing = alarm is not None and alarm.kind is Kind.SCALE_COLLAPSE and verdict.overflowed
                if not collapsing or self._observes_only:
                    return self._commit(batch, result, alarm, started)
            if verdict.signals.expects_change and alarm is None and not announced:
                self._rewinder.take_back(result)  # it was judged by baselines that no longer hold
                limits, announced = None, True
                continue
            index = state.index
            directive = self._recover(batch, result, alarm)
            actions = directive.incident.actions
            if directive.rollback_to is not None:
                return None
            if Action.SKIP in actions:
                state.index += state.index == index
                return None
            limits = limits if actions else None

    def _attempt(self, batch: Batch, limits: list[float] | None) -> Result:
        state, stepper = self._state, self._stepper
        settings = stepper.effects.arrive_at(state.index, state.overrides)
        stepper.undo.capture()
        if stepper.ddp.needs_warming(state.updates):
            with self._rewinder.leaving_no_trace():
                throwaway = partial(self._step_fn, batch.copy())
                self._rewinder.take_back(stepper.run(throwaway, state.index, settings, veto_all=True))
        step = partial(self._step_fn, batch.take())
        try:
            result = stepper.run(step, state.index, settings, limits=limits, signals=self._upkeep.signals)
        except BaseException:
            self._feed.cursor.put_back()  # the user may catch this, and call `train` again
            raise
        self._upkeep.hear(result.verdict.signals)
        return result

    def _commit(self, batch: Batch, result: Result, alarm: Alarm | None, started: float) -> Step | None:
        agent, state, (attempt, verdict) = self._agent, self._state, result
        index = state.index
        self._rewinder.note_step()
        self._feed.note_use(batch)
        self._earlier_batch = batch
        state.index, state.updates = index + 1, state.updates + 1
        if verdict.failed:
            self._report_unhindered(index, result)
        else:
            agent.auditor.observe(index, result)
        self._upkeep.after_step()
        seconds = time.monotonic() - started
        report = StepReport(
            step=index,
            revision=state.overrides.revision,
            time=time.time(),
            seconds=seconds,
            guard_seconds=max(0.0, seconds - attempt.seconds - agent.heartbeat.fetch_seconds),
            loss=verdict.loss,
            grad_norm=verdict.grad_norm,
            lr=verdict.lr and verdict.lr * attempt.passage.settings.lr_factor,
            loss_scale=verdict.scale,
            sparsity=verdict.sparsity,
        )
        agent.coordinator.report(report)
        step = Step(index, self._feed.cursor.epoch, verdict.loss, attempt.metrics)
        return None if alarm is not None and agent.recovery.answer_alarm(alarm) else step

    def _report_unhindered(self, index: int, result: Result) -> None:
        """In `observe` mode nothing is replayed, so the incident says what the cheap checks saw."""
        sighting, rank = first_sight(result, self._stepper)
        where = self._stepper.watched.where(next(iter(sighting.keys), None))
        incident = Incident(
            step=index,
            kind=sighting.kind,
            message=sighting.text,
            rank=rank,
            phase=sighting.phase,
            where=where,
        )
        self._agent.recovery.resolve(Fault(incident=incident, evidence=Evidence(onset=index)))

    def _recover(self, batch: Batch, result: Result, alarm: Alarm | None) -> Directive:
        agent, index = self._agent, self._state.index
        agent.heartbeat.enter(Activity.RECOVERING)
        if alarm is None:
            sighting, rank = first_sight(result, self._stepper)
        else:
            sighting, rank = Sighting(alarm.kind, Phase.BACKWARD, alarm.message), None
        failure = Failure(index, sighting, rank, batch, self._earlier_batch)
        try:
            onset = alarm.onset if alarm else None
            fault = self._inquiry.investigate(
                result, failure, agent.recovery.context, agent.auditor.stale_masks, onset
            )
        except NoWayBack:
            agent.recovery.halt_with_no_way_back(
                Incident(step=index, kind=sighting.kind, message=sighting.text)
            )
        self._save_repro(fault.incident, batch)
        directive = agent.recovery.resolve(fault, put_back=partial(self._feed.put_back, self._state.index))
        assert directive is not None
        return directive

    def _save_repro(self, incident: Incident, batch: Batch) -> None:
        agent, overrides = self._agent, self._state.overrides
        older = [
            report.name for report in agent.points.durable.usable(overrides) if report.step <= incident.step
        ]
        if agent.ranks.rank == (incident.rank or 0) and agent.config.repro.max_size:
            save_repro(
                agent.folder,
                agent.config.repro,
                incident,
                batch=batch.pristine,
                rng=self._stepper.undo.rng,
                settings=overrides.settings_at(incident.step),
                checkpoint=next(iter(older), None),
            )
