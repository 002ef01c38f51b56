"""One training of an unedited script, as calls of a `Session`."""

import math
import sys
import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.optim import Optimizer

from guard.endings import Halted
from guard.records import Action, Kind, Outcome
from guard.runs.assignment import Assignment
from guard.text.messages import compose
from guard_agents.engine.assembly import assemble_live
from guard_agents.engine.outcomes import Committed, RolledBack, StepOutcome, Stopped
from guard_agents.frontends.leftovers import expect_leftovers
from guard_agents.frontends.repro.entry import refuse_hand_written_loop
from guard_agents.frontends.resumes.check import ResumeCheck
from guard_agents.frontends.resumes.ledger import Ledger
from guard_agents.frontends.saving import watch_saves
from guard_agents.frontends.unedited import coverage, discovery, notices, own_checks
from guard_agents.frontends.unedited.losses import Losses
from guard_agents.frontends.unedited.rounds import Rounds
from guard_agents.frontends.unedited.saves.checkpoints import ScriptCheckpoints
from guard_agents.frontends.unedited.statistics import OuterStatistics
from guard_agents.model.averages import Averages
from guard_agents.model.optimizer_adapters import has_line_search
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.step.gate import Closure, as_step_hook
from guard_agents.trackers.logged_scalars import take_logged

_LOOK_FOR_COPIES_AT = (2, 128, 8192)
"""Steps after the start. Scripts often make their EMA only after a warm-up."""


