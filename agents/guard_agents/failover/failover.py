"""What a rank does before every step so that its death, or another's, costs as few steps as possible.

Each rank copies its model to its node as often as a budget allows. A rank with replicas also hands over its
own small state before every step, so that a survivor can add the model just in time.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from guard.config import GuardConfig
from guard.records import Activity
from guard.runs.copies import Label, Moment
from guard.system.device_errors import is_loss_of_peer
from guard_agents.comm.barrier import Barrier, Part
from guard_agents.comm.collectives import Collectives
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.failover.model_copy import Block, ModelCopier
from guard_agents.failover.node_store import NodeStore
from guard_agents.failover.packing import Packer
from guard_agents.failover.replica_survey import SLOTS, ReplicaSurvey
from guard_agents.failover.state_parts import Own, StateParts
from guard_agents.failover.store import Store
from guard_agents.failover.time_share import TimeShare
from guard_agents.model.watched import Watched
from guard_agents.restore.memory_budget import MEMORY
from guard_agents.restore.memory_limit import host_memory
from guard_agents.step.progress import Progress

log = logging.getLogger("guard")

FAILOVER = Part(
    "failover",
    "A restart goes back to a checkpoint",
    expected=(OSError, EOFError, MemoryError, dist.DistError),
)

_RETRY_EVERY = 100
"""A handover that did not fit its budget is timed again after this many steps."""
_ROOM_SECONDS = 1.0
"""While the host has no room for copies, it is looked at this often."""
_BOUNDARY_SECONDS = 3.0
"""A rescue waits this long for the training thread to reach the next step."""


@dataclass(frozen=True)
class _NothingToOffer:
    """This rank made no handover before the current step, or its model has changed since."""


@dataclass(frozen=True)
class _HandedOver:
    """This rank handed over its own state before the current step, and may add its model to that."""

    label: Label
    """Its `replica` is the digest that the model had then."""
    own: Own
    interruptions: tuple[int, int]
    """How often the user's code between steps, and a recovery, had begun by then."""


@dataclass(frozen=True)
class _Rescued:
    """A rank is lost, and this one has done what it could."""


@dataclass(frozen=True)
class _Off:
    """There is no store, or keeping copies has failed."""


_State = _NothingToOffer | _HandedOver | _Rescued | _Off


