"""The first lines of a guarded script: what was found, what is covered in this job, and what is not."""

from guard.config import GuardConfig
from guard_agents.model.stand_in import BackwardStandIn, StandIn
from guard_agents.model.watched import Watched
from guard_agents.torch_internals.compiler import has_compiled_code

_OBSERVING = "Only observing: nothing is changed, and the last lines say what the guard would have done."
_HALTING = "Covered: a NaN update or a divergence halts the run, with sound weights."
_SEARCHING = "Covered: bad batches are skipped. This is a trial of a search, so the rest is only reported."


def of_a_loop(found: str, name: str, config: GuardConfig, watched: Watched) -> str:
    """Return the lines for a loop that the script or its library runs itself."""
    has_rate = any(adapter.has_rate() for adapter in watched.adapters)
    remedy = "is rolled back with a lower learning rate" if has_rate else "halts the run with sound weights"
    covered = (
        f"Covered: NaN and inf updates are skipped, a divergence {remedy}, "
        "and the script's checkpoints are kept sound."
    )
    gaps = ["a rollback does not take the data back"]
    if any(isinstance(optimizer, StandIn) for optimizer in watched.optimizers.values()):
        gaps.append("the precision is never changed")
    if not all(adapter.has_rate() for adapter in watched.adapters):
        gaps.append("an optimizer has no learning rate that could be lowered")
    if len(watched.optimizers) > 1 and config.on_loss_rise is None:
        gaps.append("if the optimizers serve different losses, as in a GAN, a rising loss is only recorded")
    if any(isinstance(optimizer, BackwardStandIn) for optimizer in watched.optimizers.values()):
        gaps.append("a NaN gradient of a finite loss costs a rollback")
    if has_compiled_code():
        gaps.append("a NaN is not traced to its line in compiled code")
    return _lines(found, name, _restriction(config) or f"{covered}\n  Not covered: {'; '.join(gaps)}.")


def of_a_trainer(kind: str, name: str, config: GuardConfig) -> str:
    """Return the lines for a trainer, whose steps the guard can run again."""
    covered = "Covered: every remedy, with the data going back in a rollback, and an exact resume."
    return _lines(f"the {kind}", name, _restriction(config) or covered)


def _restriction(config: GuardConfig) -> str | None:
    if config.mode == "observe":
        return _OBSERVING
    if config.mode == "halt":
        return _HALTING
    return _SEARCHING if config.search else None


def _lines(found: str, name: str, coverage: str) -> str:
    return f"guarding {found} as run {name}.\n  {coverage}"
