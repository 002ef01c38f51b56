"""The remedies, with one module for each, and the questions that are asked of them all."""

from collections.abc import Sequence
from typing import Any

from guard.policy.remedies.clipping import Clipping
from guard.policy.remedies.contract import OptimizerFacts, RemedyType, Wording
from guard.policy.remedies.dense_layers import DenseLayers
from guard.policy.remedies.dropped_data import DroppedData
from guard.policy.remedies.gentler_pruning import GentlerPruning
from guard.policy.remedies.live_channels import LiveChannels
from guard.policy.remedies.lower_rate import LowerRate
from guard.policy.remedies.master_weights import MasterWeights
from guard.policy.remedies.optimizer_reset import OptimizerReset
from guard.policy.remedies.precision import WiderPrecision
from guard.policy.remedies.warm_up import WarmUp
from guard.records import Action, Evidence, Settings

REMEDIES: list[RemedyType] = [
    LiveChannels(),
    DenseLayers(),
    GentlerPruning(),
    OptimizerReset(),
    MasterWeights(),
    WiderPrecision(),
    LowerRate(),
    WarmUp(),
    Clipping(),
    DroppedData(),
]
"""Their experiments are made in this order, so the smallest change comes first."""


def in_force(settings: Settings) -> list[tuple[RemedyType, Any]]:
    """Return the remedies that these settings switch on, each with its value."""
    by_setting = {remedy.setting: remedy for remedy in REMEDIES}
    return [(by_setting[name], value) for name, value in settings.changes().items() if name in by_setting]


def experiments() -> dict[str, Wording]:
    """Return the wording of every remedy's experiments, by their names."""
    return {wording.experiment: wording for remedy in REMEDIES for wording in remedy.experiments}


def proven(evidence: Evidence) -> list[tuple[RemedyType, str]]:
    """Return the remedies under which a failed step has passed, each with that experiment."""
    return [
        (remedy, wording.experiment)
        for remedy in REMEDIES
        for wording in remedy.experiments
        if evidence.passed(wording.experiment)
    ]


def inert_actions(optimizers: Sequence[OptimizerFacts]) -> list[Action]:
    """Return the actions that would change nothing in a step that updates through these optimizers."""
    possible = {remedy.action for remedy in REMEDIES if remedy.can_act_on(optimizers)}
    return list(dict.fromkeys(remedy.action for remedy in REMEDIES if remedy.action not in possible))
