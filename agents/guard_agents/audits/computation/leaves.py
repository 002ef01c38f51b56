"""Rules for parameters that the loss reaches, and that belong to no watched model."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from guard.records import Kind
from guard_agents.audits.computation.graph import Graph, Mistake
from guard_agents.audits.finding import calling_line
from guard_agents.audits.movement.track import Track, look_at
from guard_agents.audits.taps import Taps
from guard_agents.audits.unregistered import held_by_any_optimizer, unregistered_layers
from guard_agents.model.heap import alive
from guard_agents.model.watched import Watched
from guard_agents.tensors.spot_samples import spot_sample

_MOST_STRAYS = 3
"""More are a teacher or a perceptual network that nobody has troubled to freeze."""


class Leaves:
    """Compares the unknown parameters in the graphs of different steps."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._built: dict[int, tuple[weakref.ref[torch.Tensor], str | None]] = {}
        """Those that a watched module's code has built in this step, with their lines."""
        self._first_values: dict[str | None, torch.Tensor] = {}
        self._strays: dict[int, Track] = {}
        self._unknown: set[int] = set()

    def note_parameter(self, taps: Taps, args: tuple[Any, ...], *_: Any) -> None:
        """Take the arguments of `register_parameter`."""
        if type(args[-1]) is nn.Parameter and args[-1].dim() > 1 and taps.running_module() is not None:
            self._built[id(args[-1])] = weakref.ref(args[-1]), calling_line()

    def read(self, graph: Graph) -> Iterator[Mistake]:
        """Find a layer that is built in each forward pass. One with equal values is a constant."""
        leaves = [leaf for leaf in graph.leaves() if type(leaf) is nn.Parameter]
        unknown = [leaf for leaf in leaves if id(leaf) not in self._watched.key_of]
        self._unknown.update(map(id, unknown))
        # FSDP's gathered weights are unknown too, and have no memory outside a pass.
        if len(self._unknown) <= _MOST_STRAYS and not self._watched.sharded_modules():
            self._strays |= {id(leaf): Track(leaf) for leaf in unknown if id(leaf) not in self._strays}
        values: dict[str | None, torch.Tensor] = {}
        for leaf in unknown:
            reference, line = self._built.get(id(leaf), (None, None))
            if reference is not None and reference() is leaf:
                values.setdefault(line, spot_sample([leaf]).cpu())
        self._built = {}
        for line, sample in values.items():
            if not torch.equal(sample, self._first_values.setdefault(line, sample)):
                text = "a layer is built in each forward pass, with random weights that nothing trains"
                yield Mistake(Kind.NOT_OPTIMIZED, text, "Build it once, in `__init__`", line=line)

    def after_step(self, *, is_last: bool) -> Iterator[Mistake]:
        """Find a few parameters outside the model, such as a loss's own, that nothing trains."""
        if not self._strays or len(self._unknown) > _MOST_STRAYS:
            return
        look_at(list(self._strays.values()))
        if not is_last:
            return
        tracks = [track for track in self._strays.values() if len(track.samples) > 1]
        still = [track.tensor() for track in tracks if not track.has_changed]
        strays = [weight for weight in still if weight is not None and weight.grad is not None]
        if not strays:
            return
        told = {id(weight) for layers in unregistered_layers(self._watched) for weight in layers.weights}
        excused = told | held_by_any_optimizer() | self._watched.key_of.keys()
        for weight in strays:
            if id(weight) not in excused and (name := _name_of(weight)):
                text = f"{name} gets gradients, but is outside the model, and no optimizer holds it"
                advice = "Add it to the optimizer, or set `requires_grad=False` if it is meant to be frozen"
                yield Mistake(Kind.NOT_OPTIMIZED, text, advice)


def _name_of(weight: torch.Tensor) -> str | None:
    """Return None for that of a module in eval mode, which is not meant to be trained."""
    for module in alive(nn.Module):
        own = module.named_parameters(recurse=False) if "training" in vars(module) else ()
        for name, parameter in own:
            if parameter is weight:
                return f"the `{name}` of a {type(module).__name__}" if module.training else None
    return f"a parameter of shape {tuple(weight.shape)}"
