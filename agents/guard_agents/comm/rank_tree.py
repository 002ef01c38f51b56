"""Exchanges JSON along a tree of ranks, so that no rank hears from more than a few others.

Eight consecutive ranks count as a node, whose first rank leads it. Eight leaders have a leader in turn.
"""

import contextlib
import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from guard.errors import CheckpointError
from guard_agents.comm.exchange import CheckpointUnreachable

RANKS_PER_NODE = 8

Message = dict[str, Any]
"""Either `value`, or `error` with its `rank` and whether it is an `outage`."""


class Round:
    """What leaders make of the values on their way up to rank 0, and of its answer on the way down.

    As it stands, every rank gets the first value that is not empty.
    """

    def in_node(self, values: list[Any]) -> Any:
        """On a node's leader, with the value of each of its ranks."""
        return self.merge(values)

    def merge(self, values: list[Any]) -> Any:
        """With those of neighbouring nodes, in rank order."""
        return next(filter(None, values), values[0])

    def answer(self, value: Any) -> Any:
        """On rank 0, with the value of the whole job."""
        return value

    def narrow(self, answer: Any, value: Any) -> Any:
        """The part of an answer that concerns the nodes which sent `value`."""
        return answer

    def for_node(self, answer: Any, size: int) -> list[Any]:
        """On a node's leader: what each of its ranks gets."""
        return [answer] * size


class Reduction(Round):
    """Every rank gets what `merge` makes of all values."""

    def __init__(self, merge: Callable[[list[Any]], Any]) -> None:
        self._merge = merge

    def merge(self, values: list[Any]) -> Any:
        return self._merge(values)


class RankTree:
    """One rank's place in the tree, on a gloo group that one thread uses. None stands for a lone process."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group: Any = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.ranks_per_node = width = RANKS_PER_NODE
        self._levels: list[range] = []
        """The ranks that this one leads, itself first: those of its node, then ever more distant leaders."""
        stride = 1
        while self.rank % (stride * width) == 0 and (stride == 1 or stride < self.size):
            self._levels.append(range(self.rank, min(self.rank + stride * width, self.size), stride))
            stride *= width
        self._leader = self.rank - self.rank % (stride * width)

    def run(self, work: Callable[[], Any], round: Round | None = None) -> Any:
        """This rank's answer to the JSON results of `work`. If any rank fails, all raise the same error.

        That is CheckpointUnreachable, unless the failure was another CheckpointError.
        """
        round, causes = round or Round(), list[Exception]()

        def attempt(make: Callable[..., Any], *inputs: Message) -> Message:
            if failures := [each for each in inputs if "error" in each]:
                # Damage that one rank saw outweighs another's outage.
                return min(failures, key=lambda each: (each["outage"], each["rank"]))
            try:
                return {"value": make(*(each["value"] for each in inputs))}
            except Exception as error:
                causes.append(error)
                return self._failure(error)

        message, heard = attempt(work), []
        for depth, ranks in enumerate(self._levels):
            heard.append([message, *map(self._hear, ranks[1:])])
            merge = round.merge if depth else round.in_node
            message = attempt(lambda *values, merge=merge: merge(list(values)), *heard[depth])
        if self.rank == 0:
            message = attempt(round.answer, message)
        else:
            self._tell(self._leader, message)
            message = self._hear(self._leader)
        for depth, ranks in reversed(list(enumerate(self._levels))):
            if "error" in message:
                replies = [message] * len(ranks)
            elif depth:
                replies = [{"value": round.narrow(message["value"], each["value"])} for each in heard[depth]]
            else:
                replies = [{"value": each} for each in round.for_node(message["value"], len(ranks))]
            message = replies[0]
            for rank, reply in zip(ranks[1:], replies[1:], strict=True):
                self._tell(rank, reply)
        if "error" not in message:
            return message["value"]
        text = message["error"] + (f" (on rank {message['rank']})" if self.size > 1 else "")
        raise (CheckpointUnreachable if message["outage"] else CheckpointError)(text) from next(
            iter(causes), None
        )

    def _failure(self, error: Exception) -> Message:
        text = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        is_damage = isinstance(error, CheckpointError) and not isinstance(error, CheckpointUnreachable)
        return {"error": text, "outage": not is_damage, "rank": self.rank}

    def _tell(self, rank: int, message: Message) -> None:
        payload = bytearray(json.dumps(message, separators=(",", ":")).encode())
        with contextlib.suppress(RuntimeError):  # the next `_hear` from that rank tells of its loss
            self._group.send([torch.tensor([len(payload)], device="cpu")], rank, 0).wait()
            self._group.send([torch.frombuffer(payload, dtype=torch.uint8)], rank, 0).wait()

    def _hear(self, rank: int) -> Message:
        try:
            size = torch.zeros(1, dtype=torch.int64, device="cpu")
            self._group.recv([size], rank, 0).wait()
            payload = bytearray(size.numpy()[0])
            self._group.recv([torch.frombuffer(payload, dtype=torch.uint8)], rank, 0).wait()
        except RuntimeError as error:
            return self._failure(CheckpointUnreachable(f"lost contact with rank {rank}: {error}"))
        message: Message = json.loads(payload)
        return message
