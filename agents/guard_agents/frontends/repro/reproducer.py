"""Runs the failed step again, reports what happens and leaves."""

import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from guard.errors import UsageError
from guard.policy.causes import CAUSES
from guard.records import Evidence, Kind
from guard.text.display import printable
from guard.text.progress import SlowWork
from guard_agents.comm.collectives import Collectives
from guard_agents.data.batch import Batch
from guard_agents.data.window import Window
from guard_agents.diagnosis.experiments import Findings
from guard_agents.diagnosis.failure import Failure
from guard_agents.diagnosis.obstacles import Inconclusive
from guard_agents.diagnosis.origin import Origin
from guard_agents.diagnosis.raised import examine
from guard_agents.diagnosis.replayer import Rerun
from guard_agents.diagnosis.repro import batch_prints, weight_prints
from guard_agents.diagnosis.repro_format import unpack, with_dicts, with_types_of
from guard_agents.diagnosis.samples import with_samples
from guard_agents.diagnosis.sandbox import StepSandbox
from guard_agents.diagnosis.summary import summarise
from guard_agents.diagnosis.tracing import first_origin, origin_of
from guard_agents.diagnosis.train_forward import TrainForward
from guard_agents.frontends.repro.debugger import StoppingProbe, stop_where_raised
from guard_agents.frontends.repro.saved_step import CAME_BACK, PASSED, UNUSABLE, SavedStep
from guard_agents.model.watched import Watched
from guard_agents.restore.run_state import RunState, Scope
from guard_agents.step.errors import may_be_explained
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult, StepRunner
from guard_agents.step.undo import Undo
from guard_agents.tensors.rng import RngState


