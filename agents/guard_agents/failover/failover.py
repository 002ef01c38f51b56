"""What a rank does on every step so that its death, or another's, costs that step and no more.

Ranks with replicas hand over their own small state, and the survivors save the model just in time. The model
itself is copied as often as a budget allows: that is all that a shard has, and a replica's last resort.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from guard.config import GuardConfig
from guard.copies import Label, Moment
from guard.device_errors import is_loss_of_peer
from guard.records import Activity
from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.failover.budget import Budget
from guard_agents.failover.model_copy import Block, ModelCopier
from guard_agents.failover.node_store import NodeStore
from guard_agents.failover.packing import Packer
from guard_agents.failover.replica_survey import ReplicaSurvey
from guard_agents.failover.state_parts import Own, StateParts, changes
from guard_agents.failover.store import Store
from guard_agents.model.watched import Watched
from guard_agents.step.errors import quoted
from guard_agents.step.progress import Progress

log = logging.getLogger("guard")

_RETRY_EVERY = 100
"""Steps after which a handover that did not fit its budget is timed again."""
_LAST_RESORT_SHARE = 0.1
"""Of the budget for copies of the model, while survivors could supply it."""
_BOUNDARY_SECONDS = 3.0
"""How long a rescue waits for the training thread to end the step that it has updated in."""


class _Boundary(NamedTuple):
    """The last moment, while the model still is as it was then."""

    label: Label
    own: Own
    changed: Own | None
    """By the rest of the step before it, after the early handover."""
    detours: tuple[int, int]
    writes: int
    update: torch.Event | None = None
    """Just before it in the device's queue."""


