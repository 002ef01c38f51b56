"""Saves and restores a detector whose fields are numbers and flat lists of numbers."""

from collections.abc import Mapping
from typing import Any


class Stateful:
    def state_dict(self) -> dict[str, Any]:
        return {name: _copied(value) for name, value in vars(self).items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A field that is newer than the state takes its default."""
        defaults = vars(type(self)())
        vars(self).update({name: _copied(state.get(name, default)) for name, default in defaults.items()})


def _copied(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else value
