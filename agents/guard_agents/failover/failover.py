"""What a rank does before every step so that its death, or another's, costs as few steps as possible.

Each rank copies its model as often as a budget allows. A rank with replicas also hands over its
own small state before every step, so that a survivor can add the model just in time.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from guard.config import GuardConfig
from guard.records import Activity
from guard.runs.copies import Label, Moment
from guard.system.device_errors import is_loss_of_peer
from guard_agents.comm.barrier import Barrier, Part
from guard_agents.comm.collectives import Collectives
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.failover.capture_mode import can_spare_captures, spare_captures
from guard_agents.failover.courier import Contents, Courier, Parcel, Unwrap
from guard_agents.failover.model_copy import Block, ModelCopier
from guard_agents.failover.notice import Notice
from guard_agents.failover.packing import Packer
from guard_agents.failover.replica_survey import SLOTS, ReplicaSurvey
from guard_agents.failover.sources import Sources
from guard_agents.failover.state_parts import StateParts
from guard_agents.failover.store import Alarm, Offer, Role
from guard_agents.failover.time_share import TimeShare
from guard_agents.model.watched import Watched
from guard_agents.parallel.topology import Topology
from guard_agents.restore.memory_budget import MEMORY
from guard_agents.restore.memory_limit import host_memory
from guard_agents.step.progress import Progress

log = logging.getLogger("guard")

FAILOVER = Part(
    "failover",
    "A restart goes back to a checkpoint",
    expected=(OSError, EOFError, MemoryError, dist.DistError),
)

_ROOM_SECONDS = 1.0
"""While the host has no room for copies, it is looked at this often."""
_BOUNDARY_SECONDS = 3.0
"""A rescue waits this long for the training thread to reach the next step."""
_PORTION_BESIDE_HANDOVERS = 1 / 2
"""Of the time for copies. Handovers take time too, and cover most deaths."""
_PORTION_BESIDE_CHECKSUMS = 1 / 2
"""The node's store reads each copy again, which takes as long. A job on CPUs pays for that."""
_STREAMS_IN_POOL = 32
"""torch hands these out in turn."""
_OFF = "failover is off, so a lost worker sends the job back to a checkpoint or an old copy: %s"


@dataclass(frozen=True)
class _NothingToOffer:
    """This rank made no handover before the current step, or its model has changed since."""


@dataclass(frozen=True)
class _HandedOver:
    """This rank handed over its own state before the current step, and may add its model to that."""

    moment: Moment
    parcel: Parcel
    interruptions: tuple[int, int]
    """How often the user's code between steps, and a recovery, had begun by then."""


@dataclass(frozen=True)
class _Off:
    """There is no store, or keeping copies has failed."""


_State = _NothingToOffer | _HandedOver | _Off


