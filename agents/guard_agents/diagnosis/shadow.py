"""A copy of the weights and of their optimizer, which trains on recorded steps and touches nothing else."""

import functools
import inspect
import math
from collections import defaultdict
from typing import Any, NamedTuple, Self

import torch
from torch.optim import Optimizer

from guard_agents.diagnosis.earlier_weights import EarlierWeights
from guard_agents.diagnosis.fidelity import Witness
from guard_agents.diagnosis.recorded_losses import RecordedStep
from guard_agents.model.state_tree import placed_like
from guard_agents.model.watched import Watched
from guard_agents.restore.host_copy import size_of
from guard_agents.restore.memory_budget import MEMORY
from guard_agents.tensors.norms import HALF_TYPES
from guard_agents.tensors.trees import copy_tree, same
from guard_agents.torch_internals.hooks import unseen_by_autograd


class _Parked(NamedTuple):
    """A tensor that waits in host memory."""

    values: torch.Tensor
    device: torch.device


def can_be_shadowed(watched: Watched) -> bool:
    """Tell whether one of torch's own optimizers trains plain tensors, and so holds nothing unknown."""
    optimizers = list(watched.optimizers.values())
    is_torchs = len(optimizers) == 1 and type(optimizers[0]).__module__.startswith("torch.optim.")
    are_plain = all(type(weight) is torch.nn.Parameter for weight in watched.parameters.values())
    return is_torchs and are_plain and not watched.engines


class Shadow:
    """It waits on the host until its first step."""

    def __init__(self, watched: Watched, tensors: dict[str, Any], state: dict[str, Any]) -> None:
        self._watched = watched
        self._tensors = tensors
        self._state = state
        self._optimizer: Optimizer | None = None
        self.has_masters = False
        """Half-precision weights are updated in fp32. Set it before the first step."""
        self._held_still: dict[str, torch.Tensor] = {}
        """By key, the elements that get no gradient."""
        self.updates = 0
        """How many it has made."""
        self.is_confirmed = False
        """Whether its replay of a real step has given the same gradients and buffers as that step."""

    @classmethod
    def of_the_present(cls, watched: Watched) -> Self:
        """Raises `MemoryError` if the host has no room."""
        (optimizer,) = watched.optimizers.values()
        state = {watched.key_of[id(weight)]: dict(own) for weight, own in optimizer.state.items()}
        return cls(watched, **_parked({"tensors": _changing_tensors(watched), "state": state}))

    @classmethod
    def of_the_start(cls, watched: Watched, weights: EarlierWeights) -> Self:
        """The optimizer has no state yet. Raises `MemoryError` if the host has no room for it to train."""
        (optimizer,) = watched.optimizers.values()
        with_gradients = 2 * size_of(_changing_tensors(watched))
        # A GPU refuses an allocation, but a host kills the process.
        if (
            watched.device.type == "cpu"
            and with_gradients + size_of(list(optimizer.state.values())) > MEMORY.room()
        ):
            raise MemoryError("the host has no room for a copy of the state")
        tensors = {}
        for key, live in _changing_tensors(watched).items():
            earlier = weights.value(key, live)
            tensors[key] = live.detach().clone() if earlier is None else earlier
        shadow = cls(watched, tensors, {})
        for key, weight in watched.parameters.items():
            if key in tensors and (still := _untrained(weight, tensors[key], optimizer)).any():
                shadow._held_still[key] = still
        return shadow

    def left_untrained(self, start: EarlierWeights) -> str | None:
        """Return the key of a tensor that the run has changed since the start, and that this copy has not."""
        for key, live in _changing_tensors(self._watched).items():
            first = start.value(key, live) if live.is_floating_point() else None
            if first is not None and _is_same(self._tensors[key], first) and not _is_same(live, first):
                return key
        return None

    def catch_up_on_counts(self, start: EarlierWeights) -> None:
        """Take the run's own counts, such as a norm's of its batches, which no recording advances."""
        for key, live in self._watched.buffers().items():
            first = None if live.is_floating_point() else start.value(key, live)
            if first is not None and torch.equal(self._tensors[key], first):
                self._tensors[key] = live.detach().clone()

    def train(
        self, step: RecordedStep, share_of_rate: float, largest_norm: float, witness: Witness | None = None
    ) -> float:
        """Return the loss of the step, and make its update at this share of the script's present rate.

        The script's own clipping is not in a recording, so the gradient is held to `largest_norm`.
        Give a `witness` if the real step began with the weights that this copy has now.
        """
        optimizer = self._optimizer or self._wake()
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        step.rng.restore(self._watched.device)
        with torch.enable_grad():
            total = sum(term.sum() for term in step.recording.replay(self._tensor, _no_black_box))
            assert isinstance(total, torch.Tensor)
            gradients = torch.autograd.grad(total, weights, allow_unused=True)
        if witness is not None:
            pairs = zip(self._keys, gradients, strict=True)
            by_key = {key: gradient for key, gradient in pairs if gradient is not None}
            self.is_confirmed = witness.confirms(by_key, self._tensors)
        loss = float(total.detach()) * step.factor
        norms = [
            torch.linalg.vector_norm(each, dtype=torch.float32) for each in gradients if each is not None
        ]
        norm = float(torch.stack(norms).norm()) * step.factor
        if not (math.isfinite(norm) and norm):
            return loss
        scale = step.factor * min(1.0, largest_norm / norm)
        for key, weight, gradient in zip(self._keys, weights, gradients, strict=True):
            if gradient is not None:
                weight.grad = torch.empty_like(weight).copy_(gradient * scale)
                if key in self._held_still:
                    weight.grad.masked_fill_(self._held_still[key], 0)
        for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * share_of_rate
        with torch.no_grad():
            inspect.unwrap(type(optimizer).step)(optimizer)  # so that no hook takes it for the script's
        for weight in weights:
            weight.grad = None
        self.updates += 1
        return loss

    def park(self) -> None:
        """End its training, and leave the device to the next copy."""
        assert self._optimizer is not None
        state = {key: self._optimizer.state.get(self._tensors[key], {}) for key in self._keys}
        own = {"tensors": self._tensors, "state": state}
        if self._watched.device.type != "cpu":
            own = _parked(own)
        self._tensors = own["tensors"]
        self._state = own["state"]
        self._optimizer = None
        self._held_still = {}

    def hand_over(self) -> None:
        """Write a parked copy's weights and optimizer state into the script's own."""
        (optimizer,) = self._watched.optimizers.values()
        live = _changing_tensors(self._watched)
        with torch.no_grad(), unseen_by_autograd(live.values()):
            for key, value in self._tensors.items():
                live[key].copy_(_unparked(value))
        for key, own in self._state.items():
            weight = live[key]
            optimizer.state[weight] = {name: _as_state_of(weight, value) for name, value in own.items()}

    def _tensor(self, key: str) -> torch.Tensor:
        tensor: torch.Tensor = self._tensors.get(key)  # type: ignore[assignment]
        live = self._watched.parameters.get(key)
        if tensor is None:
            return self._watched.parameters[key].detach()
        return tensor if live is None else tensor.to(live.dtype)

    def _wake(self) -> Optimizer:
        (real,) = self._watched.optimizers.values()
        key_of = self._watched.key_of
        self._tensors = {key: _unparked(value) for key, value in self._tensors.items()}
        for key, weight in self._watched.parameters.items():
            if self.has_masters and key in self._tensors and weight.dtype in HALF_TYPES:
                self._tensors[key] = self._tensors[key].float()
        groups = []
        self._keys: list[str] = []
        for group in real.param_groups:
            keys = [key_of[id(weight)] for weight in group["params"] if weight.requires_grad]
            self._keys += keys
            groups.append({**group, "params": [self._tensors[key].requires_grad_() for key in keys]})
        state: dict[torch.Tensor, Any] = defaultdict(dict)
        for key, own in self._state.items():
            if key in self._tensors:
                state[self._tensors[key]] = {name: _unparked(value) for name, value in own.items()}
        self._state = {}
        self._rates = [float(group["lr"]) for group in groups]
        self._optimizer = object.__new__(type(real))
        vars(self._optimizer).update(defaults=real.defaults, state=state, param_groups=groups)
        return self._optimizer


