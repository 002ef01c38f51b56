"""Tests the possible causes of a failed step by running it again with one thing changed."""

import traceback
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from guard.detectors.horizons import RECENT_STEPS
from guard.policy import remedies
from guard.policy.remedies.contract import Clues, Variant
from guard.policy.step_rules import SKIPS_BEFORE_A_CURE
from guard.records import Action, Experiment, Fault, Kind, Phase, Settings, Trial
from guard_agents.comm.collectives import Collectives
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.failure import Failure
from guard_agents.diagnosis.obstacles import heed_sigterm
from guard_agents.diagnosis.origin import Origin
from guard_agents.diagnosis.probe import Probe
from guard_agents.diagnosis.raised import NotAFault, Raised, as_fault
from guard_agents.diagnosis.replayer import Replayer, Rerun
from guard_agents.diagnosis.samples import non_finite_samples, samples_by_halving
from guard_agents.diagnosis.tracing import first_origin, minding_size, origin_of
from guard_agents.model.user_masks import user_masks
from guard_agents.model.watched import Watched
from guard_agents.parallel.topology import Topology
from guard_agents.remedies.masks import empty_channels
from guard_agents.remedies.pruner import Pruner
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.step.errors import may_be_explained, quoted
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult, StepRunner
from guard_agents.step.undo import Undo
from guard_agents.torch_internals.compiler import has_compiled_code

_BATCHES_AHEAD = 3


@dataclass
class Findings:
    """What the experiments on one failure showed."""

    rank: int | None
    trials: list[Trial] = field(default_factory=list)
    origin: Origin | None = None
    suspects: list[str] = field(default_factory=list)
    """Keys of the parameters whose masks or optimizer state were tested."""
    emptied: list[str] = field(default_factory=list)
    halves: set[str] | None = None
    """The half-precision types that the step computes in. None if the probe could not tell."""
    obstacle: str | None = None
    """The first error that kept an experiment from a result."""
    is_repeatable: bool = True
    """False if runs of the step from one state gave different losses, so that a pass proves little."""

    def passed(self, experiment: str) -> bool:
        return any(trial.passed for trial in self.trials if trial.experiment == experiment)


