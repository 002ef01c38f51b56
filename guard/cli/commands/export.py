"""`guard export`: any checkpoint as plain safetensors."""

from typing import Annotated

import typer

from guard.system.paths import user_path_or_url
from guard.text.display import one_line


def export(
    source: Annotated[
        str, typer.Argument(help="A checkpoint, or a folder of them for its newest healthy one.")
    ],
    path: Annotated[str, typer.Argument(help="The safetensors file to write.")],
    part: Annotated[str | None, typer.Option(help="Which model, if the checkpoint holds several.")] = None,
) -> None:
    """Write a checkpoint's weights as plain safetensors: wrappers removed, pruning made permanent."""
    from guard_agents.loading.export import export_checkpoint

    checkpoint, file = export_checkpoint(user_path_or_url(source), user_path_or_url(path), part)
    typer.echo(one_line(f"exported {checkpoint} to {file}"))
