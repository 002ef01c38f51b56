"""Tells which rises of the loss are only for the record, since nobody has to do anything about them."""

from guard.config import GuardConfig
from guard.policy.blame import Blame, blame_for
from guard.policy.race_rules import CONTROL
from guard.records import Fault, Incident, Kind


def is_harmless_rise(fault: Fault, decided: Incident, config: GuardConfig, *, crosses_an_edit: bool) -> bool:
    """`crosses_an_edit` says that the script has written weights since the onset, as to a target network."""
    evidence = fault.evidence
    if decided.actions or config.mode != "repair" or config.on_loss_rise == "warn":
        return False
    if decided.kind is Kind.LOSS_SPIKE:
        return True  # it has recovered
    if decided.kind is Kind.DAMAGE:
        return any(lap.entry == CONTROL for lap in evidence.laps)  # the run has won its race
    if decided.kind is not Kind.DIVERGENCE:
        return False
    if evidence.comparison is not None:
        return blame_for(evidence.comparison, evidence.level or 0.0) is not Blame.WEIGHTS
    # The loss of a GAN or of a value function does not measure progress.
    is_suspect = evidence.unstable or evidence.cause == "lr_jump"
    return (evidence.adversarial or crosses_an_edit) and not is_suspect
