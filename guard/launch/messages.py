"""What the launcher and its workers say to each other.

A worker says `Ready` and is told to `Start`. It sends `Output` until it has `Exited`. After `Reset` it is
`Ready` again.
"""

from dataclasses import dataclass
from typing import Any

from guard.launch.exits import WorkerExit
from guard.runs.assignment import Assignment


@dataclass(frozen=True)
class Ready:
    """A worker waits for `Start`."""

    rank: int
    node_id: str
    node_rank: int
    gpus: tuple[str, ...]
    actor: Any
    placement_group: Any
    store: tuple[str, int] | None
    """From rank 0: where the next attempt's ranks meet."""
    python: str
    public_key: bytes
    """For the token in `Start`."""


@dataclass(frozen=True)
class Output:
    """Whole lines of a rank's stdout or stderr."""

    rank: int
    is_stderr: bool
    lines: bytes


@dataclass(frozen=True)
class Exited:
    """A rank's attempt is over."""

    exit: WorkerExit


@dataclass(frozen=True)
class Unusable:
    """A worker failed outside the user's code, as when it cannot import what the job needs."""

    traceback: str


@dataclass(frozen=True)
class Ending:
    """Ray Train is about to end all workers, and waits for `Release`."""


@dataclass(frozen=True)
class Start:
    """Begin an attempt."""

    assignment: Assignment
    variables: dict[str, str]
    store: tuple[str, int]
    hosts: tuple[str, ...]
    """By rank."""
    gpus: tuple[tuple[str, ...], ...]
    """By rank: the ids that Ray gave it on its node."""
    node_count: int
    has_services: bool
    """Whether the launcher runs its service on each node."""
    sealed_tokens: tuple[bytes, ...]
    """By rank: the coordinator's token, which is left out of `variables`. Empty if there is none."""


@dataclass(frozen=True)
class Signal:
    """Pass this signal on to the training code."""

    number: int


@dataclass(frozen=True)
class Reset:
    """Kill what is left of the attempt."""


@dataclass(frozen=True)
class Release:
    """The survivors have saved what they could."""


@dataclass(frozen=True)
class Shutdown:
    """The job is over."""


Event = Ready | Output | Exited | Unusable | Ending
Order = Start | Signal | Reset | Release | Shutdown
