"""Whether a rank whose step raised knows which collectives the others still wait in."""

from torch.nn.parallel import DistributedDataParallel

from guard_agents.comm.collectives import Collectives
from guard_agents.model.heap import alive
from guard_agents.model.watched import Watched
from guard_agents.tensors.names import unwrap
from guard_agents.torch_internals.buckets import collectives_of_backward, collectives_of_forward

_STEPS_TO_SETTLE = 2
"""DDP lays its buckets out anew in its second step, so the first two have counts of their own."""


class PendingCollectives:
    """Counts a step's collectives. To stand in for the wrong ones would hang the job, and hide the error."""

    def __init__(self, watched: Watched, ranks: Collectives) -> None:
        self._watched = watched
        self._ranks = ranks
        self._at_start = 0
        self._age = 0
        self._usual: dict[int, int] = {}

    def begin_step(self) -> None:
        self._at_start = self._ranks.collectives_started()

    def end_step(self) -> None:
        self._usual[self._age] = self._ranks.collectives_started() - self._at_start
        self._age = min(self._age + 1, _STEPS_TO_SETTLE)

    def reset_after_error(self) -> None:
        self._age = 0

    def are_only_ddps(self) -> bool:
        """Not if the backward pass has begun to average, or the script has collectives of its own to come."""
        usual = self._usual.get(self._age)
        if self._ranks.size == 1 or usual is None:
            return True
        started, wrappers = self._ranks.collectives_started() - self._at_start, ddp_wrappers(self._watched)
        expected = sum(map(collectives_of_backward, wrappers))
        if not started:
            expected += sum(map(collectives_of_forward, wrappers))
        return usual - started in (expected, 0)


def ddp_wrappers(watched: Watched) -> list[DistributedDataParallel]:
    """By a scan of the heap: the user may watch the bare model, and keep its wrapper to themselves."""
    inside = {id(module) for model in watched.models.values() for module in model.modules()}
    wrappers = alive(DistributedDataParallel)
    return [wrapper for wrapper in wrappers if id(unwrap(wrapper)) in inside]
