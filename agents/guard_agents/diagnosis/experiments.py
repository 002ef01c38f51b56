"""Tests the possible causes of a failed step by running it again with one thing changed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from guard.policy.case import RECENT_STEPS
from guard.policy.step_rules import SKIPS_BEFORE_A_CURE
from guard.records import Experiment, Kind, Phase, Settings, Trial
from guard_agents.data.feed import Batch, Feed
from guard_agents.diagnosis.origin import Origin
from guard_agents.diagnosis.probe import Probe
from guard_agents.diagnosis.replayer import Rewinder
from guard_agents.diagnosis.sites import Sites
from guard_agents.model.user_masks import user_masks
from guard_agents.model.watched import Watched
from guard_agents.remedies.masks import empty_channels
from guard_agents.remedies.precision import available_precisions
from guard_agents.restore.run_state import RunState
from guard_agents.step.checks import Sighting, cause_of
from guard_agents.step.runner import Result, Stepper
from guard_agents.tensors.trees import tensors_in

_BATCHES_AHEAD = 3
_BLAME_ORDER = (Phase.STATE, Phase.INPUT, Phase.FORWARD, Phase.LOSS, Phase.BACKWARD, Phase.OPTIMIZER)


@dataclass(frozen=True)
class Failure:
    """A failed step as first seen, the same on every rank but for the batches."""

    index: int
    sighting: Sighting
    rank: int | None
    batch: Batch
    earlier_batch: Batch | None


class Findings(NamedTuple):
    trials: list[Trial]
    origin: Origin | None
    rank: int | None
    suspects: list[str]
    """Keys of the parameters whose masks or optimizer state were tested."""
    emptied: list[str]
    ran_in_half: bool


class Experiments:
    """Every rank runs each experiment, since the step holds collectives. Each is taken back."""

    def __init__(
        self,
        failure: Failure,
        step_fn: Callable[[Any], Any],
        feed: Feed,
        stepper: Stepper,
        state: RunState,
        rewinder: Rewinder,
    ) -> None:
        self._failure = failure
        self._step_fn = step_fn
        self._feed = feed
        self._stepper = stepper
        self._state = state
        self._rewinder = rewinder
        self._settings = state.overrides.settings_at(state.index)
        self._trials: list[Trial] = []
        self._suspects: list[str] = []
        self._user_masks: dict[str, tuple[int, int]] = {}
        """As the failed step left them."""
        # An update has to land if the fault is in it, or if a second optimizer's loss depends on it.
        self._lets_land = failure.sighting.phase is Phase.OPTIMIZER or len(stepper.watched.optimizers) > 1

    def conduct(self, unstable: bool) -> Findings:
        """Stops as soon as the evidence supports a remedy."""
        failure, ranks = self._failure, self._stepper.ranks
        masks_before = _survey_masks(self._stepper.watched)
        origin, rank, halves = self._trace()
        by_user = [key for key, (_, empty) in self._user_masks.items() if empty]
        gathered = ranks.gather([*by_user, *self._stepper.effects.pruner.emptied])
        emptied = list(dict.fromkeys(key for keys in gathered for key in keys))
        # Other steps do not prune, so they would pass, and a skip would lose the user's pruning.
        step_prunes = ranks.any(self._user_masks != masks_before)
        if not (self._trials[-1].passed or (step_prunes and self._try_masks(origin, emptied))):
            isolated = self._try_other_batches()
            recent = [step for step in self._state.overrides.skipped if step > failure.index - RECENT_STEPS]
            will_be_skipped = isolated and len(recent) < SKIPS_BEFORE_A_CURE
            is_data = origin is not None and origin.phase is Phase.INPUT and origin.operation is None
            if not (will_be_skipped or is_data or failure.sighting.kind is Kind.GRADIENT_SPIKE):
                cured = not step_prunes and self._try_masks(origin, emptied)
                if not (cured or unstable or self._try_optimizer(origin)):
                    self._try_wider(halves)
        return Findings(self._trials, origin, rank, self._suspects, emptied, bool(halves))

    def _trace(self) -> tuple[Origin | None, int | None, set[str]]:
        """The same batch again, under the probe."""
        failure, ranks = self._failure, self._stepper.ranks
        batch = failure.batch.copy()
        probe = Probe(self._stepper.watched, batch)
        found: list[Origin] = []

        def look(result: Result) -> None:
            self._user_masks = _survey_masks(self._stepper.watched)
            error = result.attempt.error
            shows_elsewhere = error is not None or failure.sighting.phase is Phase.BUFFER
            origin = probe.culprit(result.attempt.loss_value, or_latest=shows_elsewhere)
            if origin is None and error is not None:
                origin = _where_raised(error, self._stepper.watched)
            if origin is None and failure.sighting.keys:
                origin = probe.written_by_hand(failure.sighting.keys[0])
            if origin is not None and failure.sighting.kind is not Kind.GRADIENT_SPIKE:
                found.append(_minding_size(origin, failure))

        # The probe runs compiled code eagerly, so a step that passes is asked again without it.
        if self._passes(partial(probe.run, partial(self._step_fn, batch)), look=look):
            found.clear()
            self._try(Experiment.SAME_BATCH)
        else:
            self._trials.append(Trial(experiment=Experiment.SAME_BATCH, passed=False))
        origins = [(each[0], rank) for rank, each in enumerate(ranks.gather_records(Origin, found)) if each]
        halves = [name for name in ("float16", "bfloat16") if getattr(torch, name) in probe.dtypes]
        seen = {name for names in ranks.gather(halves) for name in names}
        if not origins:
            return None, failure.rank, seen
        origin, rank = min(origins, key=lambda pair: (pair[0].foreign, _BLAME_ORDER.index(pair[0].phase)))
        return origin, rank, seen

    def _try_other_batches(self) -> bool:
        failure = self._failure
        if failure.sighting.kind is Kind.SCALE_COLLAPSE:
            return False
        looked = False
        for distance in range(1, _BATCHES_AHEAD + 1):
            if (batch := self._feed.peek(distance)) is None:
                break
            looked = True
            if self._try(Experiment.NEXT_BATCH, batch=batch, offset=distance):
                return True
        earlier = failure.earlier_batch
        return (
            earlier is not None
            and self._try(Experiment.EARLIER_BATCH, batch=earlier, offset=-1)
            and not looked
        )

    def _try_masks(self, origin: Origin | None, emptied: list[str]) -> bool:
        watched, pruner, settings = self._stepper.watched, self._stepper.effects.pruner, self._settings
        pruned = [*pruner.pruned, *self._user_masks]
        may_revive = emptied and not settings.live_channels
        if may_revive and self._try(Experiment.LIVE_CHANNELS, settings.replace(live_channels=True)):
            return True
        for key in _upstream_first(emptied or pruned, origin, watched):
            dense = (*settings.dense, watched.where(key) or key)
            if self._try(Experiment.DENSE_LAYERS, settings.replace(dense=dense)):
                self._suspects = [key]
                return True
        return pruner.pruned_at == self._state.index and self._try(
            Experiment.PREVIOUS_MASKS, before=pruner.revert
        )

    def _try_optimizer(self, origin: Origin | None) -> bool:
        sighting, effects = self._failure.sighting, self._stepper.effects
        if sighting.phase is Phase.OPTIMIZER:
            self._suspects = list(sighting.keys)
        elif origin is not None and origin.phase is Phase.OPTIMIZER:
            # It showed only later, as in a second optimizer's loss.
            self._suspects = list(self._stepper.watched.parameters)
        else:
            return False
        if effects.has_half_weights and not effects.uses_masters(self._settings):
            return self._try(Experiment.MASTER_WEIGHTS, self._settings.replace(master_weights=True))
        reset = partial(effects.reset_optimizers, self._suspects)
        return self._state.updates > 0 and self._try(Experiment.FRESH_OPTIMIZER, before=reset)

    def _try_wider(self, halves: set[str]) -> bool:
        has_bf16 = "bf16" in available_precisions(self._stepper.watched.device)
        may_fit_bf16 = "float16" in halves and has_bf16 and self._settings.precision in (None, "fp16")
        if may_fit_bf16 and self._try(Experiment.BF16, self._settings.replace(precision="bf16")):
            return True
        is_widest = not halves or self._settings.precision == "fp32"
        return not is_widest and self._try(Experiment.FP32, self._settings.replace(precision="fp32"))

    def _try(
        self,
        experiment: Experiment,
        settings: Settings | None = None,
        *,
        batch: Batch | None = None,
        offset: int = 0,
        before: Callable[[], object] | None = None,
    ) -> bool:
        stepper, index = self._stepper, self._state.index
        pruner = stepper.effects.pruner
        pruner.update(index, settings or self._settings)
        if before is not None:
            before()
        stepper.undo.note_versions()
        step = partial(self._step_fn, (batch or self._failure.batch).copy())
        passed = self._passes(step, settings, offset, spoils=experiment is Experiment.FRESH_OPTIMIZER)
        pruner.update(index, self._settings)
        stepper.undo.note_versions()
        self._trials.append(Trial(experiment=experiment, passed=passed))
        return passed

    def _passes(
        self,
        step: Callable[[], Any],
        settings: Settings | None = None,
        offset: int = 0,
        spoils: bool = False,
        look: Callable[[Result], None] = lambda _: None,
    ) -> bool:
        kind, stepper = self._failure.sighting.kind, self._stepper
        limits = stepper.trends.limits if kind is Kind.GRADIENT_SPIKE else None
        index = self._failure.index + offset
        result = stepper.run(
            step, index, settings or self._settings, limits=limits, veto_all=not self._lets_land
        )
        look(result)
        verdict = result.verdict
        self._rewinder.take_back(result._replace(verdict=verdict._replace(landed=verdict.landed or spoils)))
        return not (verdict.failed or (verdict.overflowed and kind is Kind.SCALE_COLLAPSE))


def _survey_masks(watched: Watched) -> dict[str, tuple[int, int]]:
    """How many weights each of the user's masks keeps, and how many channels it empties."""
    return {
        found.key: (int(found.mask.count_nonzero()), empty_channels(found.mask))
        for found in user_masks(watched)
    }


