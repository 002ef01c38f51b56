"""A model that is trained in evaluation mode."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from guard.records import Incident, Kind, Settings
from guard_agents.audits.audit import Audit
from guard_agents.audits.finding import finding
from guard_agents.audits.taps import Taps
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.step.runner import StepResult

_UPDATES = 10


class EvalMode(Audit):
    """Only a whole model counts, as its own optimizer steps: single layers are frozen so on purpose."""

    is_continuous = True

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._trained_by: dict[int, list[tuple[str, nn.Module]]] = {}
        self._updates: dict[str, int] = {}
        """In evaluation mode, since each model was last trained in training mode."""
        self._have_switched: set[str] = set()
        self._suspects: set[str] = set()
        self._ran_in_training_mode: set[str] = set()
        """In the current step, if its forward passes are sampled."""
        self._switch_within_step: set[str] = set()
        """Their mode at an update says nothing of the forward pass before it."""

    def open(self, step: int, settings: Settings) -> list[Incident]:
        watched = self._watched
        for optimizer in watched.optimizers.values():
            owners = {watched.key_of[id(each)].partition("/")[0] + "/" for each in parameters_of(optimizer)}
            self._trained_by[id(optimizer)] = [
                (key, watched.modules[key]) for key in owners & watched.modules.keys()
            ]
        return []

    def listen(self, taps: Taps) -> None:
        taps.on_models(self._note_forward_pass)

    def _note_forward_pass(self, args: tuple[Any, ...], *_: Any) -> None:
        for name, model in self._watched.models.items():
            if model is args[0] and self._watched.modules.get(f"{name}/", model).training:
                self._ran_in_training_mode.add(f"{name}/")

    def before_update(self, optimizer: Optimizer) -> None:
        for key, model in self._trained_by.get(id(optimizer), ()):
            if key in self._ran_in_training_mode and not model.training:
                self._switch_within_step.add(key)
            if key in self._switch_within_step:
                continue
            # A script that trains one member of an ensemble switches only that one.
            is_training = any(module.training for module in model.modules())
            updates = self._updates[key] = 0 if is_training else self._updates.get(key, 0) + 1
            if not updates:
                self._have_switched.add(key)
            elif updates == _UPDATES:
                self._suspects.add(key)

    def after_step(self, result: StepResult) -> list[Incident]:
        self._ran_in_training_mode.clear()
        found = []
        while self._suspects:
            found += self._finding(self._suspects.pop(), result.context.index)
        return found

    def _finding(self, root: str, step: int) -> list[Incident]:
        watched, has_switched = self._watched, root in self._have_switched
        sizes = [(each.numel(), each.requires_grad) for each in watched.modules[root].parameters()]
        if not has_switched and sum(size if is_trained else -size for size, is_trained in sizes) <= 0:
            return []  # a head or an adapter on a frozen model
        idle = [
            key
            for key, module in watched.modules.items()
            if key.startswith(root) and not module.training and self._would_differ(key, has_switched)
        ]
        text = (
            f"the model was in eval mode at {_UPDATES} updates in a row, which turns off dropout or "
            "freezes batch statistics in {}"
        )
        advice = (
            "Call `model.train()` after each evaluation"
            if has_switched
            else "Call `model.train()` before training: a model that was just loaded may be in eval mode"
        )
        return finding(watched, step, Kind.EVAL_MODE, idle, text, advice)

    def _would_differ(self, key: str, has_switched: bool) -> bool:
        module = self._watched.modules[key]
        if getattr(module, "track_running_stats", False):
            is_trained = all(each.requires_grad for each in module.parameters())
            # Statistics that were learnt elsewhere may be meant to stay.
            return is_trained and (has_switched or not getattr(module, "num_batches_tracked", 0))
        rate = next((vars(module)[name] for name in ("p", "drop_prob", "dropout") if name in vars(module)), 0)
        drops = "dropout" in vars(module) or any(
            word in type(module).__name__ for word in ("Drop", "Stochastic")
        )
        around = self._watched.owner(key) or module
        return (
            drops
            and isinstance(rate, float)
            and rate > 0
            and any(p.requires_grad for p in around.parameters())
        )
