"""What an audit reports."""

from collections.abc import Sequence

from guard.records import Incident, Kind
from guard_agents.model.watched import Watched


def finding(
    watched: Watched, step: int, kind: Kind, keys: Sequence[str], text: str, advice: str
) -> list[Incident]:
    """One warning for all these tensors, or none if there are none. `text` has a `{}` for their names."""
    if not keys:
        return []
    names = ", ".join(map(watched.label, keys[:3])) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
    message = f"{text.format(names)}. {advice}."
    return [Incident(step=step, kind=kind, message=message, where=watched.where(keys[0]))]
