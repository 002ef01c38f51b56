"""`guard demo`: shows the guard at work."""

import shlex
from typing import Annotated

import typer
from rich.console import Console


def demo(dir: Annotated[str, typer.Option(help="The folder that holds runs.")] = "runs") -> None:
    """Train a small GPT through four faults on two Ray workers, with the guard and without."""
    from guard.demo.terminal import run_demo

    console = Console(highlight=False)
    try:
        prefix = run_demo(dir, console)
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    command = shlex.join(["guard", "report", "--dir", dir, "--name", f"{prefix}-divergence"])
    console.print(f"For a page with the curves and the evidence:\n  {command}", markup=False, soft_wrap=True)
