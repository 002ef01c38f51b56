"""One run of the step on all ranks, be it for real, in a replay or as an experiment."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

from guard.records import Activity, Overrides, Settings
from guard_agents.comm.collectives import Collectives
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.parallel.topology import Topology
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.step.checks import StepChecks
from guard_agents.step.context import StepContext
from guard_agents.step.device_clock import DeviceClock
from guard_agents.step.edits import ScriptWrites, Writes
from guard_agents.step.errors import StepErrors, symptom_of
from guard_agents.step.gate import Gate
from guard_agents.step.metrics import MonitoredMetrics
from guard_agents.step.reads import Reads
from guard_agents.step.undo import Undo
from guard_agents.step.verdict import Signals, Verdict
from guard_agents.step.vigilance import Vigilance


class StepResult(NamedTuple):
    """One run of the step: this rank's view, and the common one."""

    context: StepContext
    verdict: Verdict


class StepRunner:
    """Opens the gate, and after the user's code checks what it did and has the ranks agree."""

    def __init__(
        self,
        gate: Gate,
        checks: StepChecks,
        errors: StepErrors,
        metrics: MonitoredMetrics,
        undo: Undo,
        writes: ScriptWrites,
        vigilance: Vigilance,
        applier: SettingsApplier,
        topology: Topology,
        ranks: Collectives,
        heartbeat: Heartbeat,
        *,
        observes_only: Callable[[], bool],
    ) -> None:
        self._gate = gate
        self._agreement = gate.agreement
        self._checks = checks
        self._errors = errors
        self._metrics = metrics
        self._undo = undo
        self._writes = writes
        self._vigilance = vigilance
        self._applier = applier
        self._topology = topology
        self._ranks = ranks
        self._heartbeat = heartbeat
        self._no_limits = [math.inf] * gate.optimizer_count
        self._observes_only = observes_only
        self._in_effect = ExitStack()
        self._context: StepContext | None = None
        self.real_context: StepContext | None = None
        """That of the latest run of the step that was no replay."""
        self.on_suspicion: Callable[[], None] = lambda: None
        """Called where the real run of a step leaves out an update for gradients that are finite."""
        gate.on_suspicion = self._note_suspicion
        self._started = 0.0
        self._clock = DeviceClock(gate.device, uses_events=ranks.size > 1 and gate.device.type != "cpu")
        topology.backward.after_own_work, heartbeat.is_device_behind = self._clock.stop, self._clock.is_behind

    @property
    def running_index(self) -> int | None:
        """The position that the user's code is to see while it runs. None between steps."""
        return None if self._context is None else self._context.index

    @property
    def skips_errors(self) -> bool:
        """Whether a batch may be skipped for an error that no bad value explains."""
        return self._errors.may_skip

    @property
    def step_writes_weights(self) -> bool:
        """Whether the step changes weights apart from its update, so that a veto does not undo it."""
        return self._writes.step_writes_weights

    def has_written_weights_in(self, index: int) -> bool:
        """Tell whether the real run of this step wrote weights apart from its update, as a replay will."""
        real = self.real_context
        return real is not None and real.index == index and real.wrote_weights

    def attached(self) -> AbstractContextManager[None]:
        """Hook into the layouts, for steps that run on this thread."""
        self._heartbeat.follow_this_thread()
        return self._topology.attached()

    @contextmanager
    def without_trace(self) -> Iterator[None]:
        self._undo.capture()
        yield
        self._undo.accept_new_attributes()
        self._undo.apply()

    def prepare(self, index: int, overrides: Overrides) -> None:
        """Make the changes that are due before this step, and the copies that can take it back."""
        if self._applier.may_write(overrides):
            self._writes.pause()
        self.apply_settings(index, overrides)
        self.copy_for_undo()

    def apply_settings(self, index: int, overrides: Overrides) -> None:
        self._applier.arrive_at(index, overrides)

    def copy_for_undo(self) -> None:
        self._undo.capture_for_step()

    def undo_step(self, *, is_whole: bool) -> None:
        """Take back the rest of a step whose update was vetoed, or else only its buffers."""
        if is_whole:
            self._undo.apply()
        else:
            self._undo.restore_buffers()

    def open_gate(self, index: int, settings: Settings) -> None:
        """Begin a step with the veto and the settings, and with none of the checks that `end` makes."""
        limits = None if self._observes_only() else self._no_limits
        self._context = self.real_context = self._new_context(index, settings, limits)
        self._agreement.begin_step(self._context)
        self._in_effect.enter_context(self._applier.during_step(settings))
        self._gate.open(self._context)

    def answer_the_others(self) -> None:
        """End a step that `end` has not. Ranks that still supervise it may be waiting for this one."""
        self._agreement.leave()

    def _note_suspicion(self) -> None:
        self._writes.in_place_of_update()
        if self._context is self.real_context:
            self.on_suspicion()

    def _new_context(self, index: int, settings: Settings, limits: Sequence[float] | None) -> StepContext:
        context = StepContext(index, settings, limits, Reads(self._ranks.waiter))
        context.has_loss = self._topology.has_loss
        context.monitored = [None] * len(self._metrics.names)  # every all-reduce has the same length
        return context

    def note_fault(self, index: int) -> None:
        """Drop what the layouts carry from earlier steps, and give the steps up to this one every read."""
        self._vigilance.note_fault(index)
        self._topology.forget_gradients()

    def needs_warm_up(self, updates: int) -> bool:
        return self._topology.needs_warm_up(updates)

    def own_gradient_norm(self) -> float | None:
        """Of the last step, before the ranks averaged it."""
        each = self._topology.own_gradient_norms()
        return None if each is None else math.hypot(*each)

    def own_gradient_norms(self, context: StepContext) -> list[float]:
        """Those that no other rank's results have gone into, if there are any."""
        if self._ranks.size == 1:
            return [norm for reading in context.gradients.values() for norm in reading.norms]
        return self._topology.own_gradient_norms() or []

    def has_updated(self, result: StepResult) -> bool:
        """On this rank. Where no optimizer was seen to step, the user may update the weights by hand."""
        context = result.context
        unseen_update = not (context.gradients or context.overflowed or context.error)
        return result.verdict.landed or unseen_update or self._checks.form_has_changed()

    def begin(
        self,
        index: int,
        settings: Settings,
        *,
        limits: Sequence[float] | None = None,
        veto_all: bool = False,
        is_replay: bool = False,
    ) -> None:
        """With no `limits`, any finite gradient passes."""
        if limits is None or self._applier.tames_spikes(settings):
            limits = self._no_limits
        self._context = self._new_context(index, settings, None if self._observes_only() else limits)
        self._context.veto_all = veto_all
        if not is_replay:
            self.real_context = self._context
            self._agreement.begin_step(self._context)
        self._heartbeat.enter(Activity.STEPPING)
        is_vigilant = is_replay or self._vigilance.is_on_at(index)
        self._writes.begin_step(counts=not is_replay)
        self._checks.begin(is_vigilant=is_vigilant)
        self._topology.begin_step(reads_own_gradients=is_vigilant)
        self._errors.begin_step()
        self._in_effect.enter_context(self._applier.during_step(settings))
        self._gate.open(self._context)
        self._clock.start()
        self._started = time.monotonic()

    def leave(self, error: BaseException | None = None) -> None:
        """Close the gate, and end the step's settings."""
        self._context = None
        self._gate.close()
        if error is None:
            self._in_effect.close()
        else:
            self._in_effect.__exit__(type(error), error, error.__traceback__)

    def end(
        self,
        result: Any,
        signals: Callable[[Writes], Signals] | None = None,
        *,
        is_experiment: bool = False,
        is_replay: bool = False,
        loader_error: Exception | None = None,
    ) -> StepResult:
        """`result` is what the step returned, or the exception that it raised.

        Outside an experiment, an exception that is none of the guard's business is raised again.
        """
        context = self._context
        assert context is not None
        self.leave(result if isinstance(result, BaseException) else None)
        context.seconds = time.monotonic() - self._started
        self._writes.end_step()
        scalars: dict[str, Any] = {}
        if not isinstance(result, BaseException):
            self._topology.end_step()
            self._errors.end_step()
            self._gate.note_own_scaling(context)
            scalars = self._checks.measure(context, result)
        elif isinstance(result, Exception) and self._errors.join(
            result, is_experiment=is_experiment, is_replay=is_replay
        ):
            context.error, context.symptom = result, symptom_of(result)
        else:
            raise result
        news = Signals() if signals is None else signals(Writes())
        sparsity = self._checks.sparsity()
        verdict = None
        if context.forecast is None:
            context.reads.finish()
        else:
            context.forecast.monitored = self._metrics.forecast(scalars)
            context.forecast.doubts += [loader_error is not None, *self._writes.doubts()]
            self._heartbeat.enter(Activity.AGREEING)
            verdict = self._agreement.forecast(context, sparsity, news)
        if loader_error is not None:  # the step ran on a stand-in
            context.error, context.symptom = loader_error, symptom_of(loader_error, in_loader=True)
        context.monitored = self._metrics.readings(context, with_logged=not is_experiment)
        self._heartbeat.reach_agreement(self._clock.seconds())
        if signals is not None:
            writes = self._writes.take(has_failed=context.symptom is not None or context.vetoed)
            context.wrote_weights = writes.in_step
            news = news.with_writes(writes)
        if verdict is None:
            verdict = self._agreement.on_step(context, sparsity, news)
        if verdict.failed:
            self.note_fault(context.index)
        if verdict.raised:
            self._errors.reset()
        return StepResult(context, verdict)

    def run(
        self,
        step: Callable[[], Any],
        index: int,
        settings: Settings,
        *,
        limits: Sequence[float] | None = None,
        veto_all: bool = False,
        is_experiment: bool = False,
    ) -> StepResult:
        self.begin(index, settings, limits=limits, veto_all=veto_all, is_replay=True)
        return self.end(result_of(step), is_experiment=is_experiment, is_replay=True)


def result_of(step: Callable[[], Any]) -> Any:
    """What the step returns, or the exception that it raises."""
    try:
        return step()
    except BaseException as error:
        return error
