"""Mends the running statistics that a bad batch reached where the session had no copy of them.

That is so in the first batch, which goes through the model before the first update shows what is trained.
It is also so in a module that the script puts around its model, or beside it, once training has begun.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import nn
from torch.optim import Optimizer

from guard_agents.model.copies import outermost
from guard_agents.model.first_pass import BeforeFirstPass, mend_initialisation
from guard_agents.model.heap import alive
from guard_agents.model.watched import SMALL_ELEMENTS, Watched, parameters_of
from guard_agents.tensors.infinities import worst_value
from guard_agents.tensors.norms import is_finite
from guard_agents.torch_internals.hooks import unseen_by_autograd
from guard_agents.torch_internals.modules import own_buffers
from guard_agents.torch_internals.tensors import has_values

_RESETS = ("reset_running_stats", "reset_min_max_vals")
"""The methods with which torch's norms and observers forget what they have seen."""
_LOOKS_IN_A_ROW = 8


class FirstStatistics:
    """The buffers of the models that are yet to be trained, as they were when their optimizers were made."""

    def __init__(self) -> None:
        self._copies: list[_Copy] = []
        self._layers: list[BeforeFirstPass] = []
        self._covered: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        """The weights of those models, so that an optimizer for each weight costs one scan of the heap."""

    def copy_for(self, optimizer: Optimizer) -> None:
        weights = {id(weight) for weight in parameters_of(optimizer) if isinstance(weight, nn.Parameter)}
        if all(weight in self._covered for weight in weights):
            return
        self._copies = [copy for copy in self._copies if copy.module() is not None]
        self._layers = [layer for layer in self._layers if layer.module() is not None]
        for root in _roots_that_hold(weights):
            self._covered.update({id(weight): weight for weight in root.parameters()})
            self._copies += [_Copy(module) for module in root.modules() if _small_buffers(module)]
            self._layers += map(BeforeFirstPass, root.modules())

    def mend(self, models: Iterable[nn.Module], *, has_failed: bool) -> None:
        """Call this at the first update of these models. `has_failed` says that its batch was bad."""
        copies = {id(copy.module()): copy for copy in self._copies}
        layers = {id(layer.module()): layer for layer in self._layers}
        modules = {id(module): module for model in models for module in model.modules()}
        before = [(module, layers.pop(key, None)) for key, module in modules.items()]
        if has_failed:
            mend_initialisation(before)
        for key, module in modules.items():
            _mend(module, copies.pop(key, None), has_failed=has_failed)
        self._layers = list(layers.values())
        self._copies = list(copies.values())
        self._covered.clear()


class OuterStatistics:
    """The buffers of the unwatched modules around a training's weights."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._known_modules = watched.modules
        self._copies: list[_Copy] = []
        self._occasions = 0

    def after_step(self, *, has_failed: bool) -> None:
        """Look for such modules when the model has changed its form, and when a step has failed."""
        modules = [module for copy in self._copies if (module := copy.module()) is not None]
        if has_failed or self._watched.modules is not self._known_modules:
            self._known_modules = self._watched.modules
            self._occasions += 1
            if self._occasions <= _LOOKS_IN_A_ROW or self._occasions.bit_count() == 1:  # each scans the heap
                modules = self._look()
        if has_failed:
            copies = {id(copy.module()): copy for copy in self._copies}
            for module in modules:
                _mend(module, copies.get(id(module)), has_failed=True)
        self._copies = [_Copy(module) for module in modules]

    def _look(self) -> list[nn.Module]:
        watched = set(map(id, self._watched.modules.values()))
        roots = _roots_that_hold(set(self._watched.key_of))
        modules = (module for root in roots for module in root.modules() if id(module) not in watched)
        return [module for module in modules if _small_buffers(module)]


class _Copy:
    """The small buffers of one module, which it does not keep alive."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.buffers = {name: buffer.detach().clone() for name, buffer in _small_buffers(module).items()}


def _roots_that_hold(weights: set[int]) -> list[nn.Module]:
    roots = outermost(alive(nn.Module))
    return [root for root in roots if not weights.isdisjoint(map(id, root.parameters()))]


def _small_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    return {
        name: buffer
        for name, buffer in own_buffers(module).items()
        if buffer is not None and type(buffer) in (torch.Tensor, nn.Parameter) and has_values(buffer)
        if buffer.layout is torch.strided and buffer.numel() <= SMALL_ELEMENTS
    }


@torch.no_grad()
def _mend(module: nn.Module, copy: _Copy | None, *, has_failed: bool) -> None:
    """Without a failure only NaN is taken for harm, since masks and observers are given inf on purpose."""
    buffers = _small_buffers(module)
    suspects = [name for name, buffer in buffers.items() if not is_finite(buffer)]
    spoilt = [name for name in suspects if has_failed or worst_value(buffers[name]) == "NaN"]
    if not spoilt:
        return
    earlier = {} if copy is None else copy.buffers
    fitting = {name for name in buffers if name in earlier and earlier[name].shape == buffers[name].shape}
    reset = next((getattr(module, name) for name in _RESETS if hasattr(module, name)), None)
    # A norm's count belongs to its statistics. Any other module may hold the script's switches beside them.
    names = set(spoilt if reset is None else buffers)
    with unseen_by_autograd(buffer for buffer in buffers.values() if not buffer.is_inference()):
        if reset is not None and not fitting.issuperset(spoilt):
            reset()
            return
        for name in names & fitting:
            buffers[name].data.copy_(earlier[name])