class Reproducer:
    """Runs the failed step in a script that has resumed from the `SavedStep`."""

    def __init__(
        self,
        saved: SavedStep,
        rerun: Rerun,
        forward: TrainForward,
        runner: StepRunner,
        undo: Undo,
        state: RunState,
        progress: Progress,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        self._saved = saved
        self._header = saved.header
        self._incident = saved.header.incident
        self._step_fn = rerun.step
        self._feed = rerun.feed
        self._forward = forward
        self._runner = runner
        self._undo = undo
        self._state = state
        self._progress = progress
        self._watched = watched
        self._ranks = ranks

    def run(self, first_batch: Batch) -> NoReturn:
        """Report whether the fault comes back, and end the process. Every rank calls this."""
        with self._saved.ending_on_error():
            batch = self._saved_batch(self._train_up(first_batch))
            code = self._reproduce(batch, self._doubts(batch))
        self._ranks.gather(None)  # rank 0 may hold the store that the others need
        self._saved.leave(code)

    def _train_up(self, first_batch: Batch) -> Batch:
        """Go from a checkpoint to the step, and return the batch that the data gives for it."""
        progress = self._progress
        start = progress.index
        goal = self._incident.step
        fetched = [first_batch]
        if (checkpoint := self._saved.trains_up_from) is not None:
            self._saved.trains_up_from = None
            self._state.restore(checkpoint, Scope.POSITION)
            fetched.clear()

        def fetch(index: int) -> Batch | None:
            return fetched.pop() if fetched else self._feed.next_unseen(index)

        overrides = progress.overrides.replace(skipped=self._header.overrides.skipped)
        with SlowWork(f"training up to step {goal}", shown=self._ranks.rank == 0) as work:
            for batch in self._forward.batches_to(goal, overrides, fetch, self._feed.pass_over):
                self._warm_up(batch)
                self._forward.train(batch)
                work.advance(progress.index + 1 - start, goal - start)
        last_batch = None if progress.index < goal else fetch(progress.index)
        if last_batch is None:
            raise UsageError(f"the script's data ends before step {goal}")
        return last_batch

    def _saved_batch(self, fetched: Batch) -> Batch:
        example, place = fetched.copy(), self._saved.step.get("window")
        if self._saved.data is None:
            return fetched
        example = list(example) if isinstance(fetched, Window) else example
        value = with_types_of(example, unpack(self._saved.data, with_dicts(example), self._watched.device))
        if not isinstance(fetched, Window):
            return Batch(value, protect=True)
        # The trainer knows this very window as that of its present step.
        fetched.refill(value, *(place or (fetched.epoch, fetched.offset, fetched.ends_epoch)))
        return fetched

    def _doubts(self, batch: Batch) -> list[str]:
        """Why this may not be the step as it was."""
        saved, header, doubts = self._saved, self._header, list[str]()
        then, now = saved.step.get("weight_prints"), weight_prints(self._watched)
        if then is None:
            doubts.append(f"the weights are {saved.weights_from}, and nothing was saved to check them by")
        elif header.is_sharded and not saved.has_own_files:
            doubts.append(f"the weights are {saved.weights_from}, and cannot be checked in other shards")
        elif differing := [key for key in then if now.get(key) != then[key]]:
            doubts.append(
                f"the weights are {saved.weights_from}, and {len(differing)} of {len(then)} tensors differ "
                "from the step's, for which `repro.max_size` had no room"
            )
        if header.lands and saved.lacks_optimizer_state:
            doubts.append("the optimizer's state was not saved, and the fault is in the update")
        is_same_batch = saved.reads_its_batch and batch_prints(batch) == saved.step.get("batch_prints")
        if saved.data is None and saved.has_own_files and not is_same_batch:
            doubts.append("the batch was not saved, and the script's data now gives another")
        if self._ranks.size != header.world_size:
            doubts.append(
                f"the run had {header.world_size} ranks and this has {self._ranks.size}, "
                f"so each runs the batch of rank {self._incident.rank or 0}"
            )
        elif not saved.has_own_files:
            doubts.append("`repro.max_size` had room only for the batch of the rank at fault")
        # One rank's words for each kind of doubt.
        return list({each[:20]: each for of_rank in self._ranks.gather(doubts) for each in of_rank}.values())

    def _reproduce(self, batch: Batch, doubts: list[str]) -> int:
        """Returns the exit code."""
        progress = self._progress
        self._runner.prepare(progress.index, progress.overrides)
        self._warm_up(batch)
        may_run_twice = self._saved.wants_debugger or self._incident.operation is None
        sandbox = self._sandbox() if may_run_twice else None

        def again(probe_for: Callable[[Any], StoppingProbe] | None) -> StepResult:
            assert sandbox is not None
            sandbox.clear_for_next_run()
            return self._run(batch, probe_for)[0]

        result, probe = self._run(batch, partial(StoppingProbe, self._watched))
        assert probe is not None
        is_traced = self._has_failed(result)
        if not is_traced and self._incident.operation is None:  # the probe runs compiled code eagerly
            result = again(None)
        if not self._has_failed(result):
            self._say(f"The step passes now. The run saw: {self._incident.headline}", "did not come", doubts)
            return PASSED
        error, was_an_error = result.context.error, self._incident.kind is Kind.STEP_ERROR
        if self._ranks.any(error is not None and not was_an_error and not may_be_explained(error)):
            if error is not None:
                traceback.print_exception(error)
                sys.stderr.write("error: the step raised this, which it did not in the run\n")
            return UNUSABLE
        failure = self._failure(result)
        mine = origin_of(failure.symptom, result.context, probe, self._watched) if is_traced else None
        origin, rank = first_origin(mine, self._ranks) or (None, failure.rank)
        self._say(self._describe(failure, result, origin, rank), "came", doubts)
        if self._saved.wants_debugger:
            is_mine = self._ranks.rank == (rank or 0)
            place = probe.place_of(origin) if origin is not None and is_mine else None
            if self._ranks.any(place is not None):
                again(partial(StoppingProbe, self._watched, stop_at=place))
            elif is_mine and error is not None:
                stop_where_raised(error)
            elif is_mine:
                sys.stderr.write("No one operation is at fault, so the debugger has nowhere to stop.\n")
        return CAME_BACK

    def _run(
        self, batch: Batch, probe_for: Callable[[Any], StoppingProbe] | None
    ) -> tuple[StepResult, StoppingProbe | None]:
        argument, header = batch.copy(), self._header
        probe = probe_for(argument) if probe_for else None
        step = partial(self._step_fn, argument)
        RngState(*self._saved.step["rng"]).restore(self._watched.device)
        result = self._runner.run(
            partial(probe.run, step) if probe else step,
            self._progress.index,
            self._progress.settings,
            limits=header.limits,
            veto_all=not header.lands,
            is_experiment=True,
        )
        return result, probe

    def _sandbox(self) -> StepSandbox:
        try:
            return StepSandbox(self._state, self._undo, self._watched, self._ranks)
        except Inconclusive as obstacle:
            raise UsageError(f"the step has to be run twice, and cannot be: {obstacle}") from None

    def _warm_up(self, batch: Batch) -> None:
        if self._runner.needs_warm_up(self._progress.updates):
            self._undo.capture()
            self._forward.throw_away(batch.copy())
            self._undo.apply()

    def _has_failed(self, result: StepResult) -> bool:
        verdict = result.verdict
        return verdict.failed or (verdict.overflowed and self._incident.kind is Kind.SCALE_COLLAPSE)

    def _failure(self, result: StepResult) -> Failure:
        return Failure.of_step(result, self._runner.own_gradient_norm(), self._ranks)

    def _describe(self, failure: Failure, result: StepResult, origin: Origin | None, rank: int | None) -> str:
        findings, hosts = Findings(rank, origin=origin), [""] * self._ranks.size
        fault = summarise(failure, findings, Evidence(onset=failure.index), self._watched, hosts)
        incident = fault.incident
        if failure.symptom.kind is Kind.STEP_ERROR:
            source = examine(result.context.error, failure, self._watched, self._ranks).source
            if origin is None and source:
                incident = incident.adding(where=source)
        incident = with_samples(incident, self._incident.samples, ())
        if cause := CAUSES.get(fault.evidence.cause or ""):
            incident = incident.adding(cause=cause.explanation, advice=cause.advice)
        text = incident.message
        if rank is not None and self._ranks.size > 1:
            return f"On rank {rank}, {text}"
        return text[:1].upper() + text[1:]

    def _say(self, diagnosis: str, verb: str, doubts: list[str]) -> None:
        saved = self._saved
        batch = "the saved one" if saved.data is not None else "read from the script's data"
        exact = f"Exact: the weights are {saved.weights_from}, and the batch is {batch}."
        lines = [
            f"Step {self._incident.step} of {saved.run_name}: the fault {verb} back.",
            diagnosis,
            f"Not exact: {'; '.join(doubts)}." if doubts else exact,
        ]
        if self._ranks.rank == 0:
            sys.stdout.write(printable("\n".join(["", *lines, ""])))
            sys.stdout.flush()
        self._ranks.gather(None)  # so that it comes before any rank's prompt
