import math
from typing import Annotated, Any

import typer

from guard.cli.run_options import DEFAULT_TIMEOUT, AsJson, Dir, Name, Timeout
from guard.errors import UsageError


def _pruning(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel="Pruning (merged over the schedule in force)")


def set_(
    name: Name,
    dir: Dir = None,
    lr_factor: Annotated[
        float | None, typer.Option(help="Multiplies your learning rate, in place of any earlier factor.")
    ] = None,
    precision: Annotated[
        str | None, typer.Option(metavar="fp16|bf16|fp32", help="Of the whole step.")
    ] = None,
    initial_sparsity: Annotated[float | None, _pruning("The share removed at the begin step.")] = None,
    final_sparsity: Annotated[float | None, _pruning("The share removed from the end step on.")] = None,
    begin_step: Annotated[int | None, _pruning("The first step that is pruned.")] = None,
    end_step: Annotated[int | None, _pruning("The step that reaches the final sparsity.")] = None,
    frequency: Annotated[int | None, _pruning("Steps between mask updates.")] = None,
    include: Annotated[list[str] | None, _pruning("A pattern of what to prune. Repeat it for more.")] = None,
    exclude: Annotated[
        list[str] | None, _pruning("A pattern of what to leave dense. Repeat it for more.")
    ] = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: AsJson = False,
) -> None:
    """Change a live run's learning-rate factor, precision or pruning schedule."""
    from guard.cli.operator import LiveRun
    from guard.config import load_config
    from guard.records import Command

    options = {
        "initial_sparsity": initial_sparsity,
        "final_sparsity": final_sparsity,
        "begin_step": begin_step,
        "end_step": end_step,
        "frequency": frequency,
        "include": include or None,
        "exclude": exclude or None,
    }
    pruning = {key: value for key, value in options.items() if value is not None}
    if lr_factor is None and precision is None and not pruning:
        raise UsageError("nothing to set: give --lr-factor, --precision or a pruning option")
    if lr_factor is not None and not 0 < lr_factor < math.inf:
        raise UsageError(f"--lr-factor must be a positive number, not {lr_factor}")
    command = Command(
        verb="set", lr_factor=lr_factor, precision=load_config({"precision": precision}).precision
    )
    run = LiveRun(dir, name)
    if pruning:
        if run.status.pruning is None and final_sparsity is None:
            raise UsageError(f"the run {name!r} has no pruning schedule: start one with --final-sparsity")
        command = command.replace(
            pruning=load_config({"pruning": run.status.pruning}, {"pruning": pruning}).pruning
        )
    run.order(command, timeout, as_json)
