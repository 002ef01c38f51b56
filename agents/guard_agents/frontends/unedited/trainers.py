"""Attaches the guard to a Hugging Face or Lightning `Trainer` that an unedited script trains with."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from guard_agents.frontends.unedited import hooks

if TYPE_CHECKING:
    from guard.config import GuardConfig
    from guard_agents.frontends.trainers.adapter import Adapter

_ATTACHED = "_guard_attached"


def install_huggingface(module: ModuleType) -> None:
    hooks.wrap(module.Trainer, "train", _train)


def install_lightning(module: ModuleType) -> None:
    """The whole run is left to the trainer, since its tuner diverges on purpose before the fit."""

    def run(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        is_fit = trainer.state.fn == "fit"
        return (partial(_train, original) if is_fit else original)(trainer, *args, **kwargs)

    hooks.wrap(module.Trainer, "_run", run)


def _train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """A refused trainer counts as a hand-written loop."""
    script = hooks.current_script()
    if script is None or not script.is_active or not _attach(script, trainer):
        return original(trainer, *args, **kwargs)
    with script.left_alone():
        return original(trainer, *args, **kwargs)


def _attach(script: Any, trainer: Any) -> bool:
    from guard.errors import RunTaken
    from guard_agents.frontends.attach import attach_run
    from guard_agents.frontends.trainers.attached_run import AttachedRun
    from guard_agents.frontends.unedited import coverage, notices

    if _ATTACHED in vars(trainer):
        return bool(vars(trainer)[_ATTACHED])
    vars(trainer)[_ATTACHED] = False
    kind = type(trainer).__name__

    def announce(name: str, config: "GuardConfig") -> None:
        notices.announce(coverage.of_a_trainer(kind, name, config))

    def take_over(reason: str) -> None:
        script.is_left_to_a_trainer = False
        notices.say(f"{reason}, so from its second update it is guarded as a hand-written loop")

    def may_go_on(error: Exception, adapter: "Adapter") -> bool:
        start = f"from step {adapter.global_step}"
        if isinstance(error, RunTaken) and not adapter.has_own_resume:
            notices.say(
                f"the {kind} is not started {start}, since it could overwrite its run's outputs: {error}"
            )
            return False
        notices.leave_unguarded(f"{start} the {kind}", error)
        return True

    try:
        attach_run(trainer, AttachedRun(None, None, None, script.assignment, announce, take_over, may_go_on))
    except Exception as error:
        notices.say(f"cannot attach to the {kind} ({error}), so it is guarded as a hand-written loop")
        return False
    vars(trainer)[_ATTACHED] = True
    return True
