"""Tells the steps that a run kept from those that a rollback threw away."""

from collections import defaultdict
from collections.abc import Sequence

from guard.records import Overrides, Record, StepReport


class Branch(Record):
    """A line of training, as columns in the order of `step`."""

    abandoned: bool
    step: tuple[int, ...]
    loss: tuple[float, ...]
    grad_norm: tuple[float | None, ...]
    lr: tuple[float | None, ...]


def branches_of(steps: Sequence[StepReport], overrides: Overrides) -> tuple[Branch, ...]:
    """List the branch that lives, if it has a step, then one for each rollback that discarded some."""
    rollbacks = [
        (number, each.from_step) for number, each in enumerate(overrides.remedies) if each.rolled_back
    ]
    kept: dict[int, StepReport] = {}
    discarded: defaultdict[int, dict[int, StepReport]] = defaultdict(dict)
    for report in sorted(steps, key=lambda report: report.revision):  # a step trained again replaces itself
        undone_by = next(
            (number for number, start in rollbacks if number >= report.revision and start <= report.step),
            None,
        )
        (kept if undone_by is None else discarded[undone_by])[report.step] = report
    living = [_branch(kept, abandoned=False)] if kept else []
    return (*living, *(_branch(discarded[number], abandoned=True) for number in sorted(discarded)))


def _branch(by_step: dict[int, StepReport], *, abandoned: bool) -> Branch:
    reports = [by_step[step] for step in sorted(by_step)]
    return Branch(
        abandoned=abandoned,
        step=tuple(report.step for report in reports),
        loss=tuple(report.loss for report in reports),
        grad_norm=tuple(report.grad_norm for report in reports),
        lr=tuple(report.lr for report in reports),
    )
