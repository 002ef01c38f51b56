"""Follows one process of an unedited script through its trainings, and gets out of its way when it must."""

import atexit
import functools
import multiprocessing.util
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from guard.endings import Halted
from guard.records import Outcome
from guard.runs.assignment import Assignment
from guard_agents.comm.barrier import is_held_back
from guard_agents.comm.meetings import meet
from guard_agents.engine.outcomes import RolledBack, StepOutcome
from guard_agents.frontends.leftovers import free_leftovers
from guard_agents.frontends.run import BEFORE_OWN_GUARD, CALLED_BY_SCRIPT
from guard_agents.frontends.unedited import discovery, dry_runs, notices, own_checks, run_names
from guard_agents.frontends.unedited.by_hand import ByHand
from guard_agents.frontends.unedited.hand_updates import HandUpdates
from guard_agents.frontends.unedited.in_backward import InBackward
from guard_agents.frontends.unedited.losses import Losses
from guard_agents.frontends.unedited.statistics import FirstStatistics
from guard_agents.frontends.unedited.training import Training
from guard_agents.frontends.unedited.turns import Turns
from guard_agents.model.stand_in import StandIn
from guard_agents.model.watched import parameters_of
from guard_agents.tensors.cuda_graphs import is_capturing
from guard_agents.tensors.norms import is_finite
from guard_agents.tensors.rng import preserved_rng
from guard_agents.torch_internals import distributed
from guard_agents.torch_internals.hooks import is_in_backward
from guard_agents.torch_internals.optimizers import takes_hooks
from guard_agents.torch_internals.step_calls import is_nested_step
from guard_agents.trackers.searches import is_in_a_search

_TRAINING = "_guard_training"
_HALTED = "_guard_halted"
_SHORT_STEPS = 10
_MOST_SHORT_TRAININGS = 3
_MEETING_SECONDS = 120.0


class _Birth(NamedTuple):
    """When and where an optimizer was made."""

    collectives: int
    thread: int


class _Loop(threading.local):
    """Where one thread is in its training loop. A search may run a trial on each of several threads."""

    def __init__(self, turns: Turns) -> None:
        self.losses = Losses()
        self.by_hand = ByHand(turns)
        self.latest: Callable[[], Training | None] = lambda: None
        self.scaler: torch.amp.GradScaler | None = None
        """While its `step` runs."""
        self.is_in_turn = False
        self.is_in_empty_update = False
        """The running call of `step` has nothing to learn from, and is no part of any training."""
        self.has_made_backward = False
        """Its latest training gets its gradients from `backward`."""
        self.depth = 0
        """How many calls of `step` are running, one inside the other."""
        self.ending: own_checks.Ending | None = None
        """It has called `sys.exit` for a failure since its last update."""
        self.steps_since_start = _SHORT_STEPS
        """Of its latest training. At first it is as if a long one had gone before."""


class _Catching(AbstractContextManager[None]):
    """Hands a block's error to a function. Each update enters several, and a generator costs much more."""

    def __init__(self, hold_back: Callable[[BaseException], bool]) -> None:
        self._hold_back = hold_back

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, stack: object) -> bool:
        return error is not None and self._hold_back(error)


