"""An incident that awaits a decision, with the evidence that the agents gathered."""

from enum import StrEnum

from guard.config import Precision
from guard.records.base import Record
from guard.records.directives import Command
from guard.records.incidents import Incident


class Experiment(StrEnum):
    """The one thing that was changed when a failed step was run again."""

    SAME_BATCH = "same_batch"
    NEXT_BATCH = "next_batch"
    EARLIER_BATCH = "earlier_batch"
    BF16 = "bf16"
    FP32 = "fp32"
    MASTER_WEIGHTS = "master_weights"
    FRESH_OPTIMIZER = "fresh_optimizer"
    LIVE_CHANNELS = "live_channels"
    DENSE_LAYERS = "dense_layers"
    PREVIOUS_MASKS = "previous_masks"


class Trial(Record):
    """One run of an experiment, and whether the step then passed."""

    experiment: Experiment
    passed: bool


class Evidence(Record):
    """What diagnosis found out about a fault, for the policy to decide on."""

    onset: int
    """The first step that may be affected. The state before it is sound."""
    trials: tuple[Trial, ...] = ()
    cause: str | None = None
    """A key of `guard.causes.CAUSES`."""
    unstable: bool = False
    """The loss or the gradients were already climbing."""
    level: float | None = None
    """How far the loss rose above its baseline."""
    grad_norm: float | None = None
    """The usual gradient norm before the fault."""
    parameters: tuple[str, ...] = ()
    """The parameters involved: those whose masks or optimizer state are suspect."""
    pruned_at: int | None = None
    """The last step at which the guard's own pruning changed the masks."""
    earliest_restore: int | None = 0
    """The oldest step that the run can still go back to; None when it has no restore point."""
    adversarial: bool = False
    """The step has several optimizers."""
    wrapped_half_weights: bool = False
    """A wider precision means casting weights that a live wrapper holds."""
    supervised: bool = False
    """A launcher can restart the workers."""
    precisions: tuple[Precision, ...] = ("fp32",)
    """What the device can compute in."""

    def passed(self, experiment: Experiment) -> bool | None:
        """Whether any trial of this experiment passed; None when none was made."""
        results = [trial.passed for trial in self.trials if trial.experiment is experiment]
        return any(results) if results else None


class Fault(Record):
    """An incident that awaits the policy's decision."""

    incident: Incident
    evidence: Evidence
    command: Command | None = None
    """Set when an operator asked for the change."""
