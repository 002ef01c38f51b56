"""Finds what a script trains, starting from the optimizer that is about to update."""

import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from guard.errors import UsageError
from guard_agents.model.copies import outermost
from guard_agents.model.engines import Engine, engines_among
from guard_agents.model.heap import alive
from guard_agents.model.optimizer_adapters import adapter_for
from guard_agents.model.stand_in import StandIn
from guard_agents.model.watched import is_fully_sharded, parameters_of
from guard_agents.tensors.names import unwrap
from guard_agents.tensors.shards import is_sharded
from guard_agents.torch_internals import distributed, fsdp
from guard_agents.torch_internals.hooks import has_uneven_inputs
from guard_agents.torch_internals.tensors import has_values


class Found(NamedTuple):
    """What one training of a script consists of."""

    models: list[nn.Module]
    optimizers: list[Optimizer]
    scalers: list[torch.amp.GradScaler]
    schedulers: list[torch.optim.lr_scheduler.LRScheduler]
    is_parallel: bool
    """A wrapper keeps all ranks in step."""
    engines: list[Engine]
    """Their wrappers are among the models."""
    passes: int = 1
    """How many backward passes came before the first update."""

    def as_watched(self) -> list[Any]:
        """Several models go by the script's own names for them, where it has any."""
        things = [*self.models, *self.optimizers, *self.scalers]
        if len(self.models) < 2:
            return things
        variables = {id(value): name for name, value in vars(sys.modules["__main__"]).items()}
        counts, named = Counter[str](), {}
        for thing in things:
            name = variables.get(id(thing)) or type(unwrap(thing) if thing in self.models else thing).__name__
            counts[name] += 1
            named[name if counts[name] == 1 else f"{name}_{counts[name]}"] = thing
        return [named]

    def describe(self) -> str:
        own = _own(self.optimizers, self.engines)
        sizes = {id(weight): weight.numel() for optimizer in own for weight in parameters_of(optimizer)}
        weights = sum(sizes.values()) + sum(engine.trained_weights() for engine in self.engines)
        models = _listed(type(unwrap(model)).__name__ for model in self.models) or "plain tensors"
        optimizers = _listed(map(_label, self.optimizers))
        extras = ["a scheduler"] * bool(self.schedulers) + ["a GradScaler"] * bool(self.scalers)
        extras += [engine.describe() for engine in self.engines[:1]]
        if self.passes > 1:
            extras.append(f"{self.passes} backward passes summed in the first step")
        share = ""
        if fsdp.flat_handles(self.models):
            extras.append("FSDP1")
            share = " on this rank"
        return ", ".join([f"{models} ({weights:,} trainable parameters{share})", optimizers, *extras])


def discover(first: Optimizer, others: Iterable[Optimizer], scalers: Iterable[torch.amp.GradScaler]) -> Found:
    """`others` are in no training yet, oldest first. Raises `UsageError` for what cannot be guarded."""
    optimizers = _without_overlap(first, list(others))
    candidates = alive((nn.Module, LRScheduler))
    modules = alive(nn.Module, candidates)
    engine_of = {id(engine.optimizer): engine for engine in engines_among(modules)}
    engines = [engine_of[id(each)] for each in optimizers if id(each) in engine_of]
    wanted = {id(each) for optimizer in _own(optimizers, engines) for each in parameters_of(optimizer)}
    given = list(
        dict.fromkeys(model for each in optimizers if isinstance(each, StandIn) for model in each.models)
    )
    uncovered = wanted - {id(weight) for model in given for weight in model.parameters()}
    models = [engine.wrapper for engine in engines] + given + _covering(outermost(modules), uncovered)
    wrappers = [
        module
        for module in alive(DistributedDataParallel, modules)
        if "reducer" in vars(module) and not wanted.isdisjoint(map(id, module.parameters()))
    ]
    if any(map(has_uneven_inputs, wrappers)):
        raise UsageError("its ranks may take different numbers of steps, inside DDP's `join`")
    if any(dist.get_world_size(wrapper.process_group) == 1 < dist.get_world_size() for wrapper in wrappers):
        raise UsageError("each of its ranks trains alone")
    schedulers = [each for each in alive(LRScheduler, candidates) if _drives(each, optimizers)]
    is_parallel = bool(wrappers or engines) or any(
        is_sharded(one) or fsdp.is_flattened(one) for one in parameters_of(first)
    )
    return Found(models, optimizers, list(scalers), schedulers, is_parallel, engines)


def ranks_are_in_step(found: Found, collectives_before: int) -> bool:
    """Without a wrapper, a script that has used collectives since it made its optimizer averages by hand."""
    is_alone = not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1
    return is_alone or found.is_parallel or distributed.collectives_among_all() > collectives_before


def updates_so_far(found: Found) -> int:
    """As the optimizers count them, for a script that has loaded a checkpoint of its own."""
    if found.engines:
        return max(engine.updates_so_far() for engine in found.engines)
    parts = [part for optimizer in found.optimizers for part in adapter_for(optimizer).parts()]
    states = (next(iter(getattr(part, "state", {}).values()), None) for part in parts)
    counts = [int(state["step"]) for state in states if isinstance(state, dict) and "step" in state]
    counts += [optimizer.earlier_updates for optimizer in found.optimizers if isinstance(optimizer, StandIn)]
    return max(counts, default=0)


def loss_factor(found: Found) -> float:
    """Return what makes the job's loss of the ranks' mean. Where gradients are summed, each has a share."""
    modules = (module for model in found.models for module in model.modules())
    factors = (fsdp.ranks_summed(module) for module in modules if is_fully_sharded(module))
    return next((factor for factor in factors if factor != 1), 1.0)


def models_holding(weights: Iterable[torch.Tensor]) -> list[nn.Module]:
    """Return the fewest modules that hold these weights. It scans the heap."""
    return _covering(outermost(alive(nn.Module)), set(map(id, weights)))


def _listed(names: Iterable[str]) -> str:
    """Return, for example, "Actor and 2 \N{MULTIPLICATION SIGN} Critic". It names at most three kinds."""
    kinds = list(Counter(names).items())[:3]
    return " and ".join(
        name if count == 1 else f"{count} \N{MULTIPLICATION SIGN} {name}" for name, count in kinds
    )


def _label(optimizer: Optimizer) -> str:
    return optimizer.label if isinstance(optimizer, StandIn) else type(optimizer).__name__


def _own(optimizers: list[Optimizer], engines: list[Engine]) -> list[Optimizer]:
    """Those that the script steps itself. An engine's hold its partitions, and not the model's weights."""
    return [each for each in optimizers if not any(each is engine.optimizer for engine in engines)]


def _without_overlap(first: Optimizer, others: list[Optimizer]) -> list[Optimizer]:
    """Not those inside a wrapper, nor an earlier one for the same weights that the script has replaced."""
    weights, place = set(map(id, parameters_of(first))), others.index(first) if first in others else 0
    inner = [part for each in (first, *others) for part in adapter_for(each).parts()[1:]]
    # A wrapper whose inner optimizer is stepped from elsewhere, as SAM's is, has no turn of its own.
    inner += [each for each in others if first in adapter_for(each).parts()[1:]]
    return [
        each
        for number, each in enumerate(others if first in others else [first, *others])
        if each is first
        or not (
            each in inner or (number < place and weights and weights == set(map(id, parameters_of(each))))
        )
    ]


def _covering(roots: list[nn.Module], wanted: set[int]) -> list[nn.Module]:
    """The fewest modules that hold these parameters, in the order in which the optimizers have them."""
    holdings = [(root, wanted.intersection(map(id, root.parameters()))) for root in roots]
    models, covered = [], set[int]()
    for root, held in sorted(holdings, key=lambda pair: (-len(pair[1]), _key(pair[0]))):
        if held - covered:
            models.append(_without_copies(root, held))
            covered |= held
    return models


def _without_copies(root: nn.Module, trained: set[int]) -> nn.Module:
    """Return the model inside a module that only holds it and frozen copies of it, as an EMA wrapper does.

    The copies are then treated like any others that the script keeps. Any other module is returned as it is.
    """
    children = [child for child in root.children() if [*child.parameters(), *child.buffers()]]
    models = [child for child in children if trained <= set(map(id, child.parameters()))]
    own = [*root.parameters(recurse=False), *root.buffers(recurse=False)]
    if len(models) != 1 or len(children) < 2 or any(tensor.is_floating_point() for tensor in own):
        return root
    (model,) = models
    return model if all(_is_frozen_copy(child, model) for child in children if child is not model) else root


def _is_frozen_copy(module: nn.Module, model: nn.Module) -> bool:
    weights = list(module.parameters())
    originals = list(model.parameters())
    if len(weights) != len(originals) or not all(map(has_values, [*weights, *originals])):
        return False
    pairs = zip(weights, originals, strict=True)
    return all(weight.shape == original.shape and not weight.requires_grad for weight, original in pairs)


def _key(root: nn.Module) -> tuple[Any, ...]:
    """The same on every rank, which the order of the heap is not."""
    variables = [name for name, value in vars(sys.modules["__main__"]).items() if value is root]
    shapes = [tuple(weight.shape) for weight in root.parameters() if has_values(weight)]
    return len(list(unwrap(root).modules())), shapes, variables


def _drives(scheduler: Any, optimizers: list[Optimizer]) -> bool:
    parts = (part for optimizer in optimizers for part in adapter_for(optimizer).parts())
    return any(vars(scheduler).get("optimizer") is part for part in parts)
