"""What the user is told to do next about a fault that the policy has decided on."""

from collections.abc import Sequence

from guard.policy.case import Case, Plan
from guard.records import Action, Incident, Kind, Phase

_FAILED_STEPS = (Kind.NON_FINITE, Kind.STEP_ERROR, Kind.SCALE_COLLAPSE)
_MISTAKES_THAT_DIVERGE = (Kind.UNCLEARED_GRADIENTS, Kind.IDLE_CLIPPING)
_MAY_FOLLOW_A_MISTAKE = (Kind.DIVERGENCE, Kind.LOSS_SPIKE, Kind.DAMAGE, Kind.NON_FINITE)
_NOTHING = "nothing"
_SKIPS_THAT_MAY_BE_CHANCE = 2
_UNLESS_MEANT = "if you did not expect this, check the learning rate and the data around this step"

_WITHOUT_A_REMEDY = {
    Kind.NON_FINITE: "look at this step's batch, and at the learning rate",
    Kind.STEP_ERROR: "look at this step's batch, and at the line that raised",
    Kind.SCALE_COLLAPSE: "use bf16, or lower the learning rate",
    Kind.GRADIENT_SPIKE: "if the loss rises too, clip the gradients or lower the learning rate",
    Kind.LOSS_SPIKE: "nothing, unless spikes keep coming: then lower the learning rate or clip the gradients",
    Kind.DIVERGENCE: _UNLESS_MEANT,
    Kind.METRIC_COLLAPSE: _UNLESS_MEANT,
    Kind.DEAD_RUN: "check that the loss depends on the weights, and that the learning rate is not too high",
    Kind.MOMENT_OVERFLOW: "reset the optimizer's state, and clip the gradients",
    Kind.REPLICA_MISMATCH: "look for code that changes the weights on some ranks only",
    Kind.NO_EFFECT: "make that change in the script itself, since the guard cannot",
}
"""For a warning or a halt whose cause is not known."""

_AFTER_A_REMEDY = {
    Action.LOWER_LR: "in the next run, use the lower learning rate or a longer warm-up",
    Action.CHANGE_PRECISION: "in the next run, use this precision from the start",
    Action.ADJUST_PRUNING: "check that the sparsity is still what you need",
    Action.CLIP_GRADIENTS: "in the next run, clip the gradients in the script",
    Action.RESET_OPTIMIZER: "nothing, unless it comes back: then clip the gradients",
    Action.SKIP: "nothing, unless it keeps happening: then look at the batches of those steps",
}
"""The first action of these that a plan has decides."""
_AFTER_A_NAN_GRADIENT = (
    "nothing, unless it keeps happening: then look for a root, norm or division at 0, or an overflow in fp16"
)


def next_steps(case: Case, plan: Plan) -> list[str]:
    """Return the sentences for the incident's last line. There are none if nothing has gone wrong."""
    kind = case.incident.kind
    is_halt = Action.HALT in plan.actions and kind is not Kind.COMMAND
    sentences = [plan.advice or _mend(case, plan, is_halt)]
    can_run_again = kind in _FAILED_STEPS and case.incident.phase is not Phase.STATE and not case.goes_forward
    if is_halt and can_run_again and case.config.repro.max_size != 0:
        sentences.append("to debug the failed step, run it again with `guard repro`")
    return sentences


def minding_mistakes(incident: Incident, earlier: Sequence[Incident]) -> Incident:
    """Point to a mistake in the script that was warned of, and that can make a loss diverge."""
    mistakes = [warning for warning in earlier if warning.kind in _MISTAKES_THAT_DIVERGE]
    if not mistakes or incident.kind not in _MAY_FOLLOW_A_MISTAKE:
        return incident
    first = mistakes[0]
    return incident.adding(
        cause=f"it may follow from the mistake seen at step {first.step}: {first.headline}",
        advice="but fix that mistake first, since no remedy of the guard's does",
    )


def _mend(case: Case, plan: Plan, is_halt: bool) -> str:
    if case.cause is not None:
        return case.cause.advice
    if case.fault.command is not None:
        return ""
    if is_halt or not plan.actions:
        return _WITHOUT_A_REMEDY.get(case.incident.kind, "")
    skips = len(case.overrides.skipped) + 1
    if plan.actions == (Action.SKIP,) and skips > _SKIPS_THAT_MAY_BE_CHANCE:
        helper = ". `guard.watch` would name the samples" if case.goes_forward else ""
        return f"look at the batches of the skipped steps, of which there are {skips} now{helper}"
    if plan.actions == (Action.SKIP,) and case.goes_forward and case.incident.phase is Phase.BACKWARD:
        return _AFTER_A_NAN_GRADIENT
    return next((text for action, text in _AFTER_A_REMEDY.items() if action in plan.actions), _NOTHING)
