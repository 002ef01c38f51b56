"""Under torchrun no process outlives a lost rank for long, so the survivors save to the run's folder."""

import logging
import os
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial

from guard.runs.copies import Label
from guard.runs.run_folder import RunFolder
from guard.system.deadline import call_with_timeout
from guard_agents.comm.collectives import Collectives
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.failover.agent_store import AgentStore, SmallCopy, at_moment
from guard_agents.failover.model_copy import Block
from guard_agents.failover.rescue_files import RescueWriter
from guard_agents.failover.stall_watch import StallWatch
from guard_agents.failover.store import Alarm, Offer, Role, Store

log = logging.getLogger("guard")

MOST_RANKS = 256
"""All of them write to one store on every step."""
_ANSWER_SECONDS = 3.0
_READ_SECONDS = 10.0
_LATECOMER_SECONDS = 2.0
"""A rank that is still in the loop's body has this long to hand over its state."""
_NOTHING_TO_SAVE = (
    "rank %d holds no state that the next start could resume from (%s). It had made its update already, "
    "or the steps are too short for a handover in each, and it has no copy of an earlier state"
)


class TorchrunStore(Store):
    """Small copies go to the store of torchrun's agent. Copies of the model stay in this process."""

    outlives_ranks = False

    def __init__(
        self, folder: RunFolder, start: str, ranks: Collectives, heartbeat: Heartbeat, hang_timeout: float
    ) -> None:
        self._rank = ranks.rank
        self._all_ranks = range(ranks.size)
        self._agent = AgentStore(start, ranks.rank, ranks.size)
        self._watch = StallWatch(heartbeat, self._agent.longest_silence, hang_timeout)
        self._writer = RescueWriter(folder, ranks.rank)
        self._role = Role()
        self._models: dict[str, Offer] = {}
        """By slot."""

    @staticmethod
    def is_launcher() -> bool:
        return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"

    def assume(self, role: Role) -> None:
        self._role = role
        self._agent.mirrored_ranks = role.stands_in_for
        self._agent.takes_roll_calls = self._may_give_model

    @property
    def keeps_models(self) -> bool:
        """A copy is of use only in a process that survives, which has to be a replica's."""
        return self._role.every_model_has_replicas

    @property
    def trouble(self) -> str | None:
        return self._agent.trouble

    def hand_over(self, label: Label, payload: bytes) -> None:
        self._agent.put(SmallCopy(label, payload))

    def vacate(self, label: Label) -> None:
        self._models.pop(label.slot, None)

    def secure(self, label: Label, payload: bytes, block: Block) -> None:
        self._models[label.slot] = Offer(label, lambda: (payload, block))

    @property
    def is_securing(self) -> bool:
        return False

    def drop_models(self, run_id: str) -> None:
        self._models = {}

    def stand_by(self, rescue: Callable[[Alarm], None]) -> None:
        self._agent.open()
        self._watch.open(rescue)

    def rescue(self, offer: Offer | None, alarm: Alarm) -> None:
        offers = [offer] if offer else []
        if alarm.is_fatal:
            offers += sorted(self._models.values(), key=lambda held: held.label.moment.serial, reverse=True)
        if alarm.is_fatal and self._may_give_model and not offers:
            log.warning(_NOTHING_TO_SAVE, self._rank, alarm.reason)
        try:
            copies = self._copies_if_chosen(offers, alarm)
        except (TimeoutError, RuntimeError):
            self._rescue_without_store(offers, alarm)
        else:
            self._save_newest(offers, copies, self._all_ranks, alarm)

    def after_checkpoint(self, run_id: str, *, is_final: bool) -> None:
        self._writer.remove_written()

    def close(self) -> None:
        self._models = {}
        self._watch.close()
        self._agent.close()

    @property
    def _may_give_model(self) -> bool:
        """Where some replicas hold copies, the choice is among them, so that one can fall back on those."""
        return self._role.has_replicas and (self._role.holds_model or not self.keeps_models)

    def _copies_if_chosen(self, offers: Sequence[Offer], alarm: Alarm) -> list[SmallCopy]:
        """Return all ranks' small copies if this rank is to save its model. Raise if the store is lost."""
        is_candidate = bool(offers) and self._may_give_model
        topic = f"rank {self._rank}"
        if is_candidate:
            newest = offers[0].label
            topic = f"{newest.moment.serial} {newest.replica} {alarm.is_fatal}"
        claim = partial(self._agent.is_first_to_claim, topic)
        if not (call_with_timeout(claim, _ANSWER_SECONDS, "the store") and is_candidate):
            return []
        deadline = time.monotonic() + _LATECOMER_SECONDS
        while True:
            copies = call_with_timeout(self._agent.read_all, _READ_SECONDS, "the store")
            is_whole = len(at_moment(copies, offers[0].label.moment)) == len(self._all_ranks)
            if is_whole or not alarm.is_fatal or time.monotonic() > deadline:
                return copies
            time.sleep(0.1)

    def _rescue_without_store(self, offers: Sequence[Offer], alarm: Alarm) -> None:
        """Each rank saves its own small copies, and the stand-in for rank 0's host its model."""
        copies = self._agent.held_here()
        if copies:
            self._writer.write_small(copies)
        if self._role.stands_in_for:
            self._save_newest(offers, copies, (self._rank, *self._role.stands_in_for), alarm)

    def _save_newest(
        self, offers: Sequence[Offer], copies: Sequence[SmallCopy], ranks: Collection[int], alarm: Alarm
    ) -> None:
        """Save the first of the models for which all these ranks have a small copy."""
        for offer in offers:
            fitting = at_moment(copies, offer.label.moment)
            if not all(rank in fitting for rank in ranks):
                continue
            if self._writer.has_written(offer.label.moment):
                return
            model = offer.copy()
            if model is not None:
                url = self._writer.write_model(offer.label, *model, list(fitting.values()))
                text = "rank %d has saved the state before step %d for the next start, because %s: %s"
                log.warning(text, self._rank, offer.label.moment.step, alarm.reason, url)
                return
        if offers and copies and alarm.is_fatal:
            log.warning(_NOTHING_TO_SAVE, self._rank, alarm.reason)
