"""The weights of a restore point, for an experiment that leaves all else as it is."""

from typing import Any

import torch

from guard.errors import CheckpointError
from guard_agents.diagnosis.sandbox import takes_writes
from guard_agents.model.engines import partition_of
from guard_agents.model.state_tree import Tree, model_state
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.tensors.shards import Shard, local


class EarlierWeights:
    """The line from a restore point's trained weights to the present ones.

    Teachers, target networks and buffers are not trained. They are part of the objective.
    """

    def __init__(self, watched: Watched, earlier: Tree) -> None:
        self.step: int = earlier["run"]["index"]
        self._watched = watched
        self._earlier = earlier
        # A wrapper such as Fabric's has other names in its state dict than in its modules.
        self._saved_as = {
            watched.key_of[id(value)]: f"{name}/{entry}"
            for name, model in watched.models.items()
            for entry, value in model_state(model)
            if id(value) in watched.key_of
        }
        self.trained = {watched.key_of[id(parameter)] for parameter in _trained_parameters(watched)}
        if missing := sorted(key for key in self.trained if self._saved(key) is None):
            raise CheckpointError(f"the snapshot or checkpoint lacks {watched.label(missing[0])}")

    def value(self, key: str, live: torch.Tensor, share: float = 0.0) -> torch.Tensor | None:
        """A new tensor, this share of the way to the `live` one. None if the restore point has no such."""
        live, saved = local(live).detach(), self._saved(key)
        if not isinstance(saved, torch.Tensor):
            return None
        if live.dim() == saved.dim() == 1 and len(saved) < len(live) and key in self._watched.parameters:
            saved = torch.cat([saved.to(live), live[len(saved) :]])  # a flat shard is saved without padding
        if saved.shape != live.shape:
            return None
        earlier = saved.to(live, copy=True)
        return earlier.lerp_(live, share) if share else earlier

    def share_zeroed_since(self) -> float:
        """Return by how much the share of exact zeros has grown, among this rank's trained weights."""
        added = total = 0
        for key in self.trained:
            live = local(self._watched.parameters[key]).detach()
            saved = self._saved(key)
            if takes_writes(live) and type(saved) is torch.Tensor and saved.shape == live.shape:
                added += int(saved.count_nonzero()) - int(live.count_nonzero())
                total += live.numel()
        return added / max(total, 1)

    def put_in(self, share: float = 0.0, *, everything: bool = False) -> None:
        """Overwrites the present weights, so it belongs in a sandbox. `everything`: untrained ones too."""
        for key, tensor in (self._watched.parameters | self._watched.buffers()).items():
            live = local(tensor)
            is_wanted = key in self.trained or (everything and takes_writes(live))
            if is_wanted and (value := self.value(key, live, share)) is not None:
                live.data.copy_(value)
        self._watched.reshard()

    def _saved(self, key: str) -> Any:
        return _saved_tensor(self._earlier, self._saved_as.get(key, key))

    def slope(self, key: str, gradient: torch.Tensor, present: torch.Tensor) -> float:
        """This rank's part of the gradient along the line, given the weight's `present` value."""
        gradient = local(gradient).to_dense().float()
        present = local(present).detach().to(gradient)
        earlier = self.value(key, present)
        return 0.0 if earlier is None else float((gradient * (present - earlier)).sum())


def _trained_parameters(watched: Watched) -> list[torch.Tensor]:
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
    of_models = (parameter for model in watched.models.values() for parameter in model.parameters())
    return [partition_of(parameter) for parameter in of_models if parameter.requires_grad] or optimized


def _saved_tensor(tree: Tree, key: str) -> Any:
    """Pruning may have renamed the tensor since, or made a mask permanent."""
    owner, _, name = key.partition("/")
    saved = tree["models"].get(owner) or {}
    names = (name, name.removesuffix("_orig"), f"{name}_orig")
    found = next((saved[each] for each in names if each in saved), None)
    found = tree["objects"].get("/parameters", {}).get(key) if found is None else found
    return found.values if isinstance(found, Shard) else found
