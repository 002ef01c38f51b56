"""Runs the user's step once on this rank, and checks what it did."""

import math
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from guard.causes import CAUSES
from guard.errors import UsageError
from guard.records import Kind, Phase
from guard_agents.model.watched import Watched
from guard_agents.parallel.ddp import DdpWrappers
from guard_agents.remedies.settings import Effects
from guard_agents.step.finiteness import Keyed, Soundness
from guard_agents.step.gate import Gate, Passage, Reading
from guard_agents.tensors.norms import norms
from guard_agents.tensors.shards import local

_SQUARE_FITS_FP32 = 1e18


class Sighting(NamedTuple):
    """A fault as the cheap checks see it, which is seldom where it was born."""

    kind: Kind
    phase: Phase | None
    text: str
    keys: tuple[str, ...] = ()


@dataclass(slots=True)
class Attempt:
    passage: Passage
    loss: float = math.nan
    loss_value: Any = None
    """As the step returned it, for the probe to trace."""
    metrics: dict[str, float] = field(default_factory=dict)
    lr: float | None = None
    scale: float | None = None
    overflowed: bool = False
    error: Exception | None = None
    sighting: Sighting | None = None
    seconds: float = 0.0
    """In the user's function."""


class Runner:
    def __init__(
        self, watched: Watched, effects: Effects, gate: Gate, ddp: DdpWrappers, soundness: Soundness
    ) -> None:
        self._watched = watched
        self._effects = effects
        self._gate = gate
        self._ddp = ddp
        self._soundness = soundness

    def run(self, step: Callable[[], Any], passage: Passage) -> Attempt:
        attempt = Attempt(passage)
        optimizers = self._watched.optimizers.values()
        rates = [
            rate
            for each in optimizers
            for group in each.param_groups
            if (rate := group.get("lr")) is not None
        ]
        scales = [_scale_of(scaler) for scaler in self._watched.scalers.values()]
        self._ddp.begin_step()
        self._gate.passage = passage
        started = time.monotonic()
        try:
            with self._effects.during_step(passage.settings):
                result = step()
        except Exception as error:
            if passage.limits is None or not self._may_be_explained(error):
                raise
            self._ddp.finish_collectives()
            attempt.error, text = error, str(error).strip().partition("\n")[0][:160].rstrip(".")
            attempt.sighting = Sighting(
                Kind.STEP_ERROR, None, f"the step raised {type(error).__name__}: {text}"
            )
            return attempt
        finally:
            self._gate.close_passage()
            attempt.seconds = time.monotonic() - started
        self._ddp.end_step()
        self._measure(attempt, result, rates, scales)
        return attempt

    def _may_be_explained(self, error: Exception) -> bool:
        if self._watched.sharded_modules():  # the other ranks wait in collectives that cannot be stood in for
            return False
        return cause_of(error) is not None or isinstance(
            error, AssertionError | FloatingPointError | OverflowError
        )

    def _measure(self, attempt: Attempt, result: Any, rates: list[Any], old_scales: list[Any]) -> None:
        """Everything comes to the host in one read."""
        scalars = _scalars_of(result)
        attempt.loss_value = scalars["loss"]
        tensors = self._soundness.changed_by_a_step()
        moments = self._soundness.moments() if self._moments_at_risk(attempt.passage) else []
        scales = [_scale_of(scaler) for scaler in self._watched.scalers.values()]
        measured = norms([tensor for _, tensor in tensors + moments], self._watched.device)
        groups = _read_together(measured, list(scalars.values()), rates, old_scales, scales)
        each, values, rates, old_scales, scales = groups
        attempt.metrics = dict(zip(scalars, values, strict=True))
        attempt.loss = attempt.metrics.pop("loss")
        attempt.lr = (min(rates) if min(rates) < 0 else max(rates)) if rates else None
        attempt.scale = min(scales, default=None)
        attempt.overflowed = any(new < old or new == 0 for old, new in zip(old_scales, scales, strict=True))
        attempt.sighting = self._sight(attempt, tensors, moments, each)

    def _moments_at_risk(self, passage: Passage) -> bool:
        """In fp32 only a vast gradient overflows a moment and spares the weight. Audits see the rest."""
        vast = any(reading.total > _SQUARE_FITS_FP32 for reading in passage.readings.values())
        return passage.landed and (vast or self._effects.has_half_weights)

    def _sight(self, attempt: Attempt, tensors: Keyed, moments: Keyed, each: list[float]) -> Sighting | None:
        label, passage = self._watched.label, attempt.passage
        if not math.isfinite(attempt.loss):
            return Sighting(Kind.NON_FINITE, Phase.LOSS, f"the loss is {_spelt(attempt.loss)}")
        spoilt = [reading for reading in passage.readings.values() if not math.isfinite(reading.total)]
        if reading := passage.refused or next(iter(spoilt), None):
            return self._sight_gradient(reading)
        if keys := self._soundness.unsound(tensors, each[: len(tensors)]):
            if keys[0] in self._watched.parameters:
                text = f"the update made {label(keys[0])} non-finite, from finite gradients"
                return Sighting(Kind.NON_FINITE, Phase.OPTIMIZER, text, tuple(keys))
            return Sighting(Kind.NON_FINITE, Phase.BUFFER, f"{label(keys[0])} became non-finite", tuple(keys))
        if keys := self._soundness.unsound(moments, each[len(tensors) :]):
            text = f"the optimizer's state for {label(keys[0])} overflowed"
            return Sighting(Kind.NON_FINITE, Phase.OPTIMIZER, text, tuple(keys))
        return None

    def _sight_gradient(self, reading: Reading) -> Sighting:
        sizes = [norm if math.isfinite(norm) else math.inf for norm in reading.norms]
        key = self._watched.key_of[id(reading.parameters[sizes.index(max(sizes))])]
        if math.isfinite(reading.total):
            text = f"the gradient norm is {reading.total:.3g}, most of it in {self._watched.label(key)}"
            return Sighting(Kind.GRADIENT_SPIKE, Phase.BACKWARD, text, (key,))
        text = f"the gradient of {self._watched.label(key)} is non-finite"
        return Sighting(Kind.NON_FINITE, Phase.BACKWARD, text, (key,))


