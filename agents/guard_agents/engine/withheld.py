"""What the guard would have done, in a run that it only observes."""

from collections.abc import Callable

from guard import policy
from guard.config import GuardConfig
from guard.records import Action, Fault, Incident, Overrides

_IN_WORDS = {
    Action.RETRY: "run the step again",
    Action.SKIP: "skipped the update",
    Action.ROLLBACK: "rolled back",
    Action.LOWER_LR: "lowered the learning rate",
    Action.CHANGE_PRECISION: "changed the precision",
    Action.ADJUST_PRUNING: "pruned more gently",
    Action.RESET_OPTIMIZER: "reset the optimizer",
    Action.CLIP_GRADIENTS: "clipped the gradients",
    Action.RESTART: "restarted the workers",
    Action.HALT: "halted",
}


class WithheldRemedies:
    """Asks the policy about each fault as if the mode were `repair`, and keeps the answers."""

    def __init__(self, config: GuardConfig, *, misses_first_batch: bool) -> None:
        """With `misses_first_batch` the guard starts after that batch, and would mend its trace."""
        self._misses_first_batch = misses_first_batch
        self.is_observing = config.mode == "observe"
        self._repairing = policy.as_repairing(config)
        self.remedies: list[str] = []
        """In words, each with its step."""
        self.is_spoilt = False
        """The weights are no longer finite, so all later faults come of not having acted."""

    def added_to(
        self, incident: Incident, fault: Fault, overrides: Overrides, is_spoilt: Callable[[], bool]
    ) -> Incident:
        """Return the decided incident, with what `repair` would have done. Every rank calls this."""
        if not self.is_observing or fault.command is not None:
            return incident
        if self.is_spoilt:
            return incident.adding(
                cause="an earlier fault, which was only observed, put NaN or inf in the model"
            )
        if self._misses_first_batch and fault.evidence.cause == "uninitialised":
            return incident
        self.is_spoilt = is_spoilt()
        actions = policy.decide(fault, overrides, self._repairing).incident.actions
        if not actions:
            return incident
        remedy = " and ".join(_IN_WORDS.get(action, action) for action in actions)
        self.remedies.append(f"{remedy} at step {incident.step}")
        return incident.adding(action=f"in `repair` mode the guard would have {remedy}")
