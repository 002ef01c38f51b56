"""Puts the weights of a restore point into the live models, and leaves all else as it is."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from guard.errors import CheckpointError
from guard_agents.model.state_tree import Tree
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.tensors.shards import Shard, local


class Inconclusive(Exception):
    """An experiment could not be made, and all ranks raise this. The text says why."""


class EarlierWeights:
    """The line from a restore point's trained weights to the present ones. Both trees are on the host.

    Teachers, target networks and buffers are not trained. They are part of the objective.
    """

    def __init__(self, watched: Watched, earlier: Tree, present: Tree) -> None:
        self.step: int = earlier["run"]["index"]
        self._watched = watched
        self._earlier, self._present = earlier, present
        self._trained = {watched.key_of[id(parameter)] for parameter in trained_parameters(watched)}
        if missing := sorted(key for key in self._trained if saved_tensor(earlier, key) is None):
            raise CheckpointError(f"the restore point lacks {watched.label(missing[0])}")

    @torch.no_grad()
    def put_in(self, share: float = 0.0) -> None:
        """Over the present weights. A `share` of 1 would leave those."""
        for key in self._trained:
            live = local(self._watched.parameters[key])
            earlier = saved_tensor(self._earlier, key).to(live)
            live.copy_(earlier.lerp(live, share) if share else earlier)

    @torch.no_grad()
    def put_in_all(self) -> None:
        for key, tensor in (self._watched.parameters | self._watched.buffers()).items():
            live, saved = local(tensor), saved_tensor(self._earlier, key)
            is_plain = type(saved) is torch.Tensor and live.layout is torch.strided and not live.is_quantized
            if is_plain and (saved.shape, saved.dtype) == (live.shape, live.dtype) and all(live.stride()):
                live.copy_(saved)
        self.put_in()

    @contextmanager
    def noting_slopes(self) -> Iterator[list[float]]:
        """This rank's part of the gradient along the line, at each update meanwhile."""
        slopes: list[float] = []

        @torch.no_grad()
        def note(optimizer: Optimizer, *_: Any) -> None:
            for parameter in parameters_of(optimizer):
                key = self._watched.key_of[id(parameter)]
                if parameter.grad is not None and key in self._trained:
                    way = saved_tensor(self._present, key).float() - saved_tensor(self._earlier, key).float()
                    gradient = local(parameter.grad).to_dense()
                    slopes.append(float((gradient * way.to(gradient.device)).sum()))

        with ExitStack() as hooks:
            for optimizer in self._watched.optimizers.values():
                hooks.enter_context(optimizer.register_step_post_hook(torch.compiler.disable(note)))
            yield slopes


def trained_parameters(watched: Watched) -> list[torch.Tensor]:
    """An optimizer may have been handed a teacher along with the student, and then has no state for it."""
    optimized = [
        parameter
        for optimizer in watched.optimizers.values()
        for parameter in parameters_of(optimizer)
        if parameter in optimizer.state or (parameter.requires_grad and not optimizer.state)
    ]
    if any(watched.in_a_model(watched.key_of[id(parameter)]) for parameter in optimized):
        return optimized
    # The step updates the model by hand, perhaps from master weights.
    return [parameter for parameter in watched.parameters.values() if parameter.requires_grad]


def saved_tensor(tree: Tree, key: str) -> Any:
    """Pruning may have renamed the tensor since, or made a mask permanent."""
    owner, _, name = key.partition("/")
    saved = tree["models"].get(owner) or {}
    names = (name, name.removesuffix("_orig"), f"{name}_orig")
    found = next((saved[each] for each in names if each in saved), None)
    found = tree["objects"].get("/parameters", {}).get(key) if found is None else found
    return found.values if isinstance(found, Shard) else found
