"""What the launcher and its workers say to each other.

A worker says `Ready` and is told to `Start`. It sends `Output` until it has `Ended`. After `Clear` it is
`Ready` again.
"""

from dataclasses import dataclass
from typing import Any

from guard.assignment import Assignment
from guard.launch.endings import Ending


@dataclass(frozen=True)
class Ready:
    rank: int
    node_id: str
    node_rank: int
    actor: Any
    store: tuple[str, int] | None
    """From rank 0: where the next attempt's ranks meet."""


@dataclass(frozen=True)
class Output:
    rank: int
    is_stderr: bool
    lines: bytes


@dataclass(frozen=True)
class Ended:
    ending: Ending


@dataclass(frozen=True)
class ControllerUp:
    actor: Any


@dataclass(frozen=True, repr=False)  # the variables hold the coordinator's token
class Start:
    assignment: Assignment
    variables: dict[str, str]
    store: tuple[str, int]
    hosts: tuple[str, ...]
    """By rank."""
    node_count: int


@dataclass(frozen=True)
class Signal:
    number: int


@dataclass(frozen=True)
class Clear:
    """Kill what is left of the attempt."""


@dataclass(frozen=True)
class Leave:
    """The job is over."""


Event = Ready | Output | Ended | ControllerUp
Order = Start | Signal | Clear | Leave
