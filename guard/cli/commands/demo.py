"""`guard demo`: shows the guard at work."""

import shlex
import sys
from typing import Annotated

import typer


def demo(dir: Annotated[str, typer.Option(help="The folder that holds runs.")] = "runs") -> None:
    """Train a small GPT through faults, with the guard and without: under `guard exec`, and on Ray."""
    from rich.console import Console

    from guard.demo.terminal import run_demo
    from guard.runs.run_folder import RunFolder

    console = Console(highlight=False)
    try:
        prefix = run_demo(dir, console)
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    # `make demo` runs from a virtual environment that is not on the user's PATH, and maybe in another folder.
    folder = RunFolder(dir, f"{prefix}-high-rate")
    runs = folder.url.removesuffix(f"/{folder.name}") or "/"
    command = shlex.join([sys.executable, "-m", "guard", "report", "--dir", runs, "--name", folder.name])
    console.print(f"For a page with the curves and the evidence:\n  {command}", markup=False, soft_wrap=True)
