"""The one check of whether a run that may be healthy can have its step run again, and its data read again."""

import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from guard_agents.comm.collectives import Collectives
from guard_agents.data.batch import Batch
from guard_agents.data.feed import Feed
from guard_agents.diagnosis.script_copy import preserved
from guard_agents.diagnosis.script_state import Counter, bytes_written, counters_in, script_state
from guard_agents.model.watched import Watched
from guard_agents.parallel.topology import Topology

_STEPS_TO_SETTLE = 2
"""Wrappers and lazy layers set themselves up in the first steps."""
_ROUND_STEPS = frozenset(10**power + offset for power in range(1, 10) for offset in (-1, 0))
"""What a script does only now and then, it mostly does at these too."""
_STEPS_OF_OUTPUT_WATCHED = 1000
"""Later ones are watched only if one of these had output, since each look flushes the script's streams."""
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_CLOCK_TICK_SECONDS = 1.0


class _Changes(IntEnum):
    """What a step does to the script's own state."""

    NOTHING = 0
    COUNTERS = 1
    MORE = 2


class _Reached(NamedTuple):
    """The script's state at one moment."""

    roots: list[Any]
    state: list[Any] | None
    counters: list[Counter]


class _Output(NamedTuple):
    """How much this thread had written when a step began."""

    step: int
    written: int
    modules: int
    time: float

    def has_grown(self) -> bool:
        """The bytecode of modules that the step was the first to import does not count."""
        written = (bytes_written() or 0) - self.written
        if not written:
            return False
        cached = 0
        for module in list(sys.modules.values())[self.modules :]:
            with suppress(KeyError, OSError, TypeError):
                status = Path(vars(module)["__cached__"]).stat()
                cached += status.st_size if status.st_mtime > self.time - _CLOCK_TICK_SECONDS else 0
        return written > cached


class RepeatCheck:
    """Watches a few real steps for changes to the script's own state, such as a counter or an average.

    One step that makes any is enough to forbid all repeats, but for those that hold the counters still.
    """

    def __init__(self, watched: Watched, topology: Topology, ranks: Collectives) -> None:
        self._topology = topology
        self._watched = watched
        self._ranks = ranks
        self._step: Callable[[Any], Any] | None = None
        self._steps_seen = 0
        self._requested: set[int] = set()
        self._watching: _Reached | None = None
        self._found: _Changes | None = None
        """What the last step showed on this rank, until the ranks have agreed on it."""
        self._is_first_finding = True
        self._changes = _Changes.MORE
        """Equal on all ranks. The worst is assumed until a step has been watched."""
        self._counters: list[Counter] = []
        """Those that the last watched step moved, as they were before it."""
        self._held: list[Counter] = []
        self._output: _Output | None = None
        self._last_step_with_output: int | None = None
        self._data: _Reached | None = None

    @property
    def is_safe(self) -> bool:
        """Whether the step leaves the script's own state alone."""
        return self._changes is _Changes.NOTHING

    @property
    def is_safe_but_for_counters(self) -> bool:
        """Whether it does so inside `holding_counters`."""
        return self._changes <= _Changes.COUNTERS

    def may_repeat_from(self, index: int) -> bool:
        """Tell whether this rank's steps from this one on have printed and written nothing."""
        return self._last_step_with_output is None or self._last_step_with_output < index

    def follow(self, step: Callable[[Any], Any]) -> None:
        """A stretch of training begins. What is known of one step function says nothing of another."""
        if self._step is not None and self._step != step:
            self._changes = _Changes.MORE
            self._steps_seen = 0
            self._found = None
            self._is_first_finding = True
        self._step = step
        self._counters = []
        self._data = None

    def request(self, index: int) -> None:
        """On every rank, to have that step watched too."""
        self._requested.add(index)

    def agree(self) -> None:
        """On every rank, before each step and before anything reads `is_safe`."""
        if self._found is None:
            return
        _, counting, doing_more = self._ranks.sum([self._found is changes for changes in _Changes])
        found = _Changes.COUNTERS if counting else _Changes.NOTHING
        if doing_more:
            found = _Changes.MORE
        self._changes = found if self._is_first_finding else max(found, self._changes)
        self._found = None
        self._is_first_finding = False

    def before_step(self, index: int, batch: Batch) -> None:
        self._steps_seen += 1
        may_have_output = index < _STEPS_OF_OUTPUT_WATCHED or self._last_step_with_output is not None
        if may_have_output and self._counts_output and (written := bytes_written()) is not None:
            self._output = _Output(index, written, len(sys.modules), time.time())
        is_due = index in _ROUND_STEPS or index in self._requested
        self._requested.discard(index)
        if self._steps_seen <= _STEPS_TO_SETTLE:
            return
        if self._is_first_finding or (is_due and self.is_safe_but_for_counters):
            # An edit of the batch shows in its pristine copy wherever that could not be copied.
            self._watching = self._reach([self._step, *(part.value for part in batch.parts)])

    def after_step(self) -> None:
        """The user's code has run."""
        if self._output is not None and self._output.has_grown():
            self._last_step_with_output = max(self._output.step, self._last_step_with_output or 0)
        self._output = None
        if self._watching is not None:
            before = self._watching
            self._watching = None
            self._found = self._changes_since(before)

    @contextmanager
    def holding_counters(self) -> Iterator[None]:
        """Meanwhile each repeat finds the counters as a watched step did, and so does no more than it."""
        present = [] if self.is_safe else self._reach([self._step]).counters
        self._held = [*present, *self._counters]
        try:
            yield
        finally:
            self._held = []
            _put_back(present)

    def preserving_script(self) -> AbstractContextManager[None]:
        """Put this around steps that were not watched, on every rank. One may do more than the rest."""
        reached: list[Any] = []
        script_state(
            [self._step], self._watched, in_sandbox=True, with_output=False, on_object=reached.append
        )
        return preserved(reached, self._watched, self._ranks)

    def before_repeat(self) -> None:
        """Call this before each further run of the step."""
        _put_back(self._held)

    def watch_data(self, feed: Feed) -> None:
        """Note the state of what reads the data, some fetches before `may_read_again` is asked."""
        if self._data is None and self.is_safe_but_for_counters:
            roots = feed.readers
            self._data = _Reached(roots, self._state_of_readers(roots), [])

    def may_read_again(self, feed: Feed) -> bool:
        """Tell whether this rank's data comes back the same, and reading it leaves no trace."""
        self.watch_data(feed)
        before, self._data = self._data, None
        if before is None:  # the step is what forbids it
            return True
        is_unchanged = before.state is not None and before.state == self._state_of_readers(before.roots)
        return feed.is_known_to_rewind and is_unchanged and not feed.opening_leaves_trace

    def _state_of_readers(self, roots: list[Any]) -> list[Any] | None:
        """A generator of the data's own is enough to forbid it, since a loader's workers may use it."""
        reached: list[Any] = []
        state = script_state(
            roots, self._watched, with_models=False, with_output=False, on_object=reached.append
        )
        return None if any(isinstance(thing, _GENERATORS) for thing in reached) else state

    def _changes_since(self, before: _Reached) -> _Changes:
        self._counters = [counter for counter in before.counters if _has_moved(counter)]
        after = [counter._replace(value=counter.present) for counter in self._counters]
        _put_back(self._counters)
        try:
            state = script_state(before.roots, self._watched, with_output=self._counts_output)
        finally:
            _put_back(after)
        if before.state is None or state != before.state:
            return _Changes.MORE
        return _Changes.COUNTERS if self._counters else _Changes.NOTHING

    def _reach(self, roots: list[Any]) -> _Reached:
        counters: list[Counter] = []

        def collect(thing: Any) -> None:
            counters.extend(counters_in(thing))

        state = script_state(roots, self._watched, with_output=self._counts_output, on_object=collect)
        return _Reached(roots, state, counters)

    @property
    def _counts_output(self) -> bool:
        # A pipeline stage sends, and a layout that owns the weights writes, from this thread.
        # That is not the script's doing.
        is_a_stage = len(self._topology.peers) < self._ranks.size
        return not (is_a_stage or self._topology.owns_weights)

    def state_dict(self) -> dict[str, Any]:
        """A resumed run may need the answer before its first step."""
        return {
            "is_safe": self.is_safe,
            "only_counts": self._changes is _Changes.COUNTERS,
            "last_step_with_output": self._last_step_with_output,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not self._is_first_finding:  # a rollback forgets nothing
            return
        self._changes = _Changes.COUNTERS if state.get("only_counts") else _Changes.MORE
        if state["is_safe"]:
            self._changes = _Changes.NOTHING
        self._last_step_with_output = state.get("last_step_with_output")


def _has_moved(counter: Counter) -> bool:
    return type(counter.present) is int and counter.present != counter.value


def _put_back(counters: list[Counter]) -> None:
    for counter in counters:
        counter.put_back()
