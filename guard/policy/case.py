"""A fault seen against what was already tried, and the plan that a rule makes for it."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from guard.config import GuardConfig, PruningConfig
from guard.detectors.horizons import PROGRESS_STEPS, RECENT_STEPS, SAME_FAULT_STEPS
from guard.policy.causes import CAUSES, Cause
from guard.records import Action, Evidence, Fault, Incident, Kind, Overrides, Remedy, Settings

_LEAST_SKIP_ALLOWANCE = 5


@dataclass(frozen=True)
class Plan:
    """With no actions and no changes, a plan is a warning."""

    reason: str = ""
    actions: tuple[Action, ...] = ()
    changes: Mapping[str, Any] = field(default_factory=dict)
    """To the settings, by their names."""
    undo: tuple[Remedy, ...] = ()
    rollback_to: int | None = None
    keeps_skips: bool = False
    reset: tuple[str, ...] = ()
    tolerates: bool = False
    abandons: bool = False
    """What was saved after this step is dropped, though nothing is restored."""
    finding: str = ""
    """What an experiment showed, which is told as evidence."""
    advice: str = ""
    """What the user should do, if the rule knows better than the cause and the kind tell."""


@dataclass(frozen=True)
class Case:
    """A fault, with the remedies that were already tried and the config: all that a rule may look at."""

    fault: Fault
    overrides: Overrides
    config: GuardConfig

    @property
    def incident(self) -> Incident:
        return self.fault.incident

    @property
    def evidence(self) -> Evidence:
        return self.fault.evidence

    @property
    def step(self) -> int:
        return self.incident.step

    @property
    def settings(self) -> Settings:
        return self.overrides.latest

    @property
    def pruning(self) -> PruningConfig | None:
        return self.settings.pruning or self.config.pruning

    @property
    def goes_forward(self) -> bool:
        """Whether the script's steps go on from here after a rollback, since they cannot be run again."""
        return self.evidence.update is not None

    @property
    def cause(self) -> Cause | None:
        return CAUSES.get(self.evidence.cause or "")

    @cached_property
    def episode(self) -> tuple[Remedy, ...]:
        """The remedies since the run last made progress, or a person stepped in."""
        episode: list[Remedy] = []
        furthest = -1
        for remedy in self.overrides.remedies:
            if remedy.seen_at > furthest + PROGRESS_STEPS:
                episode = []
            if remedy.kind in (Kind.COMMAND, Kind.NEW_START) or Action.HALT in remedy.actions:
                episode, furthest = [], -1
            elif remedy.kind not in (Kind.QUIET_STRETCH, Kind.NO_EFFECT):
                episode.append(remedy)
                furthest = max(furthest, remedy.seen_at)
        return () if self.step > furthest + PROGRESS_STEPS else tuple(episode)

    @cached_property
    def unhelpful(self) -> tuple[Remedy, ...]:
        """The remedies after which the run got no further than before."""
        return tuple(
            remedy
            for remedy in self.episode
            if not remedy.tolerates
            and (self.step <= remedy.seen_at + SAME_FAULT_STEPS or self.began_like(remedy))
        )

    def began_like(self, remedy: Remedy) -> bool:
        return (
            remedy.kind is self.incident.kind and abs(remedy.onset - self.evidence.onset) <= SAME_FAULT_STEPS
        )

    def tried(self, action: Action) -> tuple[Remedy, ...]:
        return tuple(remedy for remedy in self.episode if action in remedy.actions)

    def replaced_by(self, remedy: Remedy) -> dict[str, Any]:
        """The settings that this remedy changed, as they were before it."""
        history = self.overrides.remedies
        place = next(place for place, each in enumerate(history) if each is remedy)
        before = history[place - 1].settings if place else Settings()
        return before.differences_from(remedy.settings)

    @cached_property
    def recent_skips(self) -> list[int]:
        skipped = self.overrides.skipped
        return self.recent(skipped[bisect_right(skipped, self.step - RECENT_STEPS) :])

    def recent(self, steps: tuple[int, ...]) -> list[int]:
        return [step for step in steps if self.step - RECENT_STEPS < step <= self.step]

    @property
    def may_skip(self) -> bool:
        return may_skip(self.step, self.overrides, self.config)

    def reachable(self, step: int, margin: int = 0) -> int | None:
        """`margin` steps before `step`, or as near to that as can be restored. None if `step` cannot be."""
        earliest = self.evidence.earliest_restore
        return None if earliest is None or earliest > step else max(earliest, step - margin)


def may_skip(step: int, overrides: Overrides, config: GuardConfig) -> bool:
    """Whether the budget has room for skipping this step."""
    share, skipped = config.max_skip_share, overrides.skipped
    recent = bisect_right(skipped, step) - bisect_right(skipped, step - RECENT_STEPS)
    return share > 0 and recent < max(_LEAST_SKIP_ALLOWANCE, share * min(step + 1, RECENT_STEPS))
