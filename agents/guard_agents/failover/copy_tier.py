"""Restore points that the ranks of an earlier start left in a store."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from guard.records import Overrides
from guard.runs.copies import Label, Moment
from guard_agents.comm.collectives import Collectives
from guard_agents.comm.rank_tree import Reduction
from guard_agents.failover.packing import load_plain, unpack
from guard_agents.failover.state_parts import joined
from guard_agents.failover.store import Source
from guard_agents.model.state_tree import Tree
from guard_agents.restore.tier import RestorePoint, Tier
from guard_agents.step.errors import quoted

log = logging.getLogger("guard")

_IN_COMMON = Reduction(lambda lists: [each for each in lists[0] if all(each in other for other in lists)])


class _Parts(NamedTuple):
    own: Label
    model: Label


class CopyTier(Tier):
    """A point needs each rank's own part, and a model for it: its own, or a replica's."""

    def __init__(self, source: Source, run_id: Callable[[], str], ranks: Collectives) -> None:
        self._source = source
        self._run_id = run_id
        self._ranks = ranks
        self._parts: dict[str, _Parts] = {}

    def points(self, overrides: Overrides) -> list[RestorePoint]:
        try:
            labels = [label for label in self._source.labels() if self._fits(label.moment, overrides)]
        except Exception as error:  # each fsspec backend has errors of its own
            log.warning("rank %d cannot list the copies of its state: %s", self._ranks.rank, quoted(error))
            labels = []
        self._parts = {
            f"{each.own.moment.start}/{each.own.moment.serial}": each for each in self._whole(labels)
        }
        names = self._ranks.reduce(list(self._parts), _IN_COMMON)
        moments = {name: self._parts[name].own.moment for name in names}
        return [
            RestorePoint(moments[name].step, name) for name in sorted(names, key=moments.__getitem__)[::-1]
        ]

    def read(self, point: RestorePoint, like: Callable[[], Tree]) -> Tree | None:
        tree, problem = None, None
        try:
            tree = self._tree(self._parts[point.name], like())
        except Exception as error:
            problem = f"rank {self._ranks.rank}: {quoted(error)}"
        if problem := self._ranks.reduce(problem):
            if self._ranks.rank == 0:
                text = "the copy of step %d cannot be read (%s). The run resumes from an older state"
                log.warning(text, point.step, problem)
            return None
        with contextlib.suppress(OSError):
            self._source.release(self._run_id(), but_moment=self._parts[point.name].own.moment)
        return tree

    def _fits(self, moment: Moment, overrides: Overrides) -> bool:
        is_known = moment.revision <= overrides.revision and not overrides.abandons(
            moment.step, moment.revision
        )
        return is_known and (moment.run_id, moment.world_size) == (self._run_id(), self._ranks.size)

    def _whole(self, labels: Sequence[Label]) -> list[_Parts]:
        """For each moment the best parts come last: those with the rank's own model."""
        rank = self._ranks.rank
        found = [
            _Parts(own, model)
            for own in labels
            if own.rank == rank
            for model in labels
            if model.has_model and (model.moment, model.replica) == (own.moment, own.replica)
        ]
        return sorted(found, key=lambda each: each.model.rank == rank)

    def _tree(self, parts: _Parts, like: Tree) -> Tree:
        payload, block = self._source.get(parts.model)
        donor = load_plain(payload)
        mine = donor if parts.own == parts.model else load_plain(self._source.get(parts.own)[0])
        return joined(unpack(donor["model"], like, block), mine["own"], like)
