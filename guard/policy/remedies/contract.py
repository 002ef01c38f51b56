"""What a remedy says about itself, and what it is told of a failed step and of an update."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from guard.config import Precision
from guard.policy.case import Case, Plan
from guard.records import Action, Settings

if TYPE_CHECKING:
    import torch


class Clues(NamedTuple):
    """What is known of a failed step when the remedies choose their experiments. It is equal on all ranks."""

    settings: Settings
    has_trained: bool
    is_in_the_update: bool
    """The bad value was made by an optimizer."""
    updates_half_weights: bool
    """An optimizer writes to weights in half precision, and has no wider copies of them."""
    half_types: set[str] | None
    """Those of "float16" and "bfloat16" that the step computes in. None if the probe could not tell."""
    precisions: tuple[Precision, ...]
    """What the guard can run the step in."""
    has_empty_channels: bool
    has_just_pruned: bool
    """The guard's own pruning changed the masks for this very step."""
    pruned_upstream: Mapping[str, str]
    """The pruned weights that most likely feed the fault: their names, by their keys."""


class Variant(NamedTuple):
    """One way to run a failed step again, with one thing changed."""

    experiment: str
    changes: Mapping[str, Any] = MappingProxyType({})
    """To the settings."""
    resets_optimizer: bool = False
    reverts_masks: bool = False
    blames: str | None = None
    """The key of the parameter that is at fault if the step then passes."""


class Contender(NamedTuple):
    """One way to train again from before a sign of damage."""

    entry: str
    """It completes "training", as "with a warm-up" does. No other contender in the race may have it."""
    plan: Plan
    """What is done if it wins. It has to roll back, and its lap starts there."""
    least_gain: float = 0.0
    """The share of the loss by which it has to win, if that is more than the race's own margin."""
    wins_ties: bool = False
    """It is tried even when the contender before it has won, and replaces that one unless it does worse."""


class Wording(NamedTuple):
    """How incidents and reports speak of an experiment."""

    experiment: str
    """The name that its variants use. It is stored with the run."""
    condition: str
    """It completes "it passes", as "in bf16" does."""
    is_failure_told: bool = True
    """Whether the incident also says so if the step still fails."""


class OptimizerFacts(Protocol):
    """What a remedy may ask of an optimizer."""

    def has_rate(self) -> bool: ...

    def has_state(self) -> bool: ...


class PendingUpdate(Protocol):
    """One optimizer's update, which has its gradients and has yet to change anything."""

    @property
    def gradient_norm(self) -> float | None:
        """Over all ranks. None if it is not known."""

    def weights(self) -> list["torch.Tensor"]:
        """Return this rank's weights that have a gradient."""

    def groups(self) -> list[dict[str, Any]]:
        """Return the parameter groups of the optimizer, and of those inside it."""

    def scale_gradients(self, factor: float) -> None: ...

    def afterwards(self, undo: Callable[[], object]) -> None:
        """Have this called when the update is over, even if it is vetoed or raises."""


class Rehearsal(PendingUpdate, Protocol):
    """An update that is made only to be measured. All that it changes is taken back."""

    def scale_rates(self, factor: float) -> None: ...


class RemedyType:
    """One way to cure a run. A subclass overrides what applies to it, and is listed in `REMEDIES`.

    It holds no state and imports no torch, since the coordinator and the reports use it too.
    """

    action: Action
    """What an incident lists when the remedy is applied."""
    setting: str | None = None
    """The name under which a `Plan` changes it, and `Settings` holds its value. It is stored with the run."""
    experiments: tuple[Wording, ...] = ()

    def describe(self, value: Any) -> str:
        """Put the setting into words, for a report."""
        return f"{self.setting} {value}"

    def abbreviate(self, value: Any) -> str:
        """Put the setting into as few words as `guard status` has room for."""
        return self.describe(value)

    def can_act_on(self, optimizers: Sequence[OptimizerFacts]) -> bool:
        """Return False if the remedy would change nothing in a step that updates through these."""
        return True

    def variants(self, clues: Clues) -> Iterable[Variant]:
        """Return the experiments that are worth making on a failed step. The first to pass is the last."""
        return ()

    def cure(self, case: Case, experiment: str) -> Plan | None:
        """Return the plan for a failed step that has passed this experiment."""
        return None

    def contenders(self, case: Case) -> Iterable[Contender]:
        """Return the entries for a race after the sign that is the evidence's cause, the mildest first.

        The first one that neither fails nor shows a sign itself is compared with the run as it is.
        """
        return ()

    def cause(self, traced: str | None) -> str | None:
        """Return the key of `CAUSES` that a passed experiment shows, given the one that the probe found."""
        return None


class UpdateRemedy(RemedyType, ABC):
    """A remedy that acts on each update, and so needs no code in the worker."""

    tames_spikes = False
    """While it is in force, no finite gradient is vetoed."""

    @abstractmethod
    def before_update(self, update: PendingUpdate, value: Any) -> None:
        """Apply the setting. With a closure, this is called after each evaluation of it."""


class MeasuredRemedy(RemedyType, ABC):
    """A remedy that an optimizer of an unknown kind may ignore. If that is measured, it is withdrawn.

    Its action is then struck from the incidents, so only a remedy that works through it may have the same.
    """

    setting: str
    name: str
    """It completes "dropped", as "gradient clipping" does."""

    @abstractmethod
    def rehearse(self, update: Rehearsal, value: Any) -> None:
        """Apply the remedy so plainly that any optimizer which heeds it makes another update."""


def some_of(names: tuple[str, ...], most: int = 3) -> str:
    """List the first few names, and count the rest."""
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed
