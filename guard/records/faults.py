"""An incident that awaits a decision, with the evidence that the agents gathered."""

from enum import StrEnum

from guard.config import Precision
from guard.records.base import Record
from guard.records.directives import Command
from guard.records.incidents import Action, Incident


class Experiment(StrEnum):
    """The batch on which a failed step was run again. Each remedy names its own experiments."""

    SAME_BATCH = "same_batch"
    NEXT_BATCH = "next_batch"
    EARLIER_BATCH = "earlier_batch"


class Update(StrEnum):
    """What became of the update of a failed step that cannot be run again."""

    VETOED = "vetoed"
    APPLIED = "applied"
    """Its gradients were finite, and so are the weights."""
    HARMFUL = "harmful"
    """It made weights or optimizer state non-finite."""


class Trial(Record):
    """One run of an experiment, and whether the step then passed."""

    experiment: str
    """An `Experiment`, or one of a remedy's."""
    passed: bool


class Comparison(Record):
    """The mean loss of the latest batches on several sets of weights. One that is not finite is inf.

    For a monitored metric it is that metric, negated if higher is better. So it is in a `Lap`.
    """

    step: int
    """The earlier weights are from before this step."""
    logged: float
    """When the run trained on these batches."""
    present: float
    earlier: float
    """With the trained weights of that time, and all else as it is now."""
    all_earlier: float | None = None
    """With its buffers and untrained weights too, such as a teacher's."""
    path: tuple[float, ...] = ()
    """At even distances along the line from the earlier weights to the present ones."""
    slopes: tuple[float, ...] = ()
    """The gradient along that line, at the same places."""


class RateTrial(Record):
    """A `Lap` at a lower learning rate, as earlier releases stored it. Only reports read these."""

    lr_factor: float
    first_loss: float
    last_loss: float | None
    """None if the fault came back."""


class Lap(Record):
    """One run in a race: training from before a fault to past it, under one entry's settings."""

    entry: str
    """It completes "training", as "at 0.5 of the rate" does."""
    end: int
    """It was to train up to before this step."""
    steps: int
    """How many it has trained, which is its cost."""
    first_loss: float
    last_loss: float | None
    """None if it was given up."""
    sign: str | None = None
    """The sign of damage that it was given up for, as a key of `guard.policy.causes.CAUSES`."""


class Evidence(Record):
    """What diagnosis found out about a fault, for the policy to decide on."""

    onset: int
    """The first step that may be affected. The state before it is sound."""
    trials: tuple[Trial, ...] = ()
    cause: str | None = None
    """A key of `guard.policy.causes.CAUSES`."""
    unstable: bool = False
    """The loss or the gradients were already climbing. For a rise: it blew up, and needs no comparison."""
    level: float | None = None
    """How far the loss rose above its baseline. For a sign of damage, its share of the first loss."""
    grad_norm: float | None = None
    """The usual gradient norm before the fault."""
    parameters: tuple[str, ...] = ()
    """The parameters involved: those whose masks or optimizer state are suspect."""
    pruned_at: int | None = None
    """The last step at which the guard's own pruning changed the masks."""
    earliest_restore: int | None = 0
    """The oldest step that the run can still go back to; None when it has no restore point."""
    adversarial: bool = False
    """Its optimizers serve different losses, as in a GAN."""
    wrapped_half_weights: bool = False
    """A wider precision means casting weights that a live wrapper holds."""
    supervised: bool = False
    """A launcher can restart the workers."""
    precisions: tuple[Precision, ...] = ("fp32",)
    """What the step can be run in."""
    comparison: Comparison | None = None
    """For a rise of the loss. None if that experiment was not made."""
    rate_trials: tuple[RateTrial, ...] = ()
    rate: float | None = None
    """The script's own learning rate in its latest step."""
    rate_known_to_work: float | None = None
    """The highest rate that has worked around a jump in the script's schedule, as a share of its rate now."""
    rate_at_onset: float | None = None
    """As a share of the script's rate now. Only where its schedule has risen since, and cannot go back."""
    inert: tuple[Action, ...] = ()
    """Actions that would change nothing, as a lower rate does where no optimizer is watched."""
    overflowed: bool = False
    """The script would train on without the guard, thanks to its GradScaler or its clipping by value."""
    update: Update | None = None
    """Only for a step that cannot be run again."""
    laps: tuple[Lap, ...] = ()
    race_allowance: int = 0
    """For a sign of damage: how many steps its race may train. 0 where no race can be run."""
    stretch_end: int | None = None
    """For a stretch of bad data, which begins at the onset: the first step after it."""

    def passed(self, experiment: str) -> bool | None:
        """Whether any trial of this experiment passed; None when none was made."""
        results = [trial.passed for trial in self.trials if trial.experiment == experiment]
        return any(results) if results else None


class Fault(Record):
    """An incident that awaits the policy's decision."""

    incident: Incident
    evidence: Evidence
    command: Command | None = None
    """Set when an operator asked for the change."""