class Script:
    """Gets the events that the hooks see. Apart from a halt or a stop, it raises nothing into the script."""

    def __init__(self, assignment: Assignment) -> None:
        self._launch = assignment
        self.has_own_guard = False
        self.is_left_to_a_trainer = False
        self.updates_seen = 0
        self._captured: list[Optimizer] = []
        """Those whose update has gone into the CUDA graph that is being recorded."""
        self._assignment: Assignment | None = None
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, _Birth] = weakref.WeakKeyDictionary()
        """Those in no training yet."""
        self._trainings: weakref.WeakSet[Training] = weakref.WeakSet()
        self._first_statistics = FirstStatistics()
        self._loop = _Loop(self)
        self.in_backward = InBackward(self)
        self._latest_of_any_thread: Callable[[], Training | None] = lambda: None
        self._starting = threading.RLock()
        self._only_observes = assignment.config.get("mode") == "observe"
        self._is_in_a_search = False
        self._short_trainings = self._started = 0
        self._is_off = self._has_reported = False
        self._harmless = _Catching(self._hold_back)
        self._pid = os.getpid()
        multiprocessing.util.Finalize(None, self.close, exitpriority=0)  # a forked rank runs no `atexit`
        BEFORE_OWN_GUARD.append(self._give_way)

    @property
    def assignment(self) -> Assignment:
        """For a new run. Only the first gets the name itself."""
        if self._assignment is None:
            self._assignment = self._launch.replace(
                name=None, default_name=run_names.first_name(self._launch)
            )
        return self._assignment

    @property
    def is_active(self) -> bool:
        self.has_own_guard |= CALLED_BY_SCRIPT.is_set()
        if self._is_off or self.has_own_guard or self.is_left_to_a_trainer:
            return False
        return self._pid == os.getpid() and not is_capturing()

    @property
    def is_starting(self) -> bool:
        """Whether the script has yet to get past its first update, and is in no run. Any thread may ask."""
        is_in_a_run = self._started > 0 or CALLED_BY_SCRIPT.is_set() or self.has_own_guard
        return not (is_in_a_run or self._is_off or self.is_left_to_a_trainer) and self.updates_seen <= 1

    @property
    def vetoes_updates(self) -> bool:
        """Plain enough for `torch.compile` to trace."""
        is_idle = self._is_off or self.has_own_guard or self.is_left_to_a_trainer or self._only_observes
        return self._started > 0 and not is_idle

    @property
    def vetoes_every_bad_update(self) -> bool:
        """A trial that keeps failing is left to itself, and must then meet the errors that torch raises."""
        return self.vetoes_updates and not self._is_in_a_search

    def made(self, optimizer: Optimizer) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        collectives = distributed.collectives_among_all() if is_distributed else 0
        self._optimizers[optimizer] = _Birth(collectives, threading.get_ident())
        free_leftovers()  # a model that was copied or unpickled has registered no parameter
        if not self.is_active or self._short_trainings >= _MOST_SHORT_TRAININGS:
            return
        with self.harmless():
            self._first_statistics.copy_for(optimizer)
            if isinstance(optimizer, StandIn):  # it is made for the passes so far
                return
            if self._latest() is None and not dry_runs.witnesses_of(self._unstarted(threading.get_ident())):
                self._loop.losses.drop()  # those passes have left nothing for an optimizer to use

    def expect(self, stand_in: StandIn) -> None:
        """Prepare for a library's optimizer, which joins no training before its own first turn."""
        self._first_statistics.copy_for(stand_in)

    @contextmanager
    def left_alone(self) -> Iterator[None]:
        """Leave the training inside to a trainer, or to a search that diverges on purpose."""
        self.is_left_to_a_trainer = True
        try:
            yield
        finally:
            self.is_left_to_a_trainer = False
            self._optimizers.clear()

    def drop_unused_losses(self) -> None:
        """A library's own loss scaling may have left out the update for which the last passes were made."""
        self._loop.losses.drop()

    def scaled(self, loss: Any) -> None:
        if self.is_active:
            self._loop.losses.scaled(loss)

    def backward(self, roots: Any, gradients: Any) -> None:
        if self.is_active and not is_in_backward():
            with self.harmless():
                self._loop.losses.backward(roots, gradients)
                self.in_backward.before_backward(self._loop.losses)

    def after_backward(self, roots: Any) -> None:
        if not self.is_active or is_in_backward():
            return
        loop = self._loop
        with self.harmless():
            stepped = self.in_backward.after_backward()
            unstarted = self._unstarted(threading.get_ident()) if self._optimizers else []
            if stepped:
                self._follow_in_backward(stepped, unstarted)
                return
            if unstarted:
                loop.losses.witnesses = dry_runs.witnesses_of(unstarted)
            is_unclaimed = self._latest() is None
            loop.by_hand.after_backward(
                roots, loop.losses, is_unclaimed=is_unclaimed, has_optimizers=bool(unstarted)
            )

    def begin_turn(self, stand_in: StandIn) -> None:
        """Call this where a `step` would begin, and then see whether the stand-in `is_left_out`."""
        stand_in.begin_turn()
        self.updates_seen += 1
        self._before_turn(stand_in)
        if (training := self._training_of(stand_in)) is not None:
            with self.harmless():
                training.before_update(stand_in, (stand_in,), {}, self._loop.losses)

    def end_turn(self, stand_in: StandIn, *, has_updated: bool = True) -> None:
        """A vetoed update counts as made. A pass that only accumulates gradients does not."""
        training = self._training_of(stand_in)
        if training is not None:
            with self.harmless():
                training.after_update()
        stand_in.end_turn()
        if training is not None and has_updated:
            self._after_turn(stand_in)
            if isinstance(self.end_round(), RolledBack):
                stand_in.after_rollback()

    def is_guarding(self, stand_in: StandIn) -> bool:
        return self._training_of(stand_in) is not None

    def retire(self, stand_in: StandIn) -> None:
        """End the training that a stand-in is in."""
        if (training := self._training_of(stand_in)) is not None:
            self._end(training, Outcome.FINISHED)

    def settle(self) -> None:
        """Complete an update by hand, before the script saves its weights."""
        with self.harmless():
            self._loop.by_hand.settle()

    def before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """As a pre-hook of `optimizer.step`."""
        self.updates_seen += 1
        if is_capturing():
            self._captured.append(optimizer)
        if is_in_backward():
            if self.is_active:
                with self.harmless():
                    self.in_backward.before_update(optimizer, may_veto=not self._only_observes)
            return None
        loop = self._loop
        loop.depth = loop.depth + 1 if loop.depth and is_nested_step() else 1
        if loop.depth == 1:
            has_arguments = any(value is not None for value in (*args[1:], *kwargs.values()))
            loop.is_in_empty_update = not (loop.is_in_turn or has_arguments) and self._is_empty(optimizer)
        if loop.is_in_empty_update:
            return None
        if loop.depth == 1 and not loop.is_in_turn:
            self._before_turn(optimizer)
        training = self._training_of(optimizer) if loop.depth == 1 else self._training_around(optimizer)
        if training is not None:
            with self.harmless():
                return training.before_update(optimizer, args, kwargs, loop.losses)
        return None

    def after_capture(self) -> None:
        """End the trainings whose updates a CUDA graph now makes, since they would seem to hang."""
        while self._captured:
            optimizer = self._captured.pop()
            if (training := self._training_of(optimizer)) is not None:
                self._end(training, Outcome.FINISHED)
                for each in training.optimizers:
                    vars(each)[_TRAINING] = None
                reason = "its update is in a CUDA graph, whose replays only `guard.watch` can check"
                notices.leave_unguarded("the training", reason)

    def after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if is_in_backward():
            return
        loop = self._loop
        # An inner call that raised, or that a veto cut short, has not come by here.
        loop.depth = loop.depth - 1 if loop.depth > 1 and is_nested_step() else 0
        training = self._training_around(optimizer) if loop.depth else self._training_of(optimizer)
        if training is None or loop.is_in_empty_update:
            return
        with self.harmless():
            training.after_update()
        if not (loop.depth or loop.is_in_turn):
            self._after_turn(optimizer)
            self.end_round()

    @contextmanager
    def turn(self, optimizer: Optimizer, scaler: torch.amp.GradScaler | None = None) -> Iterator[None]:
        """A GradScaler or DeepSpeed steps the optimizer, or leaves that out. It ends the round afterwards."""
        self._loop.is_in_turn = True
        self._loop.scaler = scaler
        try:
            self._before_turn(optimizer := _unwrapped(optimizer))
            yield
            self._after_turn(optimizer)
        finally:
            self._loop.is_in_turn = False
            self._loop.scaler = None

    def end_round(self) -> StepOutcome | None:
        """Return how the step has ended, if this was its last update."""
        if self.is_active and (training := self._latest()) is not None:
            with self.harmless():
                return training.end_round(self._loop.losses)
        return None

    def save(self, value: Any, target: Any, write: Callable[[Any], None]) -> None:
        latest = self._latest() or self._latest_of_any_thread()
        training = latest if self.is_active else None
        write(target) if training is None else training.checkpoints.save(value, target, write)

    def close(self) -> None:
        """At the process's end, or before its process group's."""
        if self._pid == os.getpid():
            self.end_trainings(getattr(sys, "last_value", None))

    def note_exit(self, code: object) -> None:
        """The script is calling `sys.exit` for a failure. Should it train on, it has caught that."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        with self.harmless():
            self._loop.ending = own_checks.Ending.of(SystemExit(code), frames)

    def end_trainings(self, error: BaseException | None) -> None:
        """The script has ended, by this error if there is one. A notebook may go on to train again."""
        failed_exit = self._loop.ending
        self._loop.ending = None
        if (training := self._latest()) is not None:
            with self.harmless():
                # A script often leaves its process group in a `finally`, while its error is on the way up.
                ending = failed_exit or own_checks.Ending.by(error or sys.exception())
                training.explain_end(ending, self._loop.losses)
        self._close_all(Outcome.FINISHED if error is None and failed_exit is None else Outcome.FAILED)

    def _training_of(self, optimizer: Optimizer) -> Training | None:
        return vars(optimizer).get(_TRAINING) if self.is_active else None

    def _unstarted(self, thread: int) -> list[Optimizer]:
        """Return the optimizers that this thread has made and that are in no training yet, oldest first."""
        return [optimizer for optimizer, birth in list(self._optimizers.items()) if birth.thread == thread]

    def _follow_in_backward(self, stepped: list[Optimizer], unstarted: list[Optimizer]) -> None:
        self._loop.by_hand.yield_to_optimizer()
        if (stand_in := self.in_backward.follow(stepped, unstarted)) is None:
            return
        births = [self._optimizers.pop(inner) for inner in stand_in.inner if inner in self._optimizers]
        self._optimizers[stand_in] = births[0] if births else _Birth(0, threading.get_ident())
        self._loop.losses.drop()

    def _is_empty(self, optimizer: Optimizer) -> bool:
        """Tell whether this update has nothing to learn from. It then counts for nothing."""
        loop = self._loop
        has_started = _TRAINING in vars(optimizer)
        if (has_started and (loop.losses.passes or not loop.has_made_backward)) or not self.is_active:
            return False
        with self.harmless():
            if has_started:
                return dry_runs.has_no_rate(optimizer) and dry_runs.has_no_gradient(optimizer)
            if dry_runs.has_only_shapes(optimizer):
                return True
            if (not loop.losses.passes or loop.losses.were_thrown_away) and dry_runs.has_no_gradient(
                optimizer
            ):
                loop.losses.drop()
                return True
        return False

    def _latest(self) -> Training | None:
        """Return the training that this thread last updated, unless it has ended."""
        training = self._loop.latest()
        return training if training is not None and training in self._trainings else None

    def _training_around(self, inner: Optimizer) -> Training | None:
        training = self._latest() if self.is_active else None
        return training if training is not None and training.is_updated_by(inner) else None

    def _give_way(self) -> None:
        """The script is about to put itself under guard, and from then on its other loops are plain."""
        self.has_own_guard = True
        if self._pid != os.getpid():
            return
        self.close()
        name = self._launch.name
        if name is not None and self._assignment is not None and self._assignment.default_name == name:
            self._assignment = None
            run_names.make_way(self._launch, name)

    def _before_turn(self, optimizer: Optimizer) -> None:
        if _HALTED in vars(optimizer):  # the script has caught `Halted`, and would burn its GPUs for ever
            sys.exit(1)
        if not self.is_active:
            if not self._has_reported:
                self._has_reported = True
                notices.note_training()
            return
        with self.harmless():
            if not isinstance(optimizer, HandUpdates):
                self._loop.by_hand.yield_to_optimizer()
            if _TRAINING not in vars(optimizer):
                with self._starting:
                    self._start(optimizer)
            training = vars(optimizer)[_TRAINING]
            self._loop.latest = weakref.ref(training) if training else lambda: None
            self._latest_of_any_thread = self._loop.latest
            self._loop.losses.witnesses = []  # from here on, the gradients are cleared because they are used
            self._loop.has_made_backward |= self._loop.losses.passes > 0
            if training is None:
                self._loop.losses.drop()
            else:
                training.before_turn(self._loop.losses)

    def _after_turn(self, optimizer: Optimizer) -> None:
        if (training := self._training_of(optimizer)) is not None:
            training.after_turn(optimizer)
            self._loop.steps_since_start += 1
            self._loop.ending = None

    def _start(self, optimizer: Optimizer) -> None:
        """A training for this optimizer and all others that have none, or else none for this one."""
        vars(optimizer)[_TRAINING] = None
        birth = self._optimizers.get(optimizer, _Birth(0, threading.get_ident()))
        others = [other for other in self._unstarted(birth.thread) if not dry_runs.has_only_shapes(other)]
        if self._short_trainings >= _MOST_SHORT_TRAININGS:
            return
        with preserved_rng(next((each.device for each in parameters_of(optimizer)), torch.device("cpu"))):
            found = discovery.discover(optimizer, others, filter(None, [self._loop.scaler]))
            self._optimizers.pop(optimizer, None)
            if self._started and not found.models:  # an attack on the input, a fit of a few numbers
                return
            is_short = self._loop.steps_since_start < _SHORT_STEPS
            self._short_trainings = self._short_trainings + 1 if is_short else 0
            if self._short_trainings >= _MOST_SHORT_TRAININGS:
                notices.leave_unguarded("any further optimizer", "the script makes one every few steps")
                return
            if not (discovery.ranks_are_in_step(found, birth.collectives) and self._all_ranks_arrive(found)):
                notices.leave_unguarded(found.describe(), "nothing shows that all ranks train it together")
                return
            self._end_trainings_of(found)
            if (earlier := self._latest()) is not None:
                earlier.make_way()
            notices.log_to_stderr()
            search = self._launch.config.get("search")
            self._is_in_a_search = is_in_a_search() if search is None else bool(search)
            if not self._only_observes:
                self._mend_statistics(found)
            self._loop.losses.factor = discovery.loss_factor(found)
            found = found._replace(passes=self._loop.losses.passes)
            training = Training(found, self._own_assignment())
        self._trainings.add(training)
        atexit.register(self.close)  # only now, so that it runs before the handlers of the run's own parts
        self._started += 1
        self._loop.steps_since_start = 0
        self._loop.has_made_backward = False
        for each in found.optimizers:
            vars(each)[_TRAINING] = training
        for each in (*found.optimizers, *training.watched.optimizers_and_parts()):
            self._optimizers.pop(each, None)

    def _mend_statistics(self, found: discovery.Found) -> None:
        weights = (weight for optimizer in found.optimizers for weight in parameters_of(optimizer))
        gradients = (weight.grad for weight in weights if weight.grad is not None)
        is_sound = self._loop.losses.are_finite() and all(map(is_finite, gradients))
        self._first_statistics.mend(found.models, has_failed=not is_sound)

    def _all_ranks_arrive(self, found: discovery.Found) -> bool:
        if not (dist.is_available() and dist.is_initialized()) or found.is_parallel:
            return True
        return meet(f"guard/training/{self._started}", dist.get_world_size(), _MEETING_SECONDS)

    def _own_assignment(self) -> Assignment:
        """Workers that never form a group each train by themselves, and so each is a run."""
        assignment, rank = self.assignment, os.environ.get("RANK", "0")
        if (dist.is_available() and dist.is_initialized()) or os.environ.get("WORLD_SIZE", "1") == "1":
            return assignment
        name = assignment.default_name + (f"-rank{rank}" if rank != "0" else "")
        return assignment.replace(default_name=name, supervised=False, scratch=None, task=None)

    def _end_trainings_of(self, found: discovery.Found) -> None:
        """A new optimizer for the same weights begins the script's next stage."""
        weights = {id(each) for optimizer in found.optimizers for each in parameters_of(optimizer)}
        for training in list(self._trainings):
            if any(
                id(each) in weights for optimizer in training.optimizers for each in parameters_of(optimizer)
            ):
                self._end(training, Outcome.FINISHED)

    def _close_all(self, outcome: Outcome) -> None:
        for training in list(self._trainings):
            self._end(training, outcome)

    def _end(self, training: Training, outcome: Outcome) -> None:
        self._trainings.discard(training)
        if self._latest_of_any_thread() is training:
            self._latest_of_any_thread = lambda: None
        for optimizer in training.optimizers:
            vars(optimizer).pop(_TRAINING, None)
        try:
            training.close(outcome)
        except Exception as error:
            notices.log.warning("could not close the run: %r", error)

    def _halt(self) -> None:
        """End the training that has halted. The script may catch the exception, and begin another."""
        training = self._latest()
        if training is not None:
            self._end(training, Outcome.HALTED)
            for optimizer in training.optimizers:
                vars(optimizer)[_HALTED] = True
        self._loop.losses.drop()
        self._loop.steps_since_start = _SHORT_STEPS  # it was not the script that cut it short
        _exit_without_traceback()

    def harmless(self) -> AbstractContextManager[None]:
        """Keep the guard's own errors inside this block from the script, which then goes on unguarded."""
        return self._harmless

    def _hold_back(self, error: BaseException) -> bool:
        """Deal with an error from a `harmless` block, and return whether it ends there."""
        if isinstance(error, Halted):
            self._halt()
            return False
        if not (isinstance(error, Exception) and is_held_back(error)):
            return False
        self._is_off = True
        self._close_all(Outcome.FAILED)
        notices.leave_unguarded("the script", error)
        return True


def _unwrapped(optimizer: Any) -> Any:
    """The optimizer whose hooks run, inside a wrapper that has none."""
    inner = vars(optimizer).get("optimizer")
    return optimizer if takes_hooks(optimizer) or inner is None else _unwrapped(inner)


@functools.cache
def _exit_without_traceback() -> None:
    """The incident has been printed, and a stack that ends in our hook would only hide it."""
    users = sys.excepthook
    sys.excepthook = lambda kind, error, stack: None if kind is Halted else users(kind, error, stack)