def cause_of(error: Exception) -> str | None:
    return next(
        (name for name, cause in CAUSES.items() if cause.error and re.search(cause.error, str(error))), None
    )


def _spelt(value: float) -> str:
    return "NaN" if math.isnan(value) else str(value)


def _scale_of(scaler: torch.amp.GradScaler) -> Any:
    return scaler._init_scale if scaler._scale is None else scaler._scale.clone()


def _is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, Real) or (isinstance(value, np.ndarray) and isinstance(value[()], Real))


def _scalars_of(result: Any) -> dict[str, Any]:
    values = result if isinstance(result, Mapping) else {"loss": result}
    if not _is_scalar(loss := values.get("loss")):
        got = (
            f"a tensor of shape {tuple(loss.shape)}"
            if isinstance(loss, torch.Tensor)
            else type(loss).__name__
        )
        got = got if "loss" in values else f"a mapping with the keys {list(values)}"
        raise UsageError(
            f'the step function should return its loss, or a mapping with a "loss", and gave {got}'
        )
    return {name: value for name, value in values.items() if _is_scalar(value)}


def _read_together(vector: torch.Tensor, *groups: list[Any]) -> list[list[float]]:
    """The vector and each group of scalars, as floats."""
    wide = torch.float32 if vector.device.type == "mps" else torch.float64
    tensors = [value for group in groups for value in group if isinstance(value, torch.Tensor)]
    parts = [local(part.detach()).reshape(-1).to(vector.device, wide) for part in (vector, *tensors)]
    values = torch.cat(parts).tolist()
    read = iter(values[len(vector) :])
    floats = [
        [next(read) if isinstance(each, torch.Tensor) else float(each) for each in group] for group in groups
    ]
    return [values[: len(vector)], *floats]
