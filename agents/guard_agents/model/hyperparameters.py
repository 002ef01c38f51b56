"""Keeps a resume from silently overriding a setting that the user has since changed in the script."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from guard.errors import UsageError
from guard.text.messages import compose
from guard_agents.model.watched import Watched

_LONGEST_LIST = 64
Values = dict[str, Any]


class Edit(NamedTuple):
    """A setting that the script gives another value than when the checkpoint's run began."""

    label: str
    old: Any
    new: Any
    is_used: bool


class Hyperparameters:
    """The plain values of the optimizers' groups, and of schedulers and the like, as the script set them."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._scripted = self._in_force = self._read()
        self.edits: list[Edit] = []
        """As of the last load."""

    @property
    def has_new_rate(self) -> bool:
        """Whether the last load has left a learning rate in force that the script has changed."""
        return any(edit.is_used and edit.label.endswith(".lr") for edit in self.edits)

    def forget(self) -> None:
        """Compare no value, in this start or in one that resumes from it."""
        self._scripted = self._in_force = {}

    def state_dict(self) -> Values:
        return dict(self._in_force)

    def load_state_dict(self, saved: Values) -> None:
        """Call it after the objects are restored.

        A group's new value is used where the run had left the old one alone. What a schedule drives cannot be
        changed half-way without guessing at the user's intent, so it goes on as it was.
        """
        self._in_force, self.edits = dict(self._scripted), []
        changed = [label for label, new in self._scripted.items() if saved.get(label, new) != new]
        restored, groups = (self._read(), self._groups()) if changed else ({}, {})
        for label in changed:
            old, new, (owner, _, name) = saved[label], self._scripted[label], label.rpartition(".")
            group, is_constant = groups.get(owner), restored.get(label) == old
            is_scheduled = group is not None and "initial_lr" in group
            if restored.get(label) == new or (group is None and not is_constant):
                continue  # a counter, which the script has loaded from a checkpoint of its own
            if group is not None and is_constant and not (is_scheduled and name.endswith("lr")):
                _assign(group, name, new)
                self.edits.append(Edit(label, old, new, is_used=True))
            elif not (is_scheduled and name == "lr"):  # `initial_lr` stands for it
                self._in_force[label] = old
                self.edits.append(Edit(label, old, new, is_used=False))

    def _groups(self) -> dict[str, dict[str, Any]]:
        return {
            f"{name}.param_groups[{place}]": group
            for name, optimizer in self._watched.optimizers.items()
            for place, group in enumerate(optimizer.param_groups)
        }

    def _read(self) -> Values:
        objects = {**self._watched.scalers, **self._watched.others}
        owners = {**self._groups(), **{name: _state_of(name, thing) for name, thing in objects.items()}}
        return {
            f"{owner}.{name}": plain
            for owner, values in owners.items()
            for name, value in (values.items() if isinstance(values, Mapping) else ())
            if not str(name).startswith(("_", "param")) and (plain := _plain(name, value)) is not None
        }


def describe(edits: list[Edit]) -> str:
    """For an incident."""
    used, kept = (
        ", ".join(f"`{each.label}` from {each.old} to {each.new}" for each in edits if each.is_used is side)
        for side in (True, False)
    )
    sentences = [f"the script has changed {used}, and the run goes on with the new value"] if used else []
    advice = "nothing, if that change is intended"
    if kept:
        sentences.append(
            f"the script has changed {kept}, but the run goes on with the old value, which its schedule "
            "depends on"
        )
        advice = "scale the learning rate with `guard set --lr-factor`, or load the checkpoint into a new run"
    return compose("; ".join(sentences), advice=advice) if sentences else ""


def _state_of(name: str, thing: Any) -> Any:
    """Return its state. The run reads none earlier, so this is where an object that has none is refused."""
    try:
        return thing.state_dict()
    except Exception as error:
        raise UsageError(
            f"cannot watch {name!r}: its state_dict() raises {error!r}, so no step could be undone or "
            "resumed. Mend that method, or run the script under `guard exec` with no call of the guard"
        ) from error


def _plain(name: Any, value: Any) -> Any:
    """None for all but a number, a word or a short list of them."""
    if str(name).endswith("lr") and hasattr(value, "item"):  # a compiled step has its rate in a tensor
        value = value.item()
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST:
        items = [_plain(None, item) for item in value]
        return None if None in items or not items else items
    return value if type(value) in (int, float, bool, str) and value == value else None


def _assign(group: dict[str, Any], name: str, value: Any) -> None:
    if hasattr(group[name], "fill_"):
        group[name].fill_(value)
    else:
        group[name] = type(group[name])(value) if isinstance(value, list) else value
