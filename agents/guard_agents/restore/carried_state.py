"""Takes back and restores what the layouts carry from step to step, such as a hook's error feedback."""

from typing import Any

from guard_agents.model.watched import SMALL_ELEMENTS, Watched
from guard_agents.parallel.topology import Topology
from guard_agents.restore.run_state import RunState
from guard_agents.step.undo import Undo
from guard_agents.tensors.trees import cloned, copy_tree, tensors_in


class UndoWithLayouts(Undo):
    """Also copies the carried state while that is small. A large one comes back by a replay."""

    def __init__(self, watched: Watched, user_state: dict[str, Any], topology: Topology) -> None:
        super().__init__(watched, user_state)
        self._topology = topology
        self._carried_state: dict[str, Any] | None = {}
        """None if it was too large to copy."""

    def capture(self) -> None:
        super().capture()
        state = self._topology.carried_state()
        self._carried_state = copy_tree(state, cloned) if _is_small(state) else None

    @property
    def suffices(self) -> bool:
        return self._carried_state is not None and super().suffices

    def apply(self, *, with_rng: bool = True) -> None:
        super().apply(with_rng=with_rng)
        if self._carried_state:
            self._topology.load_carried_state(self._carried_state)


def register_carried_state(state: RunState, topology: Topology) -> None:
    """Have restore points hold the carried state, in one of two entries.

    Failover hands a rank's own entries over on every step. A large state goes with the model instead, whose
    digest then tells that the ranks are no replicas of each other.
    """

    def save(*, is_small: bool) -> dict[str, Any] | None:
        carried = topology.carried_state()
        return carried if carried and _is_small(carried) == is_small else None

    load = topology.load_carried_state
    state.register("carried", lambda: save(is_small=True), load)
    state.register("large_carried", lambda: save(is_small=False), load, per_rank=False)


def _is_small(state: dict[str, Any]) -> bool:
    return not state or sum(tensor.numel() for _, tensor in tensors_in(state)) <= SMALL_ELEMENTS