class Failover:
    """Keeps copies of the state in a store that outlives the worker. No failure in here reaches the run.

    Every copy of a rank with replicas is labelled with a digest of that rank's model. The next start puts a
    model together with another rank's own state only if the two labels agree, so it is exact.
    """

    def __init__(
        self,
        barrier: Barrier,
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
        """Make this before any resume. Either all ranks have a `store`, or none has."""
        self._barrier = barrier
        self._store = store
        self._parts = parts
        self._watched = watched
        self._progress = progress
        self._run_id = run_id
        self._start = start
        self._ranks = ranks
        self._heartbeat = heartbeat
        self._survey = ReplicaSurvey(config, parts, watched, ranks)
        self._state: _State = _Off()
        if store is not None:
            self._copier = ModelCopier(watched)
            self._state = _NothingToOffer()
        self._handovers = TimeShare(config.failover.time_share)
        self._copies = TimeShare(config.failover.time_share)
        self._serial = 0
        self._copies_made = 0
        self._blocks: dict[int, Block] = {}
        self.held_bytes = 0
        """What the memory budget has granted for the copies on this host."""
        self._next_look_at_room = 0.0
        self._step_began = time.monotonic()
        self._step_seconds = 0.0
        self._updates_at_boundary = progress.updates
        self._lock = threading.Lock()
        """Held during a copy, and during a rescue or a retreat, which may run on other threads."""

    @contextmanager
    def training(self) -> Iterator[None]:
        """Save the model for the next start if a rank is lost inside this block."""
        if self._store is not None:
            with self._harmless():
                self._store.stand_by(self._rescue_from_outside)
        try:
            yield
        except Exception as error:
            if is_loss_of_peer(error):
                with self._lock, self._harmless():
                    if isinstance(self._state, _HandedOver):
                        self._watched.reshard()
                        self._rescue()
                    self._enter(_Rescued())
            raise
        finally:
            with self._lock:
                self._free_blocks()
                if isinstance(self._state, _HandedOver):
                    self._enter(_NothingToOffer())
            if self._store is not None:
                self._store.close()

    @property
    def holds_up_copy(self) -> bool:
        """Whether this rank objects to a copy of the model before the next step. It takes all to agree."""
        if not (self._may_copy and isinstance(self._store, NodeStore)):
            return True
        with self._harmless():
            is_due = not self._store.is_securing and self._copies.covers(self._copies.idle_seconds)
            return not (is_due and self._claim_room())
        return True

    def give_way(self) -> bool:
        """Free the copies of the model, here and in the node's store. They come back when there is room."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            if not self.held_bytes or isinstance(self._state, _Rescued):
                return False
            assert isinstance(self._store, NodeStore)
            self._free_blocks()
            self._store.release(self._run_id())
            return True
        finally:
            self._lock.release()

    def at_boundary(self) -> None:
        """Hand over this rank's own state. Call it between steps, before anything that waits for a rank."""
        self._serial += 1
        if isinstance(self._state, _Off):
            return
        with self._lock, self._harmless():
            self._enter(_NothingToOffer())
            self._time_the_step()
            fits = self._handovers.covers(self._step_seconds) or self._serial % _RETRY_EVERY == 0
            if self._survey.has_replicas and fits:
                with self._handovers.timing():
                    label = self._label(f"own {self._serial % 2}")
                    own = self._parts.own()
                    self._hand_over(label, own)
                self._enter(_HandedOver(label, own, self._interruptions()))

    def before_step(self, *, may_copy: bool) -> None:
        """Copy the model if that is due. All ranks call this after `at_boundary`, in the same state."""
        if self._store is None:
            return
        is_first_survey = self._survey.before_step(self._progress.updates, self._copier.size_of)
        if is_first_survey:
            self.at_boundary()  # only now does the rank know that it has replicas
        if (may_copy or is_first_survey) and self._may_copy and isinstance(self._store, NodeStore):
            with self._lock, self._harmless():
                if self._claim_room():
                    self._copy_model(self._store)

    @property
    def _may_copy(self) -> bool:
        return self._survey.may_copy and not isinstance(self._state, _Off)

    def _claim_room(self) -> bool:
        """Return whether the memory budget has granted room for the copies, asking for it if need be."""
        wanted = self._survey.bytes_on_host
        if wanted > self.held_bytes and time.monotonic() >= self._next_look_at_room:
            if wanted - self.held_bytes <= MEMORY.room():
                self.held_bytes = wanted
                MEMORY.add(self)
            else:
                if not self._next_look_at_room:
                    log.info("%s has no room for copies of the model just now", self._ranks.host)
                self._next_look_at_room = time.monotonic() + _ROOM_SECONDS
        return wanted <= self.held_bytes

    def _free_blocks(self) -> None:
        self._blocks = {}
        self.held_bytes = 0
        MEMORY.remove(self)

    def _enter(self, state: _State) -> None:
        if not isinstance(self._state, _Off):
            self._state = state

    def _time_the_step(self) -> None:
        now = time.monotonic()
        if self._progress.updates != self._updates_at_boundary:
            self._step_seconds = now - self._step_began
        self._step_began = now
        self._updates_at_boundary = self._progress.updates

    def _copy_model(self, store: NodeStore) -> None:
        survey = self._survey
        slot = self._copies_made % SLOTS
        self._copies_made += 1
        if survey.holds_model and (slot not in self._blocks or self._blocks[slot].size < survey.size):
            self._blocks[slot] = Block(survey.size)
        with self._copies.timing():
            label = self._label(f"model {slot}")._replace(has_model=survey.holds_model)
            own = self._own_at(label.moment)
            content: dict[str, Any] = {"own": own}
            block = None
            if survey.holds_model:
                store.vacate(label)
                content["model"], block = self._copier.copy(self._parts.model(), self._blocks[slot])
                self._blocks[slot] = block
                if not survey.is_on_one_host:  # the neighbour lacks only the own part
                    self._hand_over(label._replace(slot=f"own with model {slot}", has_model=False), own)
            store.secure(label, Packer().pack(content), block, forward=survey.is_on_one_host)
        self._heartbeat.safe_step = self._progress.index

    def _own_at(self, moment: Moment) -> Own:
        state = self._state
        if isinstance(state, _HandedOver) and state.label.moment == moment:
            return state.own
        return self._parts.own()

    def _rescue_from_outside(self) -> None:
        """Rescue on another thread, since the training thread may wait in a collective that never fails."""
        deadline = time.monotonic() + _BOUNDARY_SECONDS
        # To read sharded modules runs their hooks, which only the training thread may.
        may_read = not self._watched.sharded_modules()
        while self._survey.has_replicas and time.monotonic() < deadline:
            with self._lock, self._harmless():
                if may_read:
                    self._rescue()
                if isinstance(self._state, _Rescued | _Off):
                    return
            time.sleep(0.01)

    def _rescue(self) -> None:
        """Save the model if it still has the bits that it had at the handover. The caller holds the lock."""
        state = self._state
        if not isinstance(state, _HandedOver):
            return
        assert self._store is not None
        self._enter(_NothingToOffer())
        label = state.label._replace(slot="rescue", has_model=True)
        with _past_queued_work(self._watched.device):
            if not self._is_unchanged(state):
                return
            # This copy is the process's last act, so it may take all that is free. Past that it is killed.
            if self._survey.size > host_memory().free:
                raise MemoryError(f"the host has no room for {self._survey.size} bytes more")
            if self._store.volunteer(label):
                model, block = self._copier.copy(self._parts.model(), None)
                if not self._is_unchanged(state):  # the training thread has gone on meanwhile
                    return
                self._store.rescue(label, Packer().pack({"model": model, "own": state.own}), block)
        self._enter(_Rescued())

    def _is_unchanged(self, state: _HandedOver) -> bool:
        is_same_step = self._progress.index == state.label.moment.step
        if not is_same_step or self._interruptions() != state.interruptions:
            return False
        return self._parts.digest(self._parts.model()) == state.label.replica

    def _hand_over(self, label: Label, own: Own) -> None:
        assert self._store is not None
        self._store.hand_over(label, Packer().pack({"own": own}))

    def _label(self, slot: str) -> Label:
        """Name a copy of the state as it is now."""
        moment = Moment(
            step=self._progress.index,
            revision=self._progress.overrides.revision,
            serial=self._serial,
            start=self._start,
            run_id=self._run_id(),
            world_size=self._ranks.size,
        )
        replica = f"rank-{self._ranks.rank}"
        if self._survey.has_replicas:
            replica = self._parts.digest(self._parts.model())
        return Label(moment, self._ranks.rank, slot, replica)

    def _interruptions(self) -> tuple[int, int]:
        """The user's callbacks and the guard's remedies may change state that the digest does not cover."""
        entered = self._heartbeat.entered
        return entered[Activity.USER_CODE], entered[Activity.RECOVERING]

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._state = _Off()
            self._free_blocks()
            self._barrier.hold_back(FAILOVER, error)


def _past_queued_work(device: torch.device) -> AbstractContextManager[object]:
    """Use another stream, since the device's queue may hold a collective that never ends."""
    if device.type == "cuda":
        return torch.cuda.stream(torch.cuda.Stream(device))
    return nullcontext()
