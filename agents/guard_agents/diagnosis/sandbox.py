"""Puts back, in place, what an experiment does to the script's models, tensors and generators."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from guard_agents.comm.collectives import Collectives
from guard_agents.diagnosis.obstacles import Inconclusive, attempt
from guard_agents.model.state_tree import Tree
from guard_agents.model.watched import Watched
from guard_agents.restore.host_copy import host_copy, size_of
from guard_agents.restore.memory_budget import MEMORY
from guard_agents.restore.run_state import RunState, Scope
from guard_agents.step.undo import Undo
from guard_agents.tensors.cuda_graphs import is_overwritten
from guard_agents.tensors.rng import RngState
from guard_agents.tensors.shards import local
from guard_agents.torch_internals.modules import own_buffers


class _ModuleAsItWas(NamedTuple):
    module: nn.Module
    attributes: dict[str, Any]
    buffers: dict[str, torch.Tensor | None]


class Sandbox:
    """Remembers the generators, the gradients and the modules' attributes, and the values of `tensors`.

    Every rank makes one, and that raises `Inconclusive` if there is no room. No tensor is ever replaced,
    since a CUDA graph holds its address. Leaving the `with` block resets everything.
    """

    def __init__(self, watched: Watched, ranks: Collectives, tensors: Iterable[torch.Tensor] = ()) -> None:
        watched.reshard()
        self._watched = watched
        self._rng = RngState.capture(watched.device)
        self._modules = [
            _ModuleAsItWas(module, vars(module).copy(), own_buffers(module).copy())
            for module in watched.modules.values()
        ]
        # A script may add up gradients over several steps.
        self._gradients = [(parameter, parameter.grad) for parameter in watched.parameters.values()]
        self._are_trained = [
            (parameter, parameter.requires_grad) for parameter in watched.parameters.values()
        ]
        gradients = [gradient for _, gradient in self._gradients if gradient is not None]
        attributes = [value for each in self._modules for value in each.attributes.values()]
        kept = [each for each in (*tensors, *gradients, *attributes) if isinstance(each, torch.Tensor)]
        self._tensors = [local(tensor) for tensor in kept if takes_writes(local(tensor))]
        self._sparse = [(gradient, gradient.clone()) for gradient in gradients if gradient.is_sparse]
        copies: list[torch.Tensor] = copy_if_room({"values": self._tensors}, ranks)["values"]
        self._values = dict(zip(map(id, self._tensors), copies, strict=True))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.reset()

    def kept_value(self, tensor: torch.Tensor) -> torch.Tensor:
        """The value that one of the `tensors` had at the start."""
        return self._values.get(id(local(tensor)), tensor)

    @torch.no_grad()
    def reset(self) -> None:
        for module, attributes, buffers in self._modules:
            _refill(vars(module), attributes)
            _refill(own_buffers(module), buffers)
        self._watched.reshard()
        for tensor in self._tensors:
            values = self._values[id(tensor)]
            if tensor.shape == values.shape:
                tensor.data.copy_(values)  # through `.data`, for a graph that the script still holds
        for gradient, values in self._sparse:
            gradient.copy_(values)
        for parameter, is_trained in self._are_trained:
            if parameter.requires_grad != is_trained:
                parameter.requires_grad_(is_trained)
        for parameter, held in self._gradients:
            if parameter.grad is not held:
                parameter.grad = held
        torch.clear_autocast_cache()
        self._rng.restore(self._watched.device)


class StepSandbox(Sandbox):
    """A `Sandbox` for whole runs of the step, which also change optimizers, schedulers and `run.state`."""

    def __init__(self, state: RunState, undo: Undo, watched: Watched, ranks: Collectives) -> None:
        self._state = state
        self._undo = undo
        self.present = copy_if_room(state.capture(), ranks)
        """The run's state at the start."""
        undo.capture()
        super().__init__(watched, ranks)

    def clear_for_next_run(self) -> None:
        """Put the run's state back, with no gradients. The data stays where it is."""
        self._state.restore(self.present, Scope.TRAINING)
        self._undo.apply()

    def reset(self) -> None:
        self.clear_for_next_run()
        super().reset()


class SparedState:
    """This rank's weights and optimizer state at one step's veto, if the host has room. No rank waits."""

    def __init__(self, watched: Watched, step: object) -> None:
        self.step = step
        optimizers = [each for each in watched.optimizers_and_parts() if hasattr(each, "state")]
        self._tables = [
            (table, table.copy())
            for optimizer in optimizers
            for table in (optimizer.state, *optimizer.state.values())
            if isinstance(table, dict)
        ]
        held = [*watched.parameters.values(), *(value for _, kept in self._tables for value in kept.values())]
        tensors = [
            local(each) for each in held if isinstance(each, torch.Tensor) and takes_writes(local(each))
        ]
        self._tensors = tensors if size_of({"values": tensors}) <= MEMORY.room() else []
        self._copies: list[torch.Tensor] = host_copy({"values": self._tensors})["values"]

    def put_back(self) -> None:
        for table, contents in self._tables:
            _refill(table, contents)
        for tensor, values in zip(self._tensors, self._copies, strict=True):
            if (tensor.shape, tensor.dtype) == (values.shape, values.dtype) and takes_writes(tensor):
                tensor.data.copy_(values)


def takes_writes(tensor: torch.Tensor) -> bool:
    """Whether it is a plain, dense tensor whose values can be copied out and in again."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    if tensor.is_quantized or tensor.is_meta or tensor.is_nested or tensor.is_inference():
        return False
    if is_overwritten(tensor) or not tensor.untyped_storage().nbytes():
        return False
    return all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def copy_if_room(tree: Tree, ranks: Collectives) -> Tree:
    """A copy on the host. The room is checked first, since a process past its limit is killed."""
    sharing = ranks.gather(ranks.host).count(ranks.host)
    if ranks.any(sharing * size_of(tree) > MEMORY.room()):
        raise Inconclusive("the host has no room for a copy of the state")
    return attempt(partial(host_copy, tree), ranks)


def _refill(table: dict[Any, Any], contents: dict[Any, Any]) -> None:
    for name in table.keys() - contents.keys():
        del table[name]
    table.update(contents)
