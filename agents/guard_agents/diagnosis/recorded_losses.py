"""The loss of the latest batches on other weights, for a step that cannot be run again: from recordings."""

import functools
import math
from collections.abc import Sequence
from statistics import fmean

import torch

from guard.device_errors import device_error
from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.diagnosis.comparison import Reading
from guard_agents.diagnosis.earlier_weights import Inconclusive, saved_tensor, trained_parameters
from guard_agents.diagnosis.recording import Recording
from guard_agents.model.state_tree import Tree
from guard_agents.model.watched import Watched
from guard_agents.step.errors import quoted
from guard_agents.tensors.rng import preserved_rng

Recorded = tuple[Recording, float]
"""With this rank's loss in that step."""


class RecordedLosses:
    """The `Losses` of an unedited script. It computes on copies, so the live model is never touched.

    The earlier weights get `credit` for what the run went on to learn between them and the onset.
    """

    def __init__(
        self, steps: Sequence[Recorded], earlier: Tree, credit: float, watched: Watched, ranks: Collectives
    ) -> None:
        self.step: int = earlier["run"]["index"]
        self._steps = steps
        self._earlier = earlier
        self._credit = credit
        self._watched = watched
        self._ranks = ranks
        self._live = watched.parameters | watched.buffers()
        self._trained = {watched.key_of[id(parameter)] for parameter in trained_parameters(watched)}

    @functools.cached_property
    @collective
    def logged(self) -> float:
        return self._ranks.sum([fmean(loss for _, loss in self._steps)])[0] / self._ranks.size

    @collective
    def present(self) -> float:
        return self._measure(1.0).loss

    @collective
    def earlier(self, share: float = 0.0) -> Reading:
        loss, slope = self._measure(share)
        return Reading(loss - (1 - share) * self._credit, slope)

    @collective
    def all_earlier(self) -> float:
        return self._measure(0.0, everything=True).loss

    def _measure(self, share: float, *, everything: bool = False) -> Reading:
        readings, problem = [], None
        try:
            with preserved_rng(self._watched.device), torch.enable_grad():
                readings = [self._replay(*step, share, everything) for step in self._steps]
        except Exception as error:
            if device_error(error):
                raise
            problem = quoted(error)
        if problem := next(filter(None, self._ranks.gather(problem)), None):
            raise Inconclusive(problem)
        sums = self._ranks.sum([fmean(column) for column in zip(*readings, strict=True)])
        return Reading(*(each / self._ranks.size if math.isfinite(each) else math.inf for each in sums))

    def _replay(self, recording: Recording, logged: float, share: float, everything: bool) -> Reading:
        used: dict[str, torch.Tensor] = {}

        def source(key: str) -> torch.Tensor:
            if key not in used:
                used[key] = self._tensor(key, share, everything)
            return used[key]

        # What `backward` got may be scaled, for a GradScaler or for a short last step.
        recorded = recording.loss
        factor = logged / recorded if recorded else 1.0
        loss = slope = 0.0
        for term in recording.replay(source):
            loss += float(term.detach())
            if share < 1 and not everything and term.requires_grad:
                slope += self._slope(term, {key: each for key, each in used.items() if each.requires_grad})
        return Reading(loss * factor, slope * factor)

    def _tensor(self, key: str, share: float, everything: bool) -> torch.Tensor:
        live, saved = self._live[key].detach(), saved_tensor(self._earlier, key)
        if share < 1 and (everything or key in self._trained) and saved is not None:
            earlier = saved.to(live, copy=True)
            live = earlier.lerp_(live, share) if share else earlier
        elif key not in self._watched.parameters:  # a norm's statistics are written to
            live = live.clone()
        return live.requires_grad_(share < 1 and not everything and key in self._trained)

    def _slope(self, term: torch.Tensor, weights: dict[str, torch.Tensor]) -> float:
        gradients = torch.autograd.grad(term, list(weights.values()), retain_graph=True, allow_unused=True)
        ways = (
            self._live[key].detach() - saved_tensor(self._earlier, key).to(self._live[key]) for key in weights
        )
        pairs = zip(gradients, ways, strict=True)
        return sum(float((each.to_dense().float() * way).sum()) for each, way in pairs if each is not None)
