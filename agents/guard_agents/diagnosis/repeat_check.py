"""The one check of whether a run that may be healthy can have its step run again."""

from collections.abc import Callable
from typing import Any

from guard_agents.comm.collectives import Collectives
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.script_state import script_state
from guard_agents.model.watched import Watched
from guard_agents.parallel.topology import Topology

_STEPS_TO_SETTLE = 2
"""Wrappers and lazy layers set themselves up in the first steps."""
_ROUND_STEPS = frozenset(10**power + offset for power in range(1, 10) for offset in (-1, 0))
"""What a script does only now and then, it mostly does at these too."""


class RepeatCheck:
    """Watches a few real steps for changes to the script's own state, such as a counter or an average.

    The guard could not take those back. One step that makes any is enough to forbid all repeats.
    """

    def __init__(self, watched: Watched, topology: Topology, ranks: Collectives) -> None:
        self._topology = topology
        self._watched = watched
        self._ranks = ranks
        self._step: Callable[[Any], Any] | None = None
        self._steps_seen = 0
        self._requested: int | None = None
        self._watching: tuple[list[Any], list[Any] | None] | None = None
        self._left_alone: bool | None = None
        """What the last step showed on this rank, until the ranks have agreed on it."""
        self._is_first_finding = True
        self.is_safe = False
        """Equal on all ranks. False until a step has been watched."""

    def follow(self, step: Callable[[Any], Any]) -> None:
        """A stretch of training begins. What is known of one step function says nothing of another."""
        if self._step is not None and self._step != step:
            self.is_safe = False
            self._steps_seen = 0
            self._left_alone = None
            self._is_first_finding = True
        self._step = step

    def request(self, index: int) -> None:
        """On every rank, to have that step watched too."""
        self._requested = index

    def agree(self) -> None:
        """On every rank, before each step and before anything reads `is_safe`."""
        if self._left_alone is not None:
            is_clean = not self._ranks.any(not self._left_alone)
            self.is_safe = is_clean and (self.is_safe or self._is_first_finding)
            self._left_alone = None
            self._is_first_finding = False

    def before_step(self, index: int, batch: Batch) -> None:
        self._steps_seen += 1
        if self._steps_seen <= _STEPS_TO_SETTLE:
            return
        is_due = index in _ROUND_STEPS or index == self._requested
        if self._is_first_finding or (is_due and self.is_safe):
            # An edit of the batch shows in its pristine copy wherever that could not be copied.
            reach = [self._step, *(part.value for part in batch.parts)]
            self._watching = reach, self._state_of(reach)

    def after_step(self) -> None:
        """The user's code has run."""
        if self._watching is not None:
            reach, before = self._watching
            self._watching = None
            self._left_alone = before is not None and before == self._state_of(reach)

    def _state_of(self, reach: list[Any]) -> list[Any] | None:
        # A pipeline stage sends, and a layout that owns the weights writes, from this thread.
        # That is not the script's doing.
        is_a_stage = len(self._topology.peers) < self._ranks.size
        return script_state(reach, self._watched, with_output=not (is_a_stage or self._topology.owns_weights))

    def state_dict(self) -> dict[str, bool]:
        """A resumed run may need the answer before its first step."""
        return {"is_safe": self.is_safe}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        if self._is_first_finding:  # a rollback forgets nothing
            self.is_safe = state["is_safe"]