class Failover:
    """With no store, or once the store has failed, it does nothing. No failure in here reaches the run."""

    def __init__(
        self,
        config: GuardConfig,
        store: Store | None,
        parts: StateParts,
        watched: Watched,
        progress: Progress,
        run_id: Callable[[], str],
        start: str,
        ranks: Collectives,
        heartbeat: Heartbeat,
    ) -> None:
        """`store` is there on all ranks, or on none. Make this before any resume."""
        self._store, self._is_working = store, store is not None
        self._parts = parts
        self._watched = watched
        self._progress = progress
        self._run_id = run_id
        self._ranks = ranks
        self._heartbeat = heartbeat
        self._survey = ReplicaSurvey(config, parts, watched, ranks)
        if store is not None:
            self._copier = ModelCopier(watched)
        # A step has two handovers.
        self._handovers, self._copies = (
            Budget(config.failover.time_share / 2),
            Budget(config.failover.time_share),
        )
        self._start = start
        self._serial = self._copies_made = 0
        self._blocks: dict[int, Block] = {}
        self._boundary: _Boundary | None = None
        self._early: Own | None = None
        self._before_lone_body: Own | None = None
        self._recoveries_at_boundary = 0
        self._tends_to_change: set[str] = set()
        self._step_began, self._step_seconds, self._has_updated = time.monotonic(), 0.0, False
        self._lock = threading.Lock()
        """Keeps an update from beginning while a rescue reads the model."""
        self._is_rescued = False

    @contextmanager
    def training(self) -> Iterator[None]:
        if self._store is not None:
            with self._harmless():
                self._store.stand_by(self._rescue_from_outside)
        try:
            yield
        except Exception as error:
            if is_loss_of_peer(error):
                self._rescue(is_outside=False)
            raise
        finally:
            with self._lock:
                self._boundary, self._blocks = None, {}
            if self._store is not None:
                self._store.close()

    @property
    def awaits_boundary(self) -> bool:
        """Whether a survivor that has updated should end its step, for the next start to go on from there."""
        is_first_run = self._recoveries_at_boundary == self._heartbeat.entered[Activity.RECOVERING]
        return self._is_working and self._survey.may_donate and is_first_run

    @property
    def holds_up_copy(self) -> bool:
        """For the step's all-reduce: the model is copied before the next step unless some rank objects."""
        if not (self._is_working and self._survey.may_copy and isinstance(self._store, NodeStore)):
            return True
        with self._harmless():
            is_last_resort = self._heartbeat.safe_step == self._progress.index and self._survey.may_donate
            seconds = self._copies.idle_seconds * (_LAST_RESORT_SHARE if is_last_resort else 1)
            is_due = self._copies.covers(seconds, with_bookkeeping=not is_last_resort)
            return self._store.is_securing or not is_due
        return True

    def end_step_alone(self) -> None:
        """A rank is lost, so the body of the loop gets this rank's loss in place of the mean."""
        with self._harmless():
            self._before_lone_body = self._parts.fed_by_the_loss()

    def at_boundary(self) -> None:
        """Between two steps, before anything that waits for another rank."""
        self._serial += 1
        if not self._is_working:
            return
        early, self._early, self._boundary = self._early if self.awaits_boundary else None, None, None
        self._recoveries_at_boundary = self._heartbeat.entered[Activity.RECOVERING]
        if self._has_updated:
            self._step_seconds = time.monotonic() - self._step_began
        self._step_began, self._has_updated = time.monotonic(), False
        fits = self._handovers.covers(self._step_seconds) or self._serial % _RETRY_EVERY == 0
        if not (self._survey.has_replicas and fits):
            return
        with self._harmless(), self._handovers.timing():
            own, label = self._parts.own(), self._label(f"own {self._serial % 2}")
            if changes(self._before_lone_body or {}, own):
                return
            self._hand_over(label, own=own)
            changed = None if early is None else changes(early, own)
            self._tends_to_change.update(changed or ())
            self._boundary = _Boundary(label, own, changed, self._detours(), self._parts.writes())
            if self._survey.may_donate:
                self._heartbeat.safe_step = self._progress.index

    @collective
    def before_step(self, *, may_copy: bool) -> None:
        """After `at_boundary`, if the state is still that of the boundary."""
        if self._store is None:
            return
        if is_new := self._survey.before_step(self._progress.updates, self._copier.size_of):
            self.at_boundary()  # under its new label
        if (may_copy or is_new) and self._is_working and self._survey.may_copy:
            with self._harmless():
                self._copy_model(self._store)

    def in_backward(self) -> None:
        """Before this rank's gradients can reach another, which may then update without it."""
        if (boundary := self._boundary) is None or self._parts.reads_device or not self._is_working:
            return
        with self._harmless():
            label, own = boundary.label, self._parts.own(is_early=True)
            moment = label.moment._replace(step=label.moment.step + 1, serial=label.moment.serial + 1)
            label = label._replace(moment=moment, slot=f"early {moment.serial % 2}", is_early=True)
            self._hand_over(label, own=own, tends_to_change=sorted(self._tends_to_change))
            self._early = own

    def before_update(self) -> None:
        """The model is about to change: on an accelerator, once that has got through its queue."""
        if self._is_working:
            with self._lock, self._harmless():
                boundary, device = self._boundary, self._watched.device
                may_outlast = device.type != "cpu" and self._survey.may_donate
                if boundary is None or not (may_outlast and self._still_holds(boundary)):
                    self._boundary = None
                elif boundary.update is None:
                    self._boundary = boundary._replace(update=torch.Event(device))
                    self._boundary.update.record()  # type: ignore[union-attr]
                self._has_updated = True
                self._survey.before_update()

    def _copy_model(self, store: Store) -> None:
        """Into one of two slots, since a death may fall inside a copy."""
        if not isinstance(store, NodeStore):
            return
        slot, self._copies_made = self._copies_made % 2, self._copies_made + 1
        label = self._label(f"model {slot}")._replace(has_model=self._survey.holds_model)
        if label.has_model and (slot not in self._blocks or self._blocks[slot].size < self._survey.size):
            self._blocks[slot] = Block(self._survey.size)
        with self._copies.timing():
            boundary, content, block = self._boundary, dict[str, Any](), None
            if label.has_model:
                store.vacate(label)
                content["model"], block = self._copier.copy(self._parts.model(), self._blocks[slot])
                self._blocks[slot] = block
            own = boundary.own if boundary and boundary.label.moment == label.moment else self._parts.own()
            payload = Packer().pack({**content, "own": own, "changed": boundary and boundary.changed})
            if label.has_model and not self._survey.is_on_one_host:  # the neighbour lacks only the own part
                self._hand_over(self._label(f"own with model {slot}"), own=own)
            store.secure(label, payload, block, forward=self._survey.is_on_one_host)
        self._heartbeat.safe_step = self._progress.index

    def _rescue_from_outside(self) -> None:
        """The training thread may wait in a collective that never fails, as NCCL's do not."""
        deadline = time.monotonic() + _BOUNDARY_SECONDS
        while self._is_working and self._survey.may_donate and time.monotonic() < deadline:
            # To read sharded modules runs their hooks, which only the training thread may.
            if self._is_rescued or (not self._watched.sharded_modules() and self._rescue(is_outside=True)):
                break
            time.sleep(0.01)
        with self._lock:  # the training thread's own rescue
            pass

    def _rescue(self, *, is_outside: bool) -> bool:
        """False if the model is not that of a boundary."""
        with self._lock:
            boundary, store = self._boundary, self._store
            if boundary is None or store is None or not self._still_holds(boundary):
                self._is_rescued |= not is_outside
                return False
            label = boundary.label._replace(slot="rescue", has_model=True)
            with self._harmless():
                if self._survey.may_donate and not self._is_rescued and store.volunteer(label):
                    if not is_outside:
                        self._watched.reshard()
                    with _past_queued_work(self._watched.device):
                        model, block = self._copier.copy(self._parts.model(), None)
                    content = {"model": model, "own": boundary.own, "changed": boundary.changed}
                    if self._still_holds(boundary):
                        store.rescue(label, Packer().pack(content), block)
            self._is_rescued = True
            return True

    def _still_holds(self, boundary: _Boundary) -> bool:
        if boundary.detours != self._detours():
            return False
        return not boundary.update.query() if boundary.update else boundary.writes == self._parts.writes()

    def _hand_over(self, label: Label, **content: Any) -> None:
        assert self._store is not None
        self._store.hand_over(label, Packer().pack(content))

    def _label(self, slot: str) -> Label:
        progress, ranks = self._progress, self._ranks
        revision = progress.overrides.revision
        moment = Moment(progress.index, revision, self._serial, self._start, self._run_id(), ranks.size)
        return Label(moment, ranks.rank, slot, self._survey.replica)

    def _detours(self) -> tuple[int, int]:
        """The user's callbacks and the guard's remedies may change the model with no update."""
        entered = self._heartbeat.entered
        return entered[Activity.USER_CODE], entered[Activity.RECOVERING]

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._is_working, self._boundary, self._blocks = False, None, {}
            log.warning(
                "rank %d keeps no more copies of its state, so a restart goes back to a checkpoint: %s",
                self._ranks.rank,
                quoted(error),
            )


def _past_queued_work(device: torch.device) -> AbstractContextManager[object]:
    """The device's queue may hold a collective that never ends."""
    return torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext()
