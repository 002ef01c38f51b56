"""Reads, in a few real steps, how much of the gradients and updates half precision rounds away."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from guard.detectors.rounding import COARSE_IN_FP16, LOST_UPDATES, UNDERFLOW, RoundingDetector
from guard_agents.audits.taps import Taps
from guard_agents.comm.barrier import Barrier, Part
from guard_agents.comm.collectives import Collectives
from guard_agents.diagnosis.scout import Scout, Sighting
from guard_agents.model.watched import Watched
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult
from guard_agents.tensors.norms import HALF_TYPES
from guard_agents.tensors.spot_samples import spot_sample
from guard_agents.torch_internals.compiler import is_under_a_transform

ROUNDING = Part("sampling of half precision", "Gradients and updates that round away go unnoticed")

_MOST_LAYERS = 64


class RoundingScout(Scout):
    """Changes no kernel and no bit. In a run that has no half precision it reads nothing from the device."""

    signs = (UNDERFLOW, LOST_UPDATES)

    def __init__(
        self,
        barrier: Barrier,
        applier: SettingsApplier,
        progress: Progress,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        self._barrier = barrier
        self._applier = applier
        self._progress = progress
        self._watched = watched
        self._ranks = ranks
        self.detector = RoundingDetector()
        self._coarse: dict[str, torch.Tensor] = {}
        """By the keys of layers."""
        self._weights_before: dict[str, torch.Tensor] = {}
        """Samples, by the keys of parameters."""

    def expects_a_race(self, step: int) -> bool:
        return self.detector.suspected is not None

    def is_due(self, step: int) -> bool:
        return self.detector.is_due(step) and self._applier.may_change_precision

    @contextmanager
    def sampling(self) -> Iterator[None]:
        self._coarse = {}
        self._weights_before = {}
        taps = Taps(self._watched, self._barrier)
        try:
            self._barrier.alone(ROUNDING, self._begin, taps)
            yield
        finally:
            taps.remove()

    def note_step(self, result: StepResult) -> None:
        self.detector.note_rate(result.verdict.lr)

    def look(self, result: StepResult, untrained_loss: float) -> Sighting | None:
        coarse: dict[str, float] = {}
        unmoved: dict[str, float] = {}
        for of_a_rank in self._ranks.gather(self._barrier.alone(ROUNDING, self._read, result) or [{}, {}]):
            coarse = of_a_rank[0] | coarse
            unmoved = of_a_rank[1] | unmoved
        share_of_first_loss = result.verdict.loss / untrained_loss if untrained_loss else 1.0
        sign = self.detector.judge(result.context.index, share_of_first_loss, coarse, unmoved)
        return None if sign is None else Sighting(sign)

    def _safely(self, work: Callable[..., None], *arguments: Any) -> None:
        self._barrier.alone(ROUNDING, work, *arguments)

    def _begin(self, taps: Taps) -> None:
        watched = self._watched
        matrices = [
            key
            for key, weight in watched.parameters.items()
            if weight.requires_grad and watched.in_a_model(key) and not is_lazy(weight) and weight.dim() > 1
        ]
        matrices = matrices[:: len(matrices) // _MOST_LAYERS + 1]
        if not any(scaler.is_enabled() for scaler in watched.scalers.values()):
            layers = {
                key: watched.modules[key]
                for key in map(watched.owner_key, matrices)
                if key in watched.modules
            }
            keys = {id(layer): key for key, layer in layers.items()}
            taps.on_layers(list(layers.values()), partial(self._safely, self._follow_output, keys))
        if not self._applier.uses_masters(self._progress.settings):
            half = (key for key in matrices if watched.parameters[key].dtype in HALF_TYPES)
            self._weights_before = {key: spot_sample([watched.parameters[key]]) for key in half}

    def _follow_output(self, keys: dict[int, str], args: tuple[Any, ...], _: Any, output: Any) -> None:
        """It is the gradients of the activations that underflow. Those of the weights are their sums."""
        is_plain = type(output) is torch.Tensor and output.layout is torch.strided and not output.is_nested
        if is_plain and output.dtype is torch.float16 and output.requires_grad and output.numel():
            output.register_hook(partial(self._safely, self._note_gradient, keys[id(args[0])]))

    def _note_gradient(self, key: str, gradient: torch.Tensor | None) -> None:
        if gradient is None or is_under_a_transform():
            return
        sizes = gradient.detach().abs()
        whole = torch.linalg.vector_norm(sizes, dtype=torch.float32)
        coarse = torch.linalg.vector_norm(sizes.masked_fill_(sizes > COARSE_IN_FP16, 0), dtype=torch.float32)
        self._coarse[key] = (coarse / whole).square()

    def _read(self, result: StepResult) -> list[dict[str, float]]:
        """Return this rank's coarse and unmoved shares, by layer. It waits for the device once, if at all."""
        watched = self._watched
        fed = {
            id(weight)
            for reading in result.context.gradients.values()
            for weight, norm in zip(reading.parameters, reading.norms, strict=True)
            if norm
        }
        unmoved = {}
        for key, before in self._weights_before.items():
            weight = watched.parameters.get(key)
            if (
                weight is not None
                and id(weight) in fed
                and (now := spot_sample([weight])).shape == before.shape
            ):
                unmoved[watched.owner_key(key)] = (
                    ((now == before) & (before != 0)).float().mean().nan_to_num()
                )
        shares = [share.to(watched.device) for share in (*self._coarse.values(), *unmoved.values())]
        values = iter(torch.stack(shares).tolist() if shares else ())
        return [{key: next(values) for key in self._coarse}, {key: next(values) for key in unmoved}]
