"""What an audit reports."""

import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import FrameType

import torch

import guard_agents
from guard.records import Incident, Kind
from guard.text.messages import NO_ACTION, compose
from guard_agents.model.watched import Watched

_TORCH = f"{Path(torch.__file__).parent}/"
_GUARD = f"{Path(guard_agents.__file__).parent}/"
_NOT_THE_USERS = (_TORCH, _GUARD, "<frozen")
_LISTENING = (_TORCH, f"{_GUARD}audits/", f"{_GUARD}comm/")


def finding(
    watched: Watched,
    step: int,
    kind: Kind,
    keys: Sequence[str],
    text: str,
    advice: str,
    source: str | None = None,
) -> list[Incident]:
    """One warning for all these tensors, or none if there are none. `text` has a `{}` for their names."""
    if not keys:
        return []
    names = ", ".join(map(watched.label, keys[:3])) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
    return [warning(step, kind, text.format(names), advice, source).replace(where=watched.where(keys[0]))]


def warning(step: int, kind: Kind, text: str, advice: str, source: str | None = None) -> Incident:
    """Return a warning that gives the evidence, the user's line if it is known, and the mend."""
    message = compose(text, where=source or "", action=NO_ACTION, advice=advice)
    return Incident(step=step, kind=kind, message=message, source=source)


def users_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """Return `file:line` for the first of these frames that is neither torch's nor the guard's."""
    own = (f"{Path(path).name}:{line}" for path, line in frames if not path.startswith(_NOT_THE_USERS))
    return next(own, None)


def calling_frame() -> FrameType | None:
    """Return the innermost running frame that is neither torch's nor the guard's."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame for frame in frames if not frame.f_code.co_filename.startswith(_NOT_THE_USERS)), None)


def is_called_by_the_guard() -> bool:
    """Tell, inside a listener, whether the call that it hears of is the guard's own."""
    paths = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((path for path in paths if not path.startswith(_LISTENING)), "").startswith(_GUARD)


def calling_line() -> str | None:
    """Return `file:line` for the user's code that is running."""
    frame = calling_frame()
    return None if frame is None else users_line([(frame.f_code.co_filename, frame.f_lineno)])