def _where_raised(error: Exception, watched: Watched) -> Origin | None:
    """Only for an error that is the fault itself. Others follow from an earlier one, or are the user's."""
    cause = cause_of(error)
    if cause not in ("too_few_samples", "singular_matrix"):
        return None
    site = Sites(watched).of_error(error)
    return Origin(phase=site.phase or Phase.LOSS, key=site.key, source=site.source, value=None, cause=cause)


def _minding_size(origin: Origin, failure: Failure) -> Origin:
    """The short batch at the end of an epoch fails in many ways, and its size is the clue."""
    if failure.earlier_batch is None or origin.cause == "bad_input":
        return origin
    size, usual = (
        next((len(tensor) for _, tensor in tensors_in(batch.pristine) if tensor.dim()), 0)
        for batch in (failure.batch, failure.earlier_batch)
    )
    if not 0 < size < usual:
        return origin
    clue = f"the batch has {size} row{'s' * (size > 1)}, and the one before had {usual}"
    cause = "too_few_samples" if size == 1 or origin.cause is None else origin.cause
    return origin.replace(cause=cause, detail="; ".join(filter(None, [origin.detail, clue])))


def _upstream_first(keys: list[str], origin: Origin | None, watched: Watched) -> list[str]:
    """The two pruned layers that most likely feed the origin, going by the order of their definition."""
    modules = list(watched.modules)
    place = modules.index(origin.key) if origin is not None and origin.key in modules else len(modules)

    def distance(key: str) -> tuple[bool, int]:
        owner = modules.index(watched.owner_key(key))
        return owner > place, abs(place - owner)

    return sorted(keys, key=distance)[:2]