class Failover:
    """Keeps copies of the state in a store that outlives the worker. No failure in here reaches the run.

    Every copy of a rank with replicas is labelled with a digest of that rank's model. The next start puts a
    model together with another rank's own state only if the two labels agree, so it is exact.
    """

    def __init__(
        self,
        barrier: Barrier,
        config: GuardConfig,
        sources: Sources,
        parts: StateParts,
        watched: Watched,
        progress: Progress,
        run_id: Callable[[], str],
        ranks: Collectives,
        heartbeat: Heartbeat,
        topology: Topology,
    ) -> None:
        """Make this before any resume."""
        self._barrier = barrier
        self._store = sources.store
        self._why_no_store = sources.why_no_store
        self._parts = parts
        self._watched = watched
        self._progress = progress
        self._run_id = run_id
        self._start = sources.start
        self._ranks = ranks
        self._heartbeat = heartbeat
        self._copies_outlive_ranks = self._store is not None and self._store.outlives_ranks
        self._survey = ReplicaSurvey(
            config,
            parts,
            watched,
            ranks,
            copies_outlive_ranks=self._copies_outlive_ranks,
            trains_alone=topology.has_trained_alone,
        )
        self._courier = Courier(watched.device)
        self._model_courier = Courier(watched.device)
        self._state: _State = _Off()
        if self._store is not None:
            self._copier = ModelCopier(watched)
            self._state = _NothingToOffer()
        self._handovers = TimeShare(config.failover.time_share)
        self._copies = TimeShare(config.failover.time_share)
        self._gap = Notice(_OFF, f"failover is on again on rank {ranks.rank}", waits=True)
        self._trouble = Notice(
            f"rank {ranks.rank}'s copies of the state would be lost with its host, because %s",
            f"rank {ranks.rank}'s copies of the state reach another host again",
            waits=False,
        )
        self._has_rescued = False
        """Since the last boundary. The store then holds what the next start needs."""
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
                    self._rescue(self._offer(), Alarm("a collective has failed"))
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
        if self._store is None or not self._may_copy:
            return True
        with self._harmless():
            if self._model_courier.is_on_its_way or self._store.is_securing:
                return True
            self._copies.raise_last_cost(self._model_courier.finish())
            return not (self._is_copy_due and self._claim_room())
        return True

    def give_way(self) -> bool:
        """Free the copies of the model, here and in the node's store. They come back when there is room."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            if not self.held_bytes or self._has_rescued:
                return False
            assert self._store is not None
            self._free_blocks()
            self._store.drop_models(self._run_id())
            return True
        finally:
            self._lock.release()

    def at_boundary(self) -> None:
        """Hand over this rank's own state. Call it between steps, before anything that waits for a rank."""
        self._serial += 1
        if isinstance(self._state, _Off):
            self._gap.update(self._why_no_store if self._ranks.rank == 0 else None)
            return
        with self._harmless():
            self._handovers.raise_last_cost(self._courier.finish())
            self._time_the_step()
            fits = self._handovers.covers(self._step_seconds)
            with self._lock:
                self._has_rescued = False
                self._enter(_NothingToOffer())
            if self._survey.role.has_replicas and (fits or self._handovers.is_worth_timing):
                with self._handovers.timing():
                    self._hand_over_own()
            assert self._store is not None
            self._trouble.update(self._store.trouble)
            self._gap.update(self._why_off(fits))

    def before_step(self, *, may_copy: bool) -> None:
        """Copy the model if that is due. All ranks call this after `at_boundary`, in the same state."""
        if self._store is None:
            return
        surveys = self._survey.count
        is_surveyed = self._survey.before_step(self._progress.updates, self._copier.size_of)
        if is_surveyed:
            with self._harmless():
                self._copies.raise_last_cost(self._model_courier.finish())
                self._store.assume(self._survey.role)
        is_first_survey = surveys == 0 and self._survey.count == 1
        if is_first_survey:
            self.at_boundary()  # only now does the rank know that it has replicas
        if (may_copy or is_first_survey) and self._may_copy:
            with self._harmless():
                self._copy_state()

    @property
    def _may_copy(self) -> bool:
        if self._store is None or isinstance(self._state, _Off):
            return False
        return self._survey.may_copy and self._store.keeps_models

    @property
    def _is_copy_due(self) -> bool:
        copies = self._copies
        portion = 1.0
        if self._survey.role.has_replicas and self._handovers.covers(self._step_seconds):
            portion *= _PORTION_BESIDE_HANDOVERS
        if self._copies_outlive_ranks and self._watched.device.type == "cpu":
            portion *= _PORTION_BESIDE_CHECKSUMS
        return copies.covers(self._step_seconds) or copies.is_paid_for(portion) or copies.is_in_doubt

    def _why_off(self, handover_fits: bool) -> str | None:
        """Return why neither survivors nor copies would cover a loss. Only rank 0 tells what all share."""
        role = self._survey.role
        if not self._survey.count or (role.has_replicas and handover_fits):
            return None
        rank = self._ranks.rank
        if self._may_copy:
            lacks_room = role.holds_model and self.held_bytes < self._survey.bytes_on_host
            return f"{self._ranks.host} has no memory to spare for copies" if lacks_room else None
        if role.has_replicas:
            return f"handing over rank {rank}'s state on each step takes more than `failover.time_share`"
        if rank > 0:
            return None
        if self._survey.may_copy:
            return "the ranks are not replicas, and only `guard run` keeps copies of shards"
        return "the ranks are not replicas, and `snapshot.memory` is 0 or their state cannot be copied"

    def _claim_room(self) -> bool:
        """Return whether the memory budget has granted room for the copies, asking for it if need be."""
        wanted = self._survey.bytes_on_host
        if wanted > self.held_bytes and time.monotonic() >= self._next_look_at_room:
            if wanted - self.held_bytes <= MEMORY.room():
                self.held_bytes = wanted
                MEMORY.add(self)
            else:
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
            self._handovers.count_step()
            self._copies.count_step()
        self._step_began = now
        self._updates_at_boundary = self._progress.updates

    def _hand_over_own(self) -> None:
        with self._lock:
            label = self._label(f"own {self._serial % 2}")
            parcel = self._courier.pack(partial(self._capture_own, label))
            self._enter(_HandedOver(label.moment, parcel, self._interruptions()))
        self._courier.send(parcel, self._hand_over)

    def _capture_own(self, label: Label) -> Unwrap:
        """Capture this rank's own state, or take the handover's capture of the same moment."""
        state = self._state
        now = (label.moment, self._interruptions())
        if isinstance(state, _HandedOver) and (state.moment, state.interruptions) == now:
            return partial(_in_slot, state.parcel, label.slot)
        own = self._parts.queue_own()
        if not self._survey.role.has_replicas:
            return lambda: Contents(label, own())
        digest = self._parts.queue_digest(self._parts.model_without_waiting())
        return lambda: Contents(label._replace(replica=digest()), own())

    def _copy_state(self) -> None:
        """Copy the model, or on a rank whose replica does that, only its own state."""
        holds_model = self._survey.role.holds_model
        slot = self._copies_made % SLOTS
        self._copies_made += 1
        label = self._label(f"own with model {slot}")
        with self._lock:
            if not self._claim_room():
                return
            if holds_model and (slot not in self._blocks or self._blocks[slot].size < self._survey.size):
                self._blocks[slot] = Block(self._survey.size)  # untimed, since it is paid for only once
        capture = partial(self._capture_with_model, slot) if holds_model else self._capture_own
        with self._copies.timing():
            with self._lock:
                parcel = self._model_courier.pack(partial(capture, label))
            self._model_courier.send(parcel, partial(self._secure, slot, self._survey.role))

    def _capture_with_model(self, slot: int, label: Label) -> Unwrap:
        assert self._store is not None
        self._store.vacate(_of_model(label, slot))
        model = self._parts.model_without_waiting()
        read_model, block = self._copier.queue_copy(model, self._blocks.get(slot))
        self._blocks[slot] = block
        read_own = self._capture_own(label)

        def unwrap() -> Contents:
            packed = read_model()
            return read_own()._replace(model=None if packed is None else (packed, block))

        return unwrap

    def _secure(self, slot: int, role: Role, contents: Contents) -> None:
        assert self._store is not None
        if contents.model is not None:
            packed, block = contents.model
            payload = Packer().pack({"own": contents.own, "model": packed})
            self._store.secure(_of_model(contents.label, slot), payload, block)
        elif role.holds_model:  # a frozen weight has changed, and the next copy will hold it
            return
        travels_with_model = role.holds_model and role.is_on_one_host and self._copies_outlive_ranks
        if not travels_with_model:
            self._hand_over(contents)
        self._heartbeat.safe_step = contents.label.moment.step

    def _rescue_from_outside(self, alarm: Alarm) -> None:
        """Rescue on another thread, since the training thread may wait in a collective that never fails."""
        deadline = time.monotonic() + _BOUNDARY_SECONDS
        # To read sharded modules runs their hooks, which only the training thread may.
        may_read = self._survey.role.has_replicas and not self._watched.sharded_modules()
        with self._harmless():
            _ready_this_thread(self._watched.device)
            while True:
                with self._lock:
                    offer = self._offer() if may_read else None
                    if offer or not may_read or time.monotonic() > deadline:
                        self._rescue(offer, alarm)
                        return
                time.sleep(0.05)

    def _rescue(self, offer: Offer | None, alarm: Alarm) -> None:
        """Have the store save what it can. The caller holds the lock."""
        if self._store is not None and not isinstance(self._state, _Off):
            self._has_rescued = True
            self._store.rescue(offer, alarm)

    def _offer(self) -> Offer | None:
        """Offer the model if it still has the bits that it had at the handover. The caller holds the lock."""
        state = self._state
        if not isinstance(state, _HandedOver) or state.parcel.contents is None:
            return None
        contents = state.parcel.contents
        with _past_queued_work(self._watched.device):
            if not self._is_unchanged(state, contents):
                self._enter(_NothingToOffer())
                return None
        label = contents.label._replace(slot="rescue", has_model=True)
        return Offer(label, partial(self._copy_live, state, contents))

    def _copy_live(self, state: _HandedOver, contents: Contents) -> tuple[bytes, Block] | None:
        # This copy is likely the process's last act, so it may take all that is free. Past that it is killed.
        if self._survey.size > host_memory().free:
            text = "rank %d cannot save its model for the next start: %s has no room for %d bytes more"
            log.warning(text, self._ranks.rank, self._ranks.host, self._survey.size)
            return None
        with _past_queued_work(self._watched.device):
            model, block = self._copier.copy(self._parts.model())
            if not self._is_unchanged(state, contents):  # the training thread has gone on meanwhile
                return None
        return Packer().pack({"model": model, "own": contents.own}), block

    def _is_unchanged(self, state: _HandedOver, contents: Contents) -> bool:
        is_same_step = self._progress.index == contents.label.moment.step
        if not is_same_step or self._interruptions() != state.interruptions:
            return False
        return self._parts.digest(self._parts.model()) == contents.label.replica

    def _hand_over(self, contents: Contents) -> None:
        """Call this without the lock, which a rescue needs while this waits for a lost host."""
        assert self._store is not None
        self._store.hand_over(contents.label, Packer().pack({"own": contents.own}))

    def _label(self, slot: str) -> Label:
        """Name a copy of the state as it is now. A rank with replicas has yet to put in the digest."""
        moment = Moment(
            step=self._progress.index,
            revision=self._progress.overrides.revision,
            serial=self._serial,
            start=self._start,
            run_id=self._run_id(),
            world_size=self._ranks.size,
        )
        return Label(moment, self._ranks.rank, slot, f"rank-{self._ranks.rank}")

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


def _of_model(label: Label, slot: int) -> Label:
    return label._replace(slot=f"model {slot}", has_model=True)


def _in_slot(parcel: Parcel, slot: str) -> Contents:
    contents = parcel.contents or parcel.unwrap()
    return Contents(contents.label._replace(slot=slot), contents.own)


def _ready_this_thread(device: torch.device) -> None:
    """A new thread starts on device 0, and its calls would break a graph that the script is capturing."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if can_spare_captures():
            spare_captures()


def _past_queued_work(device: torch.device) -> AbstractContextManager[object]:
    """Use an idle stream. The script's may wait for a collective that never ends, and so may NCCL's."""
    if device.type != "cuda":
        return nullcontext()
    pool = [torch.cuda.Stream(device) for _ in range(_STREAMS_IN_POOL)]
    return torch.cuda.stream(next((stream for stream in pool if stream.query()), pool[0]))
