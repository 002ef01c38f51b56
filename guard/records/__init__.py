"""The values that agents, the coordinator and the policy exchange. All are immutable and torch-free."""

from guard.records.base import Record
from guard.records.directives import Command, Directive, Overrides, Remedy, Settings
from guard.records.faults import Comparison, Evidence, Experiment, Fault, Lap, RateTrial, Trial, Update
from guard.records.incidents import Action, Incident, Kind, Phase
from guard.records.progress import (
    Activity,
    CheckpointReport,
    CheckpointState,
    Motion,
    Outcome,
    Pulse,
    Step,
    StepReport,
    Wait,
    Worker,
)

__all__ = [
    "Action",
    "Activity",
    "CheckpointReport",
    "CheckpointState",
    "Command",
    "Comparison",
    "Directive",
    "Evidence",
    "Experiment",
    "Fault",
    "Incident",
    "Kind",
    "Lap",
    "Motion",
    "Outcome",
    "Overrides",
    "Phase",
    "Pulse",
    "RateTrial",
    "Record",
    "Remedy",
    "Settings",
    "Step",
    "StepReport",
    "Trial",
    "Update",
    "Wait",
    "Worker",
]
