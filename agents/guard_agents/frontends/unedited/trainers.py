"""Attaches the guard to a Hugging Face or Lightning `Trainer` that an unedited script trains with."""

from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

from guard_agents.frontends.unedited import hooks

if TYPE_CHECKING:
    from guard.config import GuardConfig

_ATTACHED = "_guard_attached"


def install_huggingface(module: ModuleType) -> None:
    hooks.wrap(module.Trainer, "train", partial(_train, "_inner_training_loop"))


def install_lightning(module: ModuleType) -> None:
    """The whole run is left to the trainer, since its tuner diverges on purpose before the fit."""

    def run(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        is_fit = trainer.state.fn == "fit"
        return (partial(_train, "_run_stage", original) if is_fit else original)(trainer, *args, **kwargs)

    hooks.wrap(module.Trainer, "_run", run)


def _train(method: str, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """`method` is the one that attaching replaces. A refused trainer counts as a hand-written loop."""
    script = hooks.current_script()
    if script is None or not script.is_active or not _attach(script, trainer, method):
        return original(trainer, *args, **kwargs)
    with script.left_alone():
        return original(trainer, *args, **kwargs)


def _attach(script: Any, trainer: Any, method: str) -> bool:
    from guard.endings import Halted
    from guard.errors import GuardError
    from guard_agents.frontends.attach import attach_run
    from guard_agents.frontends.trainers.attached_run import AttachedRun
    from guard_agents.frontends.unedited import coverage, notices

    if _ATTACHED in vars(trainer):
        return bool(vars(trainer)[_ATTACHED])
    vars(trainer)[_ATTACHED], plain, kind = False, getattr(trainer, method), type(trainer).__name__

    def announce(name: str, config: "GuardConfig") -> None:
        notices.announce(coverage.of_a_trainer(kind, name, config))

    def take_over(reason: str) -> None:
        script.is_left_to_a_trainer = False
        notices.say(f"{reason}, so from its second update it is guarded as a hand-written loop")

    try:
        attach_run(trainer, AttachedRun(None, None, None, script.assignment, announce, take_over))
    except Exception as error:
        notices.say(f"cannot attach to the {kind} ({error}), so it is guarded as a hand-written loop")
        return False
    guarded = getattr(trainer, method)

    def guarded_if_possible(*args: Any, **kwargs: Any) -> Any:
        updates = script.updates_seen
        try:
            return guarded(*args, **kwargs)
        except GuardError as error:
            if isinstance(error, Halted) or script.updates_seen != updates:
                raise
            notices.leave_unguarded(f"the {kind}", error)
        vars(trainer)[method] = plain
        return plain(*args, **kwargs)

    vars(trainer).update({method: wraps(guarded)(guarded_if_possible), _ATTACHED: True})
    return True
