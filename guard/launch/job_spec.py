"""Describes a job to the launcher and to Ray Train, and how Ray Train can fail it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from guard.launch.messages import Output
from guard.launch.placement import Demand


@dataclass(frozen=True)
class TrainJob:
    """What Ray Train is given."""

    work: Any
    """Ray's reference to what each worker calls with the `Mailbox`. Only the workers import what it needs."""
    scaling_options: Mapping[str, Any]
    """The arguments of `ScalingConfig`. The number of workers is fixed at each start."""
    run_options: Mapping[str, Any]
    """The arguments of `RunConfig`."""
    trainer_options: Mapping[str, Any] = field(default_factory=dict)
    """The trainer's further arguments, such as `datasets`."""
    data_context: Any = None
    """The user's settings for Ray Data."""

    @property
    def reads_data(self) -> bool:
        return bool(self.trainer_options.get("datasets"))


@dataclass(frozen=True)
class JobSpec:
    """What the launcher is to run, and how."""

    train_job: TrainJob
    demand: Demand
    is_private: bool
    """The Ray is the launcher's own."""
    reusable: bool = False
    """A worker can make another attempt."""
    on_output: Callable[[Output], None] = lambda _: None


@dataclass(frozen=True)
class FitFailed:
    """Ray Train gave a group of workers up."""

    reason: str
    failed_ranks: tuple[int, ...] = ()
    is_controller_dead: bool = False
