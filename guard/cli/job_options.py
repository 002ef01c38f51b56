"""What the commands that start a job share."""

import logging
from typing import Annotated

import typer

JobName = Annotated[str | None, typer.Option("--name", help="The run's name. The same name resumes a run.")]
JobDir = Annotated[str | None, typer.Option("--dir", help="The folder or URL that holds runs.")]
ConfigFile = Annotated[
    str | None, typer.Option("--config", help="A YAML, JSON or TOML file, merged over the script's.")
]


def log_to_stderr() -> logging.Logger:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("guard: %(message)s"))
    logger = logging.getLogger("guard")
    logger.addHandler(handler)
    return logger