class Experiments:
    """Every rank runs each experiment, since the step holds collectives. Each is taken back.

    One that raises an error of its own, such as for want of memory, is inconclusive and leaves no trial.
    After a SIGTERM, the next one raises `Interrupted` before it begins.
    """

    def __init__(
        self,
        rerun: Rerun,
        runner: StepRunner,
        replayer: Replayer,
        undo: Undo,
        applier: SettingsApplier,
        pruner: Pruner,
        topology: Topology,
        progress: Progress,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        self._step_fn, self._feed, self._stride = rerun.step, rerun.feed, rerun.stride
        self._runner = runner
        self._replayer = replayer
        self._undo = undo
        self._applier = applier
        self._pruner = pruner
        self._topology = topology
        self._progress = progress
        self._watched = watched
        self._ranks = ranks

    def conduct(
        self, failure: Failure, batch: Batch, earlier: Batch | None, limits: list[float], unstable: bool
    ) -> Findings:
        """Stops as soon as the evidence supports a remedy. `earlier` is the last batch that passed."""
        self._failure, self._batch, self._settings = failure, batch, self._progress.settings
        self._limits = limits if failure.symptom.kind is Kind.GRADIENT_SPIKE else None
        self._found = found = Findings(failure.rank)
        self._is_isolating, self._lets_land = False, failure.symptom.phase is Phase.OPTIMIZER
        masks_before = self._user_masks = _survey_masks(self._watched)
        self._trace(earlier)
        by_user = [key for key, (_, empty) in self._user_masks.items() if empty]
        gathered = self._ranks.gather([*by_user, *self._pruner.emptied])
        found.emptied = list(dict.fromkeys(key for keys in gathered for key in keys))
        # Other steps do not prune, so they would pass, and a skip would lose the user's pruning.
        step_prunes = self._ranks.any(self._user_masks != masks_before)
        if found.passed(Experiment.SAME_BATCH):
            found.is_repeatable = self._repeats()
            return found
        if step_prunes and self._try_remedies(of_masks=True):
            return found
        skipped = self._progress.overrides.skipped
        recent = len(skipped) - bisect_right(skipped, failure.index - RECENT_STEPS)
        will_be_skipped = self._try_other_batches(earlier) and recent < SKIPS_BEFORE_A_CURE
        origin = found.origin
        is_data = origin is not None and origin.phase is Phase.INPUT and origin.operation is None
        if not (will_be_skipped or is_data or failure.symptom.kind is Kind.GRADIENT_SPIKE):
            cured = not step_prunes and self._try_remedies(of_masks=True)
            if not (cured or unstable):
                found.suspects = self._spoilt_by_the_update() or []
                self._try_remedies(of_masks=False)
        return found

    def isolate(
        self, failure: Failure, raised: Raised, batch: Batch, earlier: Batch | None, result: StepResult
    ) -> Fault | NotAFault:
        """Whether an exception follows its batch. Others run at its position, in case it follows that."""
        if not self._runner.skips_errors:
            return NotAFault(raised.error)
        self._failure, self._batch, self._settings = failure, batch, self._progress.settings
        self._found, self._limits = Findings(failure.rank), None
        self._is_isolating, self._lets_land = True, result.verdict.landed
        if raised.phase is Phase.INPUT or not self._try(Experiment.SAME_BATCH):
            self._try_other_batches(earlier)
        has_trained = self._progress.updates > 0
        return as_fault(failure, raised, self._found.trials, self._watched, has_trained=has_trained)

    def samples_at_fault(self, fault: Fault) -> list[int]:
        """After `conduct` or `isolate`. Only a fault that was shown to follow its batch has any."""
        failure, evidence, mine = self._failure, fault.evidence, list[int]()
        follows_batch = evidence.passed(Experiment.NEXT_BATCH) or evidence.passed(Experiment.EARLIER_BATCH)
        is_cheap = not (self._must_land or self._ranks.any(not self._undo.suffices))
        is_halvable = failure.symptom.kind is not Kind.GRADIENT_SPIKE
        if evidence.cause == "bad_input":
            mine = non_finite_samples(self._batch, self._found.origin)
        # A changed batch may raise on this rank alone, which only some layouts survive.
        elif follows_batch and is_halvable and is_cheap and self._runner.skips_errors:
            is_at_fault = self._ranks.rank == (fault.incident.rank or 0)
            mine = samples_by_halving(self._batch, is_at_fault, self._passes_on, self._ranks)
        return [index for each in self._ranks.gather(mine) for index in each]

    def _passes_on(self, argument: Any) -> bool | None:
        heed_sigterm(self._ranks)
        return self._passes(partial(self._step_fn, argument))

    def _trace(self, earlier: Batch | None) -> None:
        """Runs the same batch again, under the probe if that is of use and cannot end the job."""
        heed_sigterm(self._ranks)
        if self._failure.symptom.kind is Kind.GRADIENT_SPIKE:  # it has no bad value to trace
            self._run_without_probe()
        elif self._topology.strands_peers and self._probe_is_too_risky():
            self._found.obstacle = "the step was not traced, as an error on one rank would end the job"
            self._run_without_probe()
        else:
            self._run_under_probe(earlier)

    def _probe_is_too_risky(self) -> bool:
        """It needs far more memory than compiled code, and a job that made no bad update would go on."""
        would_go_on = self._failure.symptom.kind is Kind.SCALE_COLLAPSE or not self._failure.spoils_the_job
        return would_go_on or self._ranks.any(has_compiled_code())

    def _run_without_probe(self) -> None:
        passed = self._passes(partial(self._step_fn, self._batch.copy()), look=self._look_at_replay)
        if passed is not None:
            self._found.trials.append(Trial(experiment=Experiment.SAME_BATCH, passed=passed))

    def _look_at_replay(self, result: StepResult) -> None:
        self._user_masks = _survey_masks(self._watched)
        if (
            self._found.rank is None and result.verdict.failed
        ):  # only a replay reads each rank's own gradients
            self._found.rank = Failure.of_step(result, self._runner.own_gradient_norm(), self._ranks).rank

    def _run_under_probe(self, earlier: Batch | None) -> None:
        found, argument = self._found, self._batch.copy()
        probe = Probe(self._watched, argument)
        origins: list[Origin | None] = []

        def look(result: StepResult) -> None:
            origins.append(origin_of(self._failure.symptom, result.context, probe, self._watched))
            self._look_at_replay(result)

        passed = self._passes(partial(probe.run, partial(self._step_fn, argument)), look=look)
        if passed is False:
            found.trials.append(Trial(experiment=Experiment.SAME_BATCH, passed=False))
            origin = origins[0] and minding_size(origins[0], self._batch, earlier)
            found.origin, found.rank = first_origin(origin, self._ranks) or (None, found.rank)
        else:  # the probe runs compiled code eagerly, and takes memory
            self._try(Experiment.SAME_BATCH)
        halves = [name for name in ("float16", "bfloat16") if getattr(torch, name) in probe.dtypes]
        seen = {name for names in self._ranks.gather(halves) for name in names}
        found.halves = seen if seen or passed is not None else None

    def _repeats(self) -> bool:
        """Whether the last run of the step gives the same loss once more."""
        loss = self._last_loss
        self._passes_on(self._batch.copy())
        return self._last_loss == loss

    def _try_other_batches(self, earlier: Batch | None) -> bool:
        """Returns whether the fault is shown to belong to its batch."""
        if self._failure.symptom.kind is Kind.SCALE_COLLAPSE:
            return False
        trials, before = self._found.trials, len(self._found.trials)
        for distance in range(self._stride, _BATCHES_AHEAD * self._stride + 1, self._stride):
            if (batch := self._feed.peek(distance)) is None:
                if self._progress.updates:  # the epoch's last few batches are too few to speak for the rest
                    del trials[before:]
                break
            if self._try(Experiment.NEXT_BATCH, batch=batch, offset=distance):
                return True
        others_fail = len(trials) > before
        earlier_passes = earlier is not None and self._try(Experiment.EARLIER_BATCH, batch=earlier, offset=-1)
        return earlier_passes and not others_fail

    def _try_remedies(self, *, of_masks: bool) -> bool:
        """Make the experiments of the remedies that change masks, or of the rest, until one passes."""
        clues = self._clues()
        for remedy in remedies.REMEDIES:
            changes_masks = remedy.action is Action.ADJUST_PRUNING
            if changes_masks == of_masks and any(map(self._try_variant, remedy.variants(clues))):
                return True
        return False

    def _try_variant(self, variant: Variant) -> bool:
        def prepare() -> None:
            if variant.reverts_masks:
                self._pruner.revert()
            if variant.resets_optimizer:
                self._applier.reset_optimizers(self._found.suspects)

        settings = self._settings.changed(variant.changes)
        passed = self._try(variant.experiment, settings, before=prepare, spoils=variant.resets_optimizer)
        if passed and variant.blames is not None:
            self._found.suspects = [variant.blames]
        return passed

    def _clues(self) -> Clues:
        found = self._found
        applier = self._applier
        pruned = found.emptied or [*self._pruner.pruned, *self._user_masks]
        upstream = upstream_first(pruned, found.origin, self._watched)
        return Clues(
            settings=self._settings,
            has_trained=self._progress.updates > 0,
            is_in_the_update=self._spoilt_by_the_update() is not None,
            updates_half_weights=applier.has_half_weights and not applier.uses_masters(self._settings),
            half_types=found.halves,
            precisions=applier.precisions(),
            has_empty_channels=bool(found.emptied),
            has_just_pruned=self._pruner.pruned_at == self._progress.index,
            pruned_upstream={key: self._watched.where(key) or key for key in upstream},
        )

    def _spoilt_by_the_update(self) -> list[str] | None:
        """Return the keys of the parameters that an optimizer may have spoilt. None if none is at fault."""
        symptom = self._failure.symptom
        origin = self._found.origin
        if symptom.phase is Phase.OPTIMIZER:
            return list(symptom.keys)
        if origin is not None and origin.phase is Phase.OPTIMIZER:
            return list(self._watched.parameters)  # it showed only later, as in a second optimizer's loss
        return None

    def _try(
        self,
        experiment: str,
        settings: Settings | None = None,
        *,
        batch: Batch | None = None,
        offset: int = 0,
        before: Callable[[], object] | None = None,
        spoils: bool = False,
    ) -> bool:
        heed_sigterm(self._ranks)
        is_unreadable = batch is not None and self._ranks.any(batch.unreadable is not None)
        if self._failure.symptom.phase is Phase.INPUT:  # the loader raised, so to be loaded is to pass
            self._found.trials.append(Trial(experiment=experiment, passed=not is_unreadable))
            return not is_unreadable
        if is_unreadable:
            return False
        index, offset = self._progress.index, 0 if self._is_isolating else offset
        self._pruner.update(index, settings or self._settings)
        if before is not None:
            before()
        self._undo.note_versions()
        step = partial(self._step_fn, (batch or self._batch).copy())
        passed = self._passes(step, settings, offset, spoils=spoils)
        self._pruner.update(index, self._settings)
        self._undo.note_versions()
        if passed is not None:
            self._found.trials.append(Trial(experiment=experiment, passed=passed))
        return bool(passed)

    @property
    def _must_land(self) -> bool:
        """An update has to land if the fault is in it, or if it may have led to a second optimizer's."""
        return self._lets_land or (self._failure.landed and len(self._watched.optimizers) > 1)

    def _passes(
        self,
        step: Callable[[], Any],
        settings: Settings | None = None,
        offset: int = 0,
        spoils: bool = False,
        look: Callable[[StepResult], None] = lambda _: None,
    ) -> bool | None:
        """None if the experiment is inconclusive."""
        symptom = self._failure.symptom
        result = self._runner.run(
            step,
            self._failure.index + offset,
            settings or self._settings,
            limits=self._limits,
            veto_all=not self._must_land,
            is_experiment=True,
        )
        look(result)
        verdict, obstacle = result.verdict, self._obstacle(result)
        self._last_loss = verdict.loss
        if result.context.error is not None:
            traceback.clear_frames(result.context.error.__traceback__)  # they hold the activations
        self._replayer.take_back(result, spoilt=spoils)
        if obstacle is not None:
            self._found.obstacle = self._found.obstacle or obstacle
            return None
        return not (verdict.failed or (verdict.overflowed and symptom.kind is Kind.SCALE_COLLAPSE))

    def _obstacle(self, result: StepResult) -> str | None:
        """An error on any rank that is the experiment's own doing, and not the fault showing again."""
        if self._is_isolating or not result.verdict.raised:
            return None
        error = result.context.error
        is_foreign = error is not None and not may_be_explained(error)
        return next(filter(None, self._ranks.gather(quoted(error) if error and is_foreign else None)), None)


def _survey_masks(watched: Watched) -> dict[str, tuple[int, int]]:
    """How many weights each of the user's masks keeps, and how many channels it empties."""
    return {
        found.key: (int(found.mask.count_nonzero()), empty_channels(found.mask))
        for found in user_masks(watched)
    }


def upstream_first(keys: list[str], origin: Origin | None, watched: Watched) -> list[str]:
    """The two pruned layers that most likely feed the origin, going by the order of their definition."""
    places: dict[str | None, int] = {key: place for place, key in enumerate(watched.modules)}
    place = places.get(origin.key if origin else None, len(places))

    def distance(key: str) -> tuple[bool, int]:
        owner = places[watched.owner_key(key)]
        return owner > place, abs(place - owner)

    return sorted(keys, key=distance)[:2]
