"""`guard.load`: reads and judges everything first, and only then changes the model."""

import logging
import os

import torch

from guard.errors import CheckpointError, UsageError
from guard_agents.loading.apply import apply_load
from guard_agents.loading.contents import CheckpointContents
from guard_agents.loading.conversion import Conversion
from guard_agents.loading.folders import resolve
from guard_agents.loading.formats.detect import open_checkpoint
from guard_agents.loading.formats.files import parsing
from guard_agents.loading.formats.source import OpenCheckpoint
from guard_agents.loading.live_model import LiveModel
from guard_agents.loading.optimizer_matching import OptimizerMatcher
from guard_agents.loading.optimizer_state import plan_optimizer_state
from guard_agents.loading.report import LoadReport
from guard_agents.loading.resizing import ResizePlan
from guard_agents.loading.selection import select

logger = logging.getLogger(__name__)


def load(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    part: str | None = None,
) -> LoadReport:
    """Load any checkpoint, all or nothing: after a CheckpointError the model and optimizer are as they were.

    Given a run or another folder of checkpoints, it takes the one that the run ended in, or else the newest
    healthy one. `part` chooses among several sets of weights that fit the model, such as "ema", or among the
    model's PEFT adapters.
    """
    target = LiveModel(model)
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise UsageError(f"expected an optimizer, not {type(optimizer).__name__}")
    place, warnings = resolve(path)
    report = LoadReport(str(place), warnings=warnings)
    try:
        with open_checkpoint(place) as source, parsing(place.name):
            _load(source, target, optimizer, part, report)
    except CheckpointError as error:
        raise type(error)(f"cannot load {place}: {error}") from error.__cause__
    for warning in report.warnings:
        logger.warning("%s: %s", place, warning)
    return report


def _load(
    source: OpenCheckpoint,
    target: LiveModel,
    optimizer: torch.optim.Optimizer | None,
    part: str | None,
    report: LoadReport,
) -> None:
    report.format = source.format
    report.warnings += source.require_loadable()
    contents = CheckpointContents.of(source.tree_for(target.state))
    selection = select(source, contents, target, part, report)
    conversion = Conversion(selection, target, source.masks.get(selection.part, {}), report)
    resize_plan = ResizePlan(target, conversion.values)
    report.adapted += resize_plan.notes
    report.warnings += resize_plan.doubts()
    report.masks = conversion.masks
    optimizer_state = None
    if optimizer is not None:
        matcher = OptimizerMatcher(selection, target, optimizer, source.ordered)
        parameters = {saved: target.state[key] for saved, key in conversion.origins.items()}
        names = {id(value): key for key, value in target.state.items()}
        optimizer_state = plan_optimizer_state(
            contents.optimizers, matcher, parameters, names, optimizer, report
        )
    source.verify_rest()
    apply_load(target, conversion, resize_plan, optimizer, optimizer_state)
