"""The first lines of a guarded script: what was found, what the guard will do in this job, and what not."""

from guard.config import GuardConfig
from guard.text.messages import labelled
from guard_agents.model.stand_in import BackwardStandIn, StandIn
from guard_agents.model.watched import Watched
from guard_agents.torch_internals.compiler import has_compiled_code

_OBSERVING = "observe. Faults are reported, and nothing is changed."
_HALTING = "halt. A NaN update or a divergence ends the run."
_SEARCHING = "repair, in a hyperparameter search. Bad batches are skipped; the rest is only reported."


def of_a_loop(found: str, name: str, config: GuardConfig, watched: Watched) -> str:
    """Return the lines for a loop that the script or its library runs itself."""
    if restriction := _restriction(config):
        return _lines(found, name, restriction)
    has_rate = any(adapter.has_rate() for adapter in watched.adapters)
    remedy = "is rolled back, at a lower learning rate" if has_rate else "ends the run"
    limits = ["a rollback does not rewind the data"]
    if any(isinstance(optimizer, StandIn) for optimizer in watched.optimizers.values()):
        limits.append("no change of precision")
    if not all(adapter.has_rate() for adapter in watched.adapters):
        limits.append("an optimizer has no learning rate to lower")
    if len(watched.optimizers) > 1 and config.on_loss_rise is None:
        limits.append("a GAN's rising loss is only recorded")
    if any(isinstance(optimizer, BackwardStandIn) for optimizer in watched.optimizers.values()):
        limits.append("a NaN that appears only in the gradients needs a rollback")
    if has_compiled_code():
        limits.append("no NaN tracing in compiled code")
    return _lines(found, name, _repairing(remedy, config), f"{'; '.join(limits)}.")


def of_a_trainer(kind: str, name: str, config: GuardConfig) -> str:
    """Return the lines for a trainer, whose steps the guard can run again."""
    mode = _restriction(config) or _repairing("is rolled back, with its data", config)
    return _lines(f"the {kind}", name, mode)


def _repairing(remedy: str, config: GuardConfig) -> str:
    if config.on_loss_rise == "warn":
        remedy = "is only reported"
    return f"repair. A NaN or inf update is skipped; a divergence {remedy}."


def _restriction(config: GuardConfig) -> str | None:
    if config.mode == "observe":
        return _OBSERVING
    if config.mode == "halt":
        return _HALTING
    return _SEARCHING if config.search else None


def _lines(found: str, name: str, mode: str, limits: str = "") -> str:
    return labelled(f"guarding {found} as run {name}.", {"Mode": mode, "Limits": limits})
