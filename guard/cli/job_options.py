"""What the commands that start a job share."""

import logging
from enum import StrEnum
from typing import Annotated, Any

import typer

JobName = Annotated[
    str | None,
    typer.Option(
        "--name",
        help="The run's name. Use it again to resume. A loop with no edits loads its own checkpoint.",
    ),
]
JobDir = Annotated[
    str | None, typer.Option("--dir", help="The folder or URL that holds runs.", show_default="runs")
]
ConfigFile = Annotated[
    str | None,
    typer.Option("--config", metavar="FILE", help="A YAML, JSON or TOML file, merged over the script's."),
]


class Mode(StrEnum):
    """The values of the config key `mode`."""

    REPAIR = "repair"
    HALT = "halt"
    OBSERVE = "observe"


JobMode = Annotated[
    Mode | None,
    typer.Option(
        "--mode",
        metavar="|".join(Mode),
        case_sensitive=False,
        help="What a fault leads to. `observe` changes nothing, and says what the guard would have done.",
        show_default="repair",
    ),
]


def config_keys(file: str | None, mode: Mode | None) -> str | dict[str, Any] | None:
    """Return the config that these two options make together. The mode wins over the file's."""
    from guard.config import load_config, read_keys

    if mode is None:
        return file
    load_config(file)  # so that an error names the file
    return read_keys(file) | {"mode": mode.value}


def log_to_stderr() -> logging.Logger:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("guard: %(message)s"))
    logger = logging.getLogger("guard")
    logger.addHandler(handler)
    return logger
