"""What a check says about a checkpoint."""

from enum import StrEnum

from guard.records import Record


class Severity(StrEnum):
    ERROR = "error"
    """The checkpoint is unhealthy."""
    WARNING = "warning"
    INFO = "info"


class Finding(Record):
    """One thing that a check has to say."""

    severity: Severity
    code: str
    message: str
    tensor: str | None = None

    def __str__(self) -> str:
        return self.message if self.tensor is None else f"{self.tensor}: {self.message}"


def error(code: str, message: str, tensor: str | None = None) -> Finding:
    return Finding(severity=Severity.ERROR, code=code, message=message, tensor=tensor)


def warning(code: str, message: str, tensor: str | None = None) -> Finding:
    return Finding(severity=Severity.WARNING, code=code, message=message, tensor=tensor)


def info(code: str, message: str, tensor: str | None = None) -> Finding:
    return Finding(severity=Severity.INFO, code=code, message=message, tensor=tensor)


class Inspection(Record):
    """The findings for one checkpoint."""

    path: str
    format: str | None = None
    tensors: int = 0
    size: int = 0
    """Of the tensors, in bytes."""
    is_side_file: bool = False
    """It could be read, and holds no model: a scheduler's state, say."""
    findings: tuple[Finding, ...] = ()

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is Severity.ERROR]

    @property
    def healthy(self) -> bool:
        return not self.errors


def some(names: list[str], most: int = 4) -> str:
    """A list that stays short in a message."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
