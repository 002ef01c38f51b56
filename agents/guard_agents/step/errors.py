"""Which exceptions of a step may be faults of the training, and not bugs in the script."""

import re

from guard.causes import CAUSES
from guard.records import Kind
from guard_agents.step.context import Symptom


def cause_of(error: Exception) -> str | None:
    return next(
        (name for name, cause in CAUSES.items() if cause.error and re.search(cause.error, str(error))), None
    )


def may_be_explained(error: Exception) -> bool:
    is_about_values = isinstance(error, AssertionError | FloatingPointError | OverflowError)
    return is_about_values or cause_of(error) is not None


def quoted(error: BaseException) -> str:
    """For a message."""
    text = str(error).strip().partition("\n")[0][:160].rstrip(".")
    return f"{type(error).__name__}: {text}"


def symptom_of(error: Exception) -> Symptom:
    return Symptom(Kind.STEP_ERROR, None, f"the step raised {quoted(error)}")
