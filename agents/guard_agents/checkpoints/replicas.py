"""Finds which ranks hold the same bits, and shares out the work on them.

Snapshots, failover copies and checkpoints all use it. It goes by digests of the bits, so it needs no
knowledge of the layout, and never hides a rank's drift.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

Name = TypeVar("Name", bound=Hashable)


def find_holders(names_by_rank: Iterable[Iterable[Name]], first_rank: int = 0) -> dict[Name, list[int]]:
    """Return the ranks that hold each piece, given each rank's names for the bits of its pieces."""
    holders: dict[Name, list[int]] = {}
    for rank, names in enumerate(names_by_rank, first_rank):
        for name in names:
            holders.setdefault(name, []).append(rank)
    return holders


def share_out(holders: Mapping[Name, Sequence[int]], sizes: Mapping[Name, int]) -> dict[Name, int]:
    """Return for each piece the one holder that is to copy it, so that all have about as much to copy.

    What only one rank can copy goes first. Then the largest does, each to its least loaded holder.
    """
    loads = Counter[int]()
    copiers = {}
    for name in sorted(holders, key=lambda name: (len(holders[name]), -sizes[name])):
        copier = min(holders[name], key=loads.__getitem__)
        copiers[name] = copier
        loads[copier] += sizes[name]
    return copiers
