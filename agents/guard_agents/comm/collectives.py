"""How the ranks of a job agree, on process groups that the user's collectives never touch."""

import contextlib
import json
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from guard.errors import GuardError, RunTaken
from guard.records import Record
from guard_agents.comm.device_sums import DeviceSums
from guard_agents.comm.exchange import CheckpointUnreachable, gather_json
from guard_agents.comm.interfaces import gloo_bound_to, reachable_interface
from guard_agents.comm.meetings import fresh_key, meet
from guard_agents.comm.rank_tree import RankTree, Reduction, Round
from guard_agents.comm.waits import Waiter
from guard_agents.torch_internals import distributed as distributed_state

R = TypeVar("R", bound=Record)

_LEAST_PATIENCE = timedelta(minutes=30)
"""For the guard's own waits, as for a decision or for storage. The user's timeout may be too short."""
_MOST_RANKS_IN_A_RING = 16
"""gloo's all-reduce takes two hops for each rank, which a job on GPUs would notice."""
_UNUSED_TAG = 2**20
_NO_TIME = timedelta(milliseconds=1)


class Collectives:
    """All that ranks say to each other. Every method is a collective: all call it, in the same order."""

    def __init__(self, device: torch.device, host: str | None = None) -> None:
        distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if distributed else 0
        self.size = dist.get_world_size() if distributed else 1
        self.host = host or socket.gethostname()
        self._interface = reachable_interface() if self.size > 1 else None
        self.timeout = (self.size > 1 and distributed_state.default_timeout()) or _LEAST_PATIENCE
        self._patience = max(self.timeout, _LEAST_PATIENCE)
        self._key = fresh_key(self._patience) if self.size > 1 else ""
        self._gloo_groups: list[Any] = []
        self._control = self.new_gloo_group()
        self._tree = RankTree(self._control)
        self._sums_by_tree = self.size > _MOST_RANKS_IN_A_RING and device.type != "cpu"
        self.waiter = Waiter()
        self.on_device = DeviceSums(device, self.size)
        self._meetings = 0
        self.have_parted = False
        """After `part_ways`, from when every collective raises."""

    def new_gloo_group(self) -> Any:
        if self.size == 1:
            return None
        with gloo_bound_to(self._interface):
            group = distributed_state.new_gloo_group(f"guard/{self._key}", self._patience)
        self._gloo_groups.append(group)
        return group

    def sum(self, values: Sequence[float], *, ends_step: bool = False) -> Sequence[float]:
        """One that `ends_step` waits for a lost rank no longer than the user's own collectives do."""
        if self.size == 1:
            return values
        self._require_company()
        if self._sums_by_tree:
            sums: list[float] = self.reduce(list(map(float, values)), Reduction(_column_sums))
            return sums
        vector = torch.tensor(values, dtype=torch.float64, device="cpu")
        options = dist.AllreduceOptions()
        if ends_step:
            options.timeout = self.timeout
        self.waiter.for_collective(self._control.allreduce([vector], options))
        return vector.tolist()

    def any(self, flag: bool) -> bool:
        return self.sum([flag])[0] > 0

    def gather(self, value: Any) -> list[Any]:
        """Each rank's JSON value."""
        self._require_company()
        return [value] if self.size == 1 else gather_json(value, self._control, self.waiter)

    def reduce(self, value: Any, round: Round | None = None) -> Any:
        """The first JSON value that is not empty, or what `round` makes of them. No rank hears from all."""
        self._require_company()
        try:
            return self._tree.run(lambda: value, round)
        except CheckpointUnreachable as error:  # as torch's collectives raise for a lost rank
            raise RuntimeError(str(error)) from error

    def gather_records(self, kind: type[R], records: list[R]) -> list[list[R]]:
        if self.size == 1:
            return [records]
        parts = self.gather([record.model_dump_json() for record in records])
        return [[kind.model_validate_json(text) for text in part] for part in parts]

    def share(self, kind: type[R], records: list[R]) -> list[R]:
        """Rank 0's records."""
        if self.size == 1:
            return records
        texts = self.reduce([record.model_dump_json() for record in records] if self.rank == 0 else [])
        return [kind.model_validate_json(text) for text in texts]

    def from_first(self, kind: type[R], make: Callable[[], R]) -> R:
        """Call `make` on rank 0 and give all ranks its record. If it raises, so do all ranks."""
        if self.size == 1:
            return make()
        try:
            text = make().model_dump_json() if self.rank == 0 else None
        except Exception as error:
            refusal = str(error) if isinstance(error, GuardError) else repr(error)
            self.gather([None, refusal, isinstance(error, RunTaken)])
            raise
        text, refusal, is_taken = self.gather([text, None, False])[0]
        if refusal is not None:
            raise RunTaken(refusal) if is_taken else GuardError(refusal)
        return kind.model_validate_json(text)

    def all_arrive(self, seconds: float) -> bool:
        """Whether every rank gets here in time. Unlike a barrier, it harms nothing when one never does."""
        if self.size == 1 or self.have_parted:
            return self.size == 1
        self._meetings += 1
        return meet(f"guard/{self._key}/{self._meetings}", self.size, seconds)

    def all_fail(self, topic: str, seconds: float) -> bool:
        """As `all_arrive`, for a place that ranks come to once at most, and that some may never come to."""
        return self.size == 1 or self.have_parted or meet(f"guard/{self._key}/{topic}", self.size, seconds)

    def part_ways(self, farewell: Any) -> None:
        """Leave the guard's groups for good. Ranks that wait in them raise, and can read this JSON value.

        It is no collective, and it leaves the user's own groups as they are.
        """
        if self.size == 1:
            return
        self.have_parted = True
        self.on_device.is_leaving = True
        distributed_state.default_store().compare_set(f"guard/{self._key}/farewell", "", json.dumps(farewell))
        for group in self._gloo_groups:
            # gloo has no abort, but it closes all of a group's connections when a receive times out.
            with contextlib.suppress(RuntimeError):
                group.recv([torch.zeros(1, device="cpu")], (self.rank + 1) % self.size, _UNUSED_TAG).wait(
                    _NO_TIME
                )

    def _require_company(self) -> None:
        if self.have_parted:
            raise RuntimeError("the ranks have left the guard's process groups")

    def farewell(self) -> Any:
        """Return what the first rank to call `part_ways` gave it, or None. It is no collective."""
        key = f"guard/{self._key}/farewell"
        with contextlib.suppress(RuntimeError, ValueError):  # the store may have died with a rank
            if self.size > 1 and distributed_state.default_store().check([key]):
                return json.loads(distributed_state.default_store().get(key))
        return None

    def collectives_started(self) -> int:
        """Of the user's, on the default group. Safe to call from any thread, and no collective."""
        if self.size == 1:
            return 0
        try:
            return distributed_state.collectives_started() - self.on_device.collectives_started
        except (RuntimeError, AttributeError):
            return 0


def _column_sums(vectors: list[list[float]]) -> list[float]:
    return [sum(column) for column in zip(*vectors, strict=True)]
