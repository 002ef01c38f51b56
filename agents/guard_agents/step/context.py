"""One run of the step on one rank: the orders that it runs under, and what was seen."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from guard.records import Kind, Phase, Settings
from guard_agents.step.reads import Reads
from guard_agents.tensors.terms import Term

ANY_FINITE = sys.float_info.max
"""A limit that vetoes only non-finite gradients. Unlike infinity, it may be judged on the device."""


class Symptom(NamedTuple):
    """A fault as the cheap checks see it, which is seldom where it was born."""

    kind: Kind
    phase: Phase | None
    text: str
    keys: tuple[str, ...] = ()


@dataclass(slots=True)
class Gradients:
    """One optimizer's gradients on this rank, just before its update."""

    parameters: list[torch.Tensor]
    norms: list[float]
    total: float
    share: float
    """This rank's term of the square of the whole model's norm."""
    sharded: bool
    """The limit is for the whole model's norm, which this rank cannot tell alone."""


class Share(NamedTuple):
    """One rank's part in an optimizer's gradient norm."""

    square: Term
    """Its term of the square of the whole model's norm."""
    is_sharded: bool
    has_stepped: Term


@dataclass(slots=True)
class Forecast:
    """What the host is going to read of this step, for an all-reduce that is queued before the read."""

    loss: Term | None = math.nan
    lr: Term | None = None
    scale: Term | None = None
    monitored: Sequence[Term | None] = ()
    shares: dict[int, Share] = field(default_factory=dict)
    """By the optimizer's place."""
    doubts: list[Term] = field(default_factory=list)
    """Each is zero in a healthy step, and else positive or NaN. Whatever is read late has to add its own."""


@dataclass(slots=True)
class StepContext:
    """The runner gives the orders. The gate and the checks fill in the rest."""

    index: int
    settings: Settings
    limits: Sequence[float] | None
    """For each optimizer's gradient norm. With None, nothing is vetoed."""
    reads: Reads
    veto_all: bool = False
    has_loss: bool = True
    """Not so in a pipeline, before its last stage."""

    gradients: dict[int, Gradients] = field(default_factory=dict)
    """By the optimizer's place."""
    refused: Gradients | None = None
    vetoed: bool = False
    """For these gradients, or for another rank's."""
    landed: bool = False
    """Weights or optimizer state may have changed."""
    veto_failed: bool = False
    """An optimizer moved its weights although it was vetoed, so only a restore takes the step back."""
    unread_updates: set[int] = field(default_factory=set)
    """The places of the optimizers whose updates the device has judged, unknown to the host."""
    unread_veto: torch.Tensor | None = None
    """Whether it has vetoed any of them."""
    forecast: Forecast | None = None
    """Only where the ranks agree on the device."""
    wrote_weights: bool = False
    """The step's own code has changed weights, apart from any update."""

    loss: float = math.nan
    loss_value: Any = None
    """As the step returned it, for the probe to trace."""
    metrics: dict[str, float] = field(default_factory=dict)
    monitored: Sequence[float | None] = ()
    """This rank's value of each metric that the ranks agree on."""
    lr: float | None = None
    scale: float | None = None
    overflowed: bool = False
    error: Exception | None = None
    symptom: Symptom | None = None
    seconds: float = 0.0
    """In the user's code."""

    @property
    def has_judged_gradients(self) -> bool:
        """Whether an update of this step has come to the gate before."""
        return bool(self.gradients or self.unread_updates)
