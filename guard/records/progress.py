"""What a running job says about itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from time import time as now

from pydantic import Field

from guard.records.base import Record


@dataclass(frozen=True, slots=True)
class Step:
    """An accepted step."""

    index: int
    """The position in the data stream, from 0. A skip leaves a gap and a rollback goes back."""
    epoch: int
    """The epoch, counted from 0."""
    loss: float
    """The loss, as the mean over all ranks."""
    metrics: Mapping[str, float]
    """The other scalars that the step function returned on this rank."""


@dataclass(frozen=True, slots=True)
class StepReport:
    """Rank 0's account of an accepted step. A plain dataclass, because one is made on every step."""

    step: int
    revision: int
    """Of the overrides. With `step`, it tells an abandoned branch from the one that lives."""
    time: float
    seconds: float
    guard_seconds: float
    """The part of `seconds` that the guard's own work took."""
    loss: float
    grad_norm: float | None = None
    lr: float | None = None
    """With the guard's factor applied."""
    loss_scale: float | None = None
    sparsity: float | None = None
    updates: int | None = None
    """How many the weights have had, this one included. The stored series does not keep it."""


class CheckpointState(StrEnum):
    """How far a checkpoint is trusted: written, then verified, then healthy."""

    WRITTEN = "written"
    VERIFIED = "verified"
    HEALTHY = "healthy"
    REJECTED = "rejected"
    DELETED = "deleted"


class CheckpointReport(Record):
    """A checkpoint's latest state, as the coordinator is told it."""

    name: str
    step: int
    """The first step that it does not hold."""
    revision: int
    state: CheckpointState
    reason: str = ""
    size: int = 0
    seconds: float = 0.0
    """How long writing and verifying took."""
    time: float = Field(default_factory=now)
    """When it was written."""


class Worker(Record):
    """Who an agent is."""

    run: str
    run_id: str
    """Made when the run folder is. The same name with another id is another run."""
    job: str
    """One launch of the run. Restarted workers keep it."""
    attempt: int
    rank: int
    world_size: int
    host: str
    pid: int
    supervised: bool = False


class Activity(StrEnum):
    """What a rank is doing, which tells a hung rank from one that waits for it."""

    STARTING = "starting"
    FETCHING = "fetching"
    STEPPING = "stepping"
    AGREEING = "agreeing"
    """Waiting for the other ranks in the guard's own collective."""
    USER_CODE = "user_code"
    """In the body of the user's loop, or in `on_epoch_end`."""
    RECOVERING = "recovering"
    SAVING = "saving"


class Motion(StrEnum):
    """What a rank has been seen to do between two looks, during an activity that lasts long."""

    WORKING = "working"
    IDLE = "idle"
    ON_DEVICE = "on_device"
    """It stays in one call, and its GPU has unfinished work."""
    SPINNING = "spinning"
    """It stays in one native call that uses the CPU, with no sign of getting on."""


class Wait(StrEnum):
    """A kind of call in which a rank may wait."""

    BACKWARD = "backward"
    COLLECTIVE = "collective"
    """One that the script or its libraries call."""
    WRAPPER = "wrapper"
    """A collective that DDP or FSDP calls in the forward pass."""
    GUARD = "guard"
    """A collective of the guard's."""
    DEVICE = "device"
    LOADER = "loader"
    SAVE = "save"
    """The script is writing a checkpoint of its own."""


class Pulse(Record):
    """One rank's heartbeat."""

    step: int
    activity: Activity
    seconds: float
    """How long the rank has been at this activity."""
    steps_done: int = 0
    """By this process, repeats included."""
    collectives: int = 0
    """Started on the default process group. A stuck rank is behind those that wait for it."""
    compiling: bool = False
    own_seconds: float = 0.0
    """Recent time per step spent before waiting for others, which tells a straggler."""
    stack: str = ""
    """The training thread's Python stack, once an activity lasts suspiciously long."""
    steps_at_risk: int = 0
    """How many steps would be trained again if a worker died now."""
    device_behind: bool = False
    """Its accelerator has yet to end the rank's own backward pass, though the host is past it."""
    site: str = ""
    """The user's `file:line` in `stack`."""
    code: str = ""
    """The text of that line."""
    wait: Wait | None = None
    motion: Motion | None = None
    still_seconds: float = 0.0
    """How long it has been at that line with no sign of work."""
    debugging: bool = False


class Outcome(StrEnum):
    """How an agent's part in a job ended."""

    FINISHED = "finished"
    STOPPED = "stopped"
    HALTED = "halted"
    FAILED = "failed"
    RESTARTING = "restarting"
    PREEMPTED = "preempted"
