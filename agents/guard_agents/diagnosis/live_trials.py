"""Runs the next steps of a script that owns its loop under one remedy after another."""

import torch

from guard.config import GuardConfig, Precision
from guard.policy import live_rules, live_trials
from guard.policy.remedies.contract import Clues
from guard.records import Evidence, Kind, Overrides, Remedy, Update
from guard_agents.comm.collectives import Collectives
from guard_agents.diagnosis.experiments import Findings, upstream_first
from guard_agents.diagnosis.failure import Failure
from guard_agents.model.stand_in import StandIn
from guard_agents.model.user_masks import user_masks
from guard_agents.model.watched import Watched
from guard_agents.remedies.masks import empty_channels
from guard_agents.remedies.pruner import Pruner
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.step.progress import Progress


class LiveTrials:
    """Gathers the clues, and keeps the state that the policy's `live_trials` moves on. All ranks call it."""

    def __init__(
        self,
        config: GuardConfig,
        applier: SettingsApplier,
        pruner: Pruner,
        progress: Progress,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        self._config = config
        self._applier = applier
        self._pruner = pruner
        self._progress = progress
        self._watched = watched
        self._ranks = ranks
        self._state: live_trials.State = None
        self._last_harm: int | None = None
        """The last step whose update spoilt the weights."""
        self._first_findings = Findings(None)
        self._first_masks = pruner.present_masks()
        self._half_types: set[str] | None = None

    def precisions(self) -> tuple[Precision, ...]:
        """Code that updates by itself, or through a library's stand-in, keeps state that cannot be cast."""
        has_stand_in = any(isinstance(optimizer, StandIn) for optimizer in self._watched.optimizers.values())
        return () if has_stand_in else self._applier.precisions()

    def note_types(self, dtypes: set[torch.dtype]) -> None:
        """Remember which half-precision types a probe has seen this rank compute in."""
        self._half_types = {name for name in ("float16", "bfloat16") if getattr(torch, name) in dtypes}

    def overrides_for_step(self, overrides: Overrides) -> Overrides:
        """Return what the next step runs under. A variant on trial is in no record of the run."""
        state = self._state
        self._pruner.keeps_previous_masks = (
            isinstance(state, live_trials.Trying) and state.variants[0].reverts_masks
        )
        if state is None:
            return overrides
        # It stays after the trial too, so that the guard's casts back are not taken for the script's writes.
        index = self._progress.index
        settings = overrides.settings_at(index).changed(live_trials.changes(state))
        trial = Remedy(
            kind=Kind.NON_FINITE, actions=(), seen_at=index, onset=index, from_step=index, settings=settings
        )
        return overrides.replace(remedies=(*overrides.remedies, trial))

    def after_sound_step(self) -> None:
        if self._state is not None:
            self._state = live_trials.after_sound_step(self._state)
            if isinstance(self._state, live_trials.Control) and self._state.steps == 0:
                self._applier.take_back_mask_repairs()
                self._pruner.return_to(self._first_masks)

    def after_failed_step(self, failure: Failure, evidence: Evidence, findings: Findings) -> Findings:
        """Move the trials on, or begin them if the policy wants that. Return the findings with theirs."""
        if evidence.update is Update.APPLIED or failure.symptom.kind is Kind.SCALE_COLLAPSE:
            return findings
        if isinstance(self._state, live_trials.Trying):
            self._applier.take_back_mask_repairs()
        state = live_trials.after_failed_step(self._state)
        if state is None:
            state = self._begin(failure, evidence, findings)
        self._state = state
        if evidence.update is Update.HARMFUL:
            self._last_harm = failure.index
        else:
            self._pruner.keep_way_back(failure.index + 1)
        if not isinstance(state, live_trials.Proven):
            return Findings(findings.rank, live_trials.results(state), findings.origin)
        first = self._first_findings
        blamed = [] if state.variant.blames is None else [state.variant.blames]
        origin = findings.origin or first.origin
        return Findings(findings.rank, live_trials.results(state), origin, blamed, first.emptied)

    def describe(self) -> str:
        """Return a sentence on the trials, for the incident of the step that has just failed."""
        return live_trials.describe(self._state)

    def _begin(self, failure: Failure, evidence: Evidence, findings: Findings) -> live_trials.State:
        origin = findings.origin
        traced = evidence.replace(cause=origin.cause if origin else None)
        gap = live_rules.gap_to_try_remedies_at(
            failure.index,
            origin.phase if origin else None,
            traced,
            self._last_harm,
            self._progress.overrides,
            self._config,
        )
        if gap is None:
            return None
        self._first_findings = Findings(findings.rank, origin=origin, emptied=self._emptied())
        self._first_masks = self._pruner.present_masks()
        return live_trials.begin(self._clues(failure.index, evidence), gap)

    def _clues(self, index: int, evidence: Evidence) -> Clues:
        settings = self._progress.settings
        precisions = self.precisions()
        is_in_the_update = evidence.update is Update.HARMFUL
        lacks_masters = self._applier.has_half_weights and not self._applier.uses_masters(settings)
        emptied = [] if is_in_the_update else self._first_findings.emptied
        # A layer is left dense only under the guard's own pruning, for the script's sparsity stands.
        pruned = [] if is_in_the_update else self._pruner.pruned
        suspects = [key for key in emptied if key in pruned] or pruned
        upstream = upstream_first(suspects, self._first_findings.origin, self._watched)
        # If the run was already unstable, an overflow is only a symptom.
        may_be_the_range = not (is_in_the_update or evidence.unstable)
        return Clues(
            settings=settings,
            has_trained=self._progress.updates > 0,
            is_in_the_update=is_in_the_update and not evidence.unstable,
            updates_half_weights=lacks_masters and bool(precisions),
            half_types=self._agreed_half_types(),
            precisions=precisions if may_be_the_range else (),
            has_empty_channels=bool(emptied),
            has_just_pruned=bool(pruned) and self._pruner.can_revert_at(index),
            pruned_upstream={key: self._watched.where(key) or key for key in upstream},
        )

    def _emptied(self) -> list[str]:
        by_user = [found.key for found in user_masks(self._watched) if empty_channels(found.mask)]
        gathered = self._ranks.gather([*by_user, *self._pruner.emptied])
        return list(dict.fromkeys(key for keys in gathered for key in keys))

    def _agreed_half_types(self) -> set[str] | None:
        own = None if self._half_types is None else sorted(self._half_types)
        seen = [names for names in self._ranks.gather(own) if names is not None]
        return {name for names in seen for name in names} if seen else None
