"""Runs the step on all ranks, for real or as an experiment, and can take a vetoed one back."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from guard.config import GuardConfig
from guard.records import Activity, Settings
from guard_agents.comm.collectives import Collectives
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.model.user_masks import user_masks
from guard_agents.model.watched import Watched
from guard_agents.parallel.ddp import DdpWrappers
from guard_agents.remedies.settings import Effects
from guard_agents.step.checks import Attempt, Runner
from guard_agents.step.detectors import Trends
from guard_agents.step.finiteness import Soundness
from guard_agents.step.gate import Gate, Passage
from guard_agents.step.undo import Undo, versions
from guard_agents.step.verdict import Signals, Verdict, agree


class Result(NamedTuple):
    """One run of the step: this rank's view, and the common one."""

    attempt: Attempt
    verdict: Verdict


class Stepper:
    def __init__(
        self, watched: Watched, config: GuardConfig, ranks: Collectives, heartbeat: Heartbeat
    ) -> None:
        self.watched = watched
        self.ranks = ranks
        self._heartbeat = heartbeat
        self._observes_only = config.mode == "observe"
        self.user_state: dict[str, Any] = {}
        self.shown_index: int | None = None
        """What `run.index` says while the step runs."""
        self.ddp = DdpWrappers(watched, ranks)
        self.effects = Effects(watched, config, self.ddp)
        self.soundness = Soundness(watched)
        self.trends = Trends(len(watched.optimizers))
        self.undo = Undo(watched, self.user_state)
        self._gate = Gate(watched, self.effects, ranks)
        self._runner = Runner(watched, self.effects, self._gate, self.ddp, self.soundness)
        self._masks = list(user_masks(watched))
        self._masks_seen: list[int] = []
        self._user_sparsity: float | None = None

    def attach(self) -> None:
        self._gate.attach()
        self.ddp.attach()

    def detach(self) -> None:
        self._gate.detach()
        self.ddp.detach()

    def refresh(self) -> bool:
        """Catch up with a model that has changed its form. Returns whether it has."""
        if not self.watched.refresh():
            return False
        self.soundness.reindex()
        self.undo.reassess()
        self._masks = list(user_masks(self.watched))
        return True

    def run(
        self,
        step: Callable[[], Any],
        index: int,
        settings: Settings,
        *,
        limits: Sequence[float] | None = None,
        veto_all: bool = False,
        signals: Callable[[], Signals] = Signals,
    ) -> Result:
        """With no `limits`, any finite gradient passes."""
        if limits is None or settings.clip_norm is not None:
            limits = [math.inf] * len(self.watched.optimizers)
        passage = Passage(settings, None if self._observes_only else limits, veto_all)
        self._heartbeat.enter(Activity.STEPPING)
        self.shown_index = index
        try:
            attempt = self._runner.run(step, passage)
        finally:
            self.shown_index = None
        self._heartbeat.reach_agreement(self.ddp.backward_done_at)
        verdict = agree(attempt, self.ranks, limits, self._sparsity(), signals())
        if verdict.raised:
            self.ddp.rebuild()
        return Result(attempt, verdict)

    def can_undo(self, result: Result) -> bool:
        """On this rank. Where no optimizer was seen to step, the user may update the weights by hand."""
        attempt = result.attempt
        unseen_update = not (attempt.passage.readings or attempt.overflowed or attempt.error)
        return not (result.verdict.landed or unseen_update or self.refresh()) and self.undo.suffices

    def write_marks(self) -> list[int]:
        """Changes whenever a weight or a mask is written to."""
        return versions(list(self.watched.parameters.values())) + self._mask_marks()

    def _mask_marks(self) -> list[int]:
        masks = [
            mask
            for found in self._masks
            if (mask := found.module._buffers.get(f"{found.name}_mask")) is not None
        ]
        return [*map(id, masks), *versions(masks)]

    def _sparsity(self) -> float | None:
        if self._masks and (marks := self._mask_marks()) != self._masks_seen:
            masks = [found.mask for found in user_masks(self.watched)]
            kept = torch.stack([mask.count_nonzero() for mask in masks]).sum().item() if masks else 0
            self._masks_seen = marks
            self._user_sparsity = 1 - kept / sum(mask.numel() for mask in masks) if masks else None
        pruned = self.effects.pruner.sparsity
        return pruned if pruned is not None else self._user_sparsity
