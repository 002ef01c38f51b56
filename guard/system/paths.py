"""Paths as users type them."""

import os
from pathlib import Path

from guard.errors import UsageError


def user_path(typed: str | os.PathLike[str]) -> Path:
    """The path with `~` expanded, or an error that says why no file can have that name."""
    text = os.fspath(typed)
    if "\0" in text:
        raise UsageError(f"the path {text!r} holds a NUL character")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        home = Path(text).parts[0]
        hint = f": did you mean ~/{text[1:]}?" if home != "~" else ""
        raise UsageError(f"cannot expand {text}, since {home} is no known user's home folder{hint}") from None


def user_path_or_url(typed: str) -> str:
    return str(user_path(typed)) if typed.startswith("~") else typed
