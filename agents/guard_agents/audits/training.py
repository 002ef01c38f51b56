"""Parameters that get no gradient worth the name, although the loss may well be falling."""

import re
import statistics
from typing import Any

from guard.records import Incident, Kind, Settings
from guard_agents.audits.audit import Audit
from guard_agents.audits.finding import finding
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.model.withheld_tensors import withheld_tensors
from guard_agents.step.context import StepContext
from guard_agents.step.runner import StepResult
from guard_agents.tensors.norms import extremes

_FEWEST_UPDATES = 10
_ROUNDING_ERROR = 1e-6
"""Of the median weight's gradient norm."""
_MOST_IN_A_HEAD = 4
"""Tensors, as of a norm and a linear layer."""
_SHUT_GATE = 1e-3
_LEARNT_MATRIX = re.compile(r"weight$|rout|gat(e|ing)")
_STEPS_WITHOUT_REWARD = 300
"""A run whose loss is exactly 0 may be waiting for its first reward."""


class GradientFlow(Audit):
    """Whether gradients reach the weights."""

    is_continuous = True

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._window: AuditWindow | None = None
        self._all_were_zero: bool | None = None
        """The gradients of every step since the run's first."""
        self._has_had_loss = False

    def open(self, step: int, settings: Settings) -> list[Incident]:
        self._window = AuditWindow(self._watched)
        self._all_were_zero = step == 0 or bool(self._all_were_zero)
        return []

    def after_step(self, result: StepResult) -> list[Incident]:
        self._all_were_zero = self._all_were_zero and not result.verdict.grad_norm
        self._has_had_loss |= result.verdict.loss != 0
        if self._window is not None:
            self._window.add(result.context)
        return []

    def summary(self) -> dict[str, float] | None:
        return None if self._window is None else self._window.peaks()

    def conclude(self, summaries: list[Any], step: int, explained: set[Kind]) -> list[Incident]:
        assert self._window is not None
        peaks: dict[str, float] = {}
        for each in summaries:
            peaks |= {key: max(peak, peaks.get(key, -1)) for key, peak in each.items()}
        found = self._window.findings(peaks, step, explained)
        has_waited = self._has_had_loss or step >= _STEPS_WITHOUT_REWARD
        if self._all_were_zero and has_waited and Kind.EMPTY_LAYER not in explained:
            text = "every gradient has been exactly zero since the first step, so nothing is learnt: {}"
            advice = (
                "Look for an operation whose gradient is 0 (`argmax`, `round`, `sign`, a saturated "
                "`clamp`), a loss weight or mask of 0, or layers that all start at zero"
            )
            idle = [key for key, peak in peaks.items() if peak == 0]
            found += finding(self._watched, step, Kind.ZERO_GRADIENT, idle, text, advice)
        return found

    def close(self) -> None:
        self._window = None


class AuditWindow:
    """What the optimizers saw over a stretch of steps."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._updates = [0] * len(watched.optimizers)
        self._trainable = {id(each) for each in watched.parameters.values() if each.requires_grad}
        self._peaks: dict[int, float] = {}
        self.steps = 0

    def add(self, context: StepContext) -> None:
        self.steps += 1
        for place, reading in context.gradients.items():
            self._updates[place] += 1
            for each, norm in zip(map(id, reading.parameters), reading.norms, strict=True):
                self._peaks[each] = max(norm, self._peaks.get(each, 0.0))

    def peaks(self) -> dict[str, float]:
        """Each trained parameter's largest gradient norm, or -1 if it got no gradient."""
        return {
            self._watched.key_of[id(p)]: self._peaks.get(id(p), -1)
            for updates, optimizer in zip(self._updates, self._watched.optimizers.values(), strict=True)
            for p in parameters_of(optimizer)
            if updates >= _FEWEST_UPDATES
            and p.requires_grad
            and id(p) in self._trainable
            and self._watched.in_a_model(self._watched.key_of[id(p)])
        }

    def findings(self, peaks: dict[str, float], step: int, explained: set[Kind]) -> list[Incident]:
        """`peaks` are the highest of any rank's."""
        watched, usage = self._watched, {key: (peak >= 0) + (peak > 0) for key, peak in peaks.items()}
        span = f"in the last {self.steps} steps"
        heads = _dropped_heads(watched, usage)
        unfed = [key for key, level in usage.items() if level == 0 and key not in heads]
        advice = (
            "Unless they are meant to be unused, something cuts them off from the loss: a `detach`, "
            "`no_grad`, or reentrant checkpointing of a block whose inputs need no gradient"
        )
        found = finding(watched, step, Kind.NO_GRADIENT, unfed, f"no gradient reached {{}} {span}", advice)
        if 2 in usage.values() and not explained & {Kind.EMPTY_LAYER, Kind.LEARNING_RATE}:
            # A bias alone may cancel out of the loss, as the last one of a Wasserstein critic does.
            idle = [
                key
                for key, level in usage.items()
                if level == 1 and usage.get(key.removesuffix("bias") + "weight") != 2
            ]
            if idle:  # a module that does not save a weight is not using it yet
                unused = withheld_tensors(watched)
                idle = [key for key in idle if key not in unused]
            advice = "Look for dead activations, a layer of zeros after them, or a loss weight of 0"
            found += finding(
                watched, step, Kind.ZERO_GRADIENT, idle, f"the gradient of {{}} was all zero {span}", advice
            )
            text = f"the gradient of {{}} was no more than rounding error {span}, so it is not being trained"
            advice = (
                "Something cancels its effect, as when a router's one chosen weight is normalised to 1 (use "
                "it as the softmax gave it), or what follows it has saturated"
            )
            found += finding(watched, step, Kind.ZERO_GRADIENT, self._negligible(peaks), text, advice)
        return found

    def _negligible(self, peaks: dict[str, float]) -> list[str]:
        """Only matrices: a bias or a gain may cancel out harmlessly, as ahead of a norm."""
        parameters = self._watched.parameters
        sizes = {key: peak for key, peak in peaks.items() if peak > 0 and key in parameters}
        sizes = {key: peak for key, peak in sizes.items() if parameters[key].dim() > 1}
        limit = _ROUNDING_ERROR * statistics.median_high(sizes.values()) if sizes else 0
        faint = [key for key, peak in sizes.items() if peak < limit and _LEARNT_MATRIX.search(key)]
        gates = (each for key, each in parameters.items() if each.requires_grad and "bias" not in key)
        # Behind a gate that starts near 0, as in LayerScale or an adapter, gradients are faint on purpose.
        has_shut_gate = faint and any(
            max(map(abs, extremes(each))) < _SHUT_GATE for each in gates if each.numel()
        )
        return [] if has_shut_gate else faint


def _dropped_heads(watched: Watched, usage: dict[str, int]) -> set[str]:
    """Return the parameters of each last layer that alone is unused, as in a backbone for features."""
    if all(usage.values()):
        return set()
    heads: set[str] = set()
    for module in watched.modules.values():
        layers = [
            keys
            for child in module.children()
            if (
                keys := [key for each in child.parameters() if (key := watched.key_of.get(id(each))) in usage]
            )
        ]
        is_fed = [any(usage[key] for key in keys) for keys in layers]
        # An encoder that is cut off may be defined last too, but it is larger than a head.
        if len(layers) > 1 and all(is_fed[:-1]) and not is_fed[-1] and len(layers[-1]) <= _MOST_IN_A_HEAD:
            heads.update(layers[-1])
    return heads
