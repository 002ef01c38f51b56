"""The options by which operators' commands name a run."""

from typing import Annotated

import typer

Dir = Annotated[
    str | None, typer.Option("--dir", help="The folder or URL that holds the runs.", show_default="runs")
]
Name = Annotated[str, typer.Option("--name", help="The run's name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Timeout = Annotated[
    float, typer.Option("--timeout", min=0, help="Seconds to wait for the order to take effect.")
]

DEFAULT_TIMEOUT = 60.0