def _changing_tensors(watched: Watched) -> dict[str, torch.Tensor]:
    trained = {key: weight for key, weight in watched.parameters.items() if weight.requires_grad}
    return trained | watched.buffers()


def _untrained(live: torch.Tensor, first: torch.Tensor, optimizer: Optimizer) -> torch.Tensor:
    """Return which elements have had no gradient so far. The script may mask those that are seldom used.

    Weight decay moves them all the same, but leaves their moments at 0.
    """
    state = optimizer.state.get(live, {}).values()
    moments = [each for each in state if isinstance(each, torch.Tensor) and each.shape == live.shape]
    if not (moments and live.dim()):
        # In half precision, updates may also round away.
        return (live.detach() == first) & (live.dtype not in HALF_TYPES)
    return functools.reduce(torch.logical_and, (moment == 0 for moment in moments))


def _is_same(left: torch.Tensor, right: torch.Tensor) -> bool:
    return torch.allclose(left.detach().to(right), right, rtol=0, atol=0, equal_nan=True)


def _parked(tree: dict[str, Any]) -> Any:
    """Raises `MemoryError` if the host has no room."""
    if size_of(tree) > MEMORY.room():
        raise MemoryError("the host has no room for a copy of the state")
    on_host = copy_tree(tree, lambda tensor: tensor.detach().to("cpu", copy=True), same)
    return _paired(on_host, copy_tree(tree, lambda tensor: tensor.device, same))


def _paired(values: Any, devices: Any) -> Any:
    if isinstance(values, dict):
        return {key: _paired(value, devices[key]) for key, value in values.items()}
    return _Parked(values, devices) if isinstance(values, torch.Tensor) else values


def _unparked(value: Any) -> Any:
    return value.values.to(value.device) if isinstance(value, _Parked) else value


def _as_state_of(weight: torch.Tensor, value: Any) -> Any:
    value = _unparked(value)
    is_moment = isinstance(value, torch.Tensor) and value.dim() > 0 and value.shape == weight.shape
    return placed_like(value, weight) if is_moment else value


def _no_black_box(*_: Any) -> Any:
    raise RuntimeError("a part of the model is compiled or sharded")