class Training:
    """The session's step runs from the end of one round of updates to the end of the next.

    So it holds the script's whole loop body, and nothing is done to the model while the script uses it.
    """

    def __init__(self, found: discovery.Found, assignment: Assignment) -> None:
        """At the first update, whose gradients are there already."""
        objects = found.as_watched()
        watched = Watched(objects, with_schedule=False)
        self._averages = Averages(watched)
        refuse_hand_written_loop(assignment)
        parts = assemble_live(objects, assignment)
        self._session, self._claim, self._controls = parts.session, parts.claim, parts.controls
        self._between, state = parts.between, parts.state
        state.register("copies", self._averages.state_dict, self._averages.load_state_dict)
        parts.race.after_take_over = self._averages.start_from_the_weights
        self._form = parts.form
        self.optimizers = found.optimizers
        self.watched = parts.watched
        self._step_precision = parts.step_precision
        self._stand_ins = {
            id(adapter.hooked(adapter.optimizer)): adapter.optimizer for adapter in parts.watched.adapters
        }
        self._resumes = ResumeCheck(
            Ledger(parts.folder),
            parts.controls,
            parts.watched,
            parts.ranks,
            parts.barrier,
            found.schedulers,
            partial(discovery.updates_so_far, found),
        )
        only_observes = parts.config.mode == "observe"
        self.checkpoints = ScriptCheckpoints(parts, self._resumes, only_observes=only_observes)
        self._outer_statistics = OuterStatistics(parts.watched)
        self._rounds = Rounds(map(id, found.optimizers))
        self._usual_terms = self.steps = 0
        self._is_in_round = False
        self._open = ExitStack()
        watch_saves()
        self._claim.take()
        # The optimizers hold this object, so that it lives as long as the script's model, and no longer.
        weakref.finalize(self, self._claim.abandon, Outcome.FINISHED).atexit = False
        try:
            self._open.enter_context(self._session.guarding())
            notices.announce(coverage.of_a_loop(found.describe(), self._controls.name, parts.config, watched))
            self._follow_resume()
            self._begin_step()
        except BaseException as error:
            self.close(Outcome.HALTED if isinstance(error, Halted) else Outcome.FAILED)
            raise

    def before_turn(self, losses: Losses) -> None:
        """An optimizer is about to update, unless a GradScaler leaves that out."""
        if self._rounds.is_complete:  # a scaler of the script's own has not told us of its `update`
            self.end_round(losses)
        if not self._is_in_round:
            self._is_in_round = True
            self._controls.note_logged(take_logged())
            self._between.notice_outside_changes()
            self.checkpoints.before_update()

    def make_way(self) -> None:
        """The script turns to another training, which must not run in this one's precision or taps."""
        self._step_precision.lift()
        self._session.stop_listening()

    def before_update(self, optimizer: Optimizer, args: Any, kwargs: Any, losses: Losses) -> Any:
        """Call this and `after_update` around each `step` of the training's optimizers, and inside one."""
        optimizer = self._stand_ins.get(id(optimizer), optimizer)
        if not has_line_search(optimizer):
            return as_step_hook(self._session.before_update, optimizer, args, kwargs)

        def before_search(optimizer: Optimizer, closure: Closure | None) -> Closure | None:
            return self._session.before_update(optimizer, closure and losses.ending_with(closure))

        return as_step_hook(before_search, optimizer, args, kwargs)

    def after_update(self) -> None:
        self._session.after_update()

    def is_updated_by(self, optimizer: Optimizer) -> bool:
        """Tell whether an optimizer that steps inside another's `step` works for this training."""
        if any(optimizer is part for part in self.watched.optimizers_and_parts()):
            return True
        return any(id(weight) in self.watched.key_of for weight in parameters_of(optimizer))

    def after_turn(self, optimizer: Optimizer) -> None:
        self._rounds.note_update(id(optimizer))

    def end_round(self, losses: Losses) -> StepOutcome | None:
        """End the step and begin the next, once every optimizer has had its turn. Return how it ended."""
        if not self._rounds.is_complete:
            return None
        try:
            return self._end_step(losses)
        except Halted as halt:
            if Action.ROLLBACK in halt.incident.actions:
                self.checkpoints.roll_back()
            halt.incident = self.checkpoints.name_safe_save() or halt.incident
            raise

    def _end_step(self, losses: Losses) -> StepOutcome:
        steps = self._rounds.steps
        self._rounds.begin()
        self._is_in_round = False
        self.steps += 1
        loss, terms = losses.take()
        self._learn_usual_terms(math.ceil(terms / steps))
        self._form.sums_losses = self._usual_terms > 1
        if terms not in (0, self._usual_terms):  # as in the short last step of an epoch
            loss = loss * (self._usual_terms / terms)
        self._averages.after_update()
        following = self._controls.index + steps
        outcome = self._session.end_step(loss)
        self._follow(outcome)
        self._outer_statistics.after_step(has_failed=not isinstance(outcome, Committed))
        self._controls.count_steps(following - self._controls.index)
        if self.steps.bit_count() == 1:  # nothing tells of the last step, and a collection takes a while
            expect_leftovers()
        if self.steps in _LOOK_FOR_COPIES_AT:
            self._averages.look()
        self._begin_step()
        return outcome

    def explain_end(self, ending: own_checks.Ending, losses: Losses) -> None:
        """Record it if the script has stopped itself on a NaN. Any one rank may call this."""
        controls = self._controls
        text = own_checks.explain_end(ending, losses, self.watched, controls.index, controls.incidents)
        if text is not None:
            controls.warn_alone(Kind.NON_FINITE, text, topic=f"the end at {controls.index}")

    def close(self, outcome: Outcome) -> None:
        """On this rank alone. The step that is open is the rest of the script, and gets no verdict."""
        try:
            self._controls.note_logged(take_logged())
            self._open.close()
            self.checkpoints.close()
            self._claim.summary.scripts_checkpoint = self.checkpoints.describe_newest()
            self._claim.summary.loses_undone_steps = True
            self._claim.summary.high_since = self._controls.high_since
        finally:
            self._claim.release(outcome)
            expect_leftovers()

    def _learn_usual_terms(self, terms: int) -> None:
        """The second step decides, since `if i % k == 0` gives the first one batch, and the others k."""
        if self.steps == 2 and terms and self._usual_terms not in (0, terms):
            self._usual_terms = terms
            self._controls.expect_change()
        self._usual_terms = self._usual_terms or terms

    def _follow_resume(self) -> None:
        """Go on from the step that the script has resumed at, with all that the run knew by then."""
        resume = self._resumes.recognise()
        self._session.start_over(resume.step)
        self.checkpoints.open(resume.step)
        if resume.weights_problem is not None and resume.saved_step is not None:
            place = self.checkpoints.keep_resumed_save(resume.saved_step, in_sight=resume.lacks_most_weights)
            if place is not None:
                problem = compose(
                    resume.weights_problem, action=f"a copy of that checkpoint is kept as {place}"
                )
                resume = resume._replace(weights_problem=problem)
        self._resumes.carry_on(resume)

    def _begin_step(self) -> None:
        while self._follow(self._session.between_steps()):
            pass
        self.checkpoints.provide_for_a_restart()
        self._session.begin_step(None)

    def _follow(self, outcome: object) -> bool:
        """Returns whether the run has gone back."""
        if isinstance(outcome, Stopped):
            self._session.finish()
            self.close(Outcome.STOPPED)
            sys.exit(0)
        if isinstance(outcome, RolledBack):
            self.checkpoints.roll_back()
            self.checkpoints.name_safe_save()
            self._averages.look(in_containers=True, after_rollback=True)
        return isinstance(outcome, RolledBack)
