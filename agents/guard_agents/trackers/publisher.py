"""Decides what the trackers are told, and which of them."""

import logging
import random
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from guard.records import Incident, Kind, Overrides
from guard_agents.trackers.mlflow import MLflow
from guard_agents.trackers.outbox import Outbox
from guard_agents.trackers.tensorboard import TensorBoard
from guard_agents.trackers.tracker import Entry, Tracker
from guard_agents.trackers.wandb import WandB

log = logging.getLogger("guard")

TRACKERS: tuple[type[Tracker], ...] = (TensorBoard, WandB, MLflow)
WAIT_SECONDS = 2.0
_MOST_UNSENT = 100
_SEEN_BY_LAUNCHER = (Kind.WORKER_LOST, Kind.HANG, Kind.FAULTY_HOST)


class TrackerPublisher:
    """Sends incidents to the script's trackers. Until there is one, it does not even look for them."""

    def __init__(self, *, is_on: bool, is_restart: bool) -> None:
        self._is_on, self._is_restart = is_on, is_restart
        self._known: dict[type[Tracker], Tracker] = {}
        self._outboxes: defaultdict[type[Tracker], Outbox] = defaultdict(Outbox)
        self._unsent: deque[Entry] = deque(maxlen=_MOST_UNSENT)
        """From before the script opened a tracker."""
        self._has_news = False

    def prefer(self, trackers: Iterable[Tracker | None]) -> None:
        """A trainer's own, each in place of the active one of its kind."""
        self._known = {type(each): each for each in trackers if each is not None}

    def publish(self, incident: Incident, incidents: Sequence[Incident], overrides: Overrides) -> None:
        self._add(Entry.of(incident.step, incidents, overrides.latest.lr_factor, incident))
        self.flush()

    def start(self, step: int, incidents: Sequence[Incident], overrides: Overrides) -> None:
        """A resumed script often opens a new run of its tracker, which knows nothing of earlier remedies."""
        if incidents and not self._has_news:
            cause = incidents[-1] if self._is_restart and incidents[-1].kind in _SEEN_BY_LAUNCHER else None
            self._add(Entry.of(step, incidents, overrides.latest.lr_factor, cause))
        self.flush()

    def flush(self) -> None:
        """Never raises, and never waits longer than `WAIT_SECONDS`."""
        if not self._unsent:
            return
        state = random.getstate()  # clients draw from it for their ids and retries
        entries, deadline = list(self._unsent), time.monotonic() + WAIT_SECONDS
        for kind in TRACKERS:
            try:
                if (tracker := self._find(kind)) is not None:
                    self._outboxes[kind].put(tracker, entries)
                    self._unsent.clear()
            except Exception as error:
                log.debug("cannot reach %s: %r", kind.name, error)
        for outbox in self._outboxes.values():
            outbox.wait(max(0.0, deadline - time.monotonic()))
        if not self._unsent and threading.current_thread() is threading.main_thread():
            random.setstate(state)

    def _add(self, entry: Entry) -> None:
        if self._is_on:
            self._unsent.append(entry)
            self._has_news = True

    def _find(self, kind: type[Tracker]) -> Tracker | None:
        known = self._known.get(kind)
        if known is not None and (not isinstance(known, TensorBoard) or known.is_open):
            return known
        if isinstance(found := kind.active(), TensorBoard):  # the search takes long in a large heap
            self._known[kind] = found
        return found
