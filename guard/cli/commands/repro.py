"""`guard repro`: runs one failed step again."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from guard.cli.run_options import Dir, Name


def repro(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND ...", help="The command that started the run.")
    ],
    name: Name,
    dir: Dir = None,
    step: Annotated[
        int | None, typer.Option(min=0, help="The step that failed.", show_default="the latest")
    ] = None,
    pdb: Annotated[bool, typer.Option("--pdb", help="Stop in the debugger at the operation.")] = False,
    allow_writes: Annotated[
        bool, typer.Option("--allow-writes", help="Let the script change files, as it would in a run.")
    ] = False,
) -> None:
    """Run a failed step again, and change nothing. Exits 0 if the fault comes back, and 1 if not."""
    from guard.coordinator.history import load_history
    from guard.errors import UsageError
    from guard.exec import sandbox
    from guard.exec.command import run_guarded
    from guard.records.base import new_id
    from guard.runs import reproductions
    from guard.runs.assignment import ADDRESS_VARIABLE, Assignment, ReproOrder
    from guard.runs.run_folder import RunFolder

    folder = RunFolder(dir, name)
    incident = reproductions.choose(folder, load_history(dir, name, incidents_only=True).incidents, step)
    typer.echo(f"guard: running step {incident.step} again, in a copy of the run to throw away", err=True)
    # The script must take the run's place neither at its coordinator nor in its tracker.
    os.environ.pop(ADDRESS_VARIABLE, None)
    os.environ["WANDB_MODE"] = "disabled"
    with tempfile.TemporaryDirectory(prefix="guard-repro-", ignore_cleanup_errors=True) as scratch:
        exit_file = Path(scratch, "exit-code")
        order = ReproOrder(
            dir=folder.url.removesuffix(f"/{name}") or "/",
            name=name,
            stem=reproductions.stem_of(incident),
            pdb=pdb,
            exit_file=str(exit_file),
        )
        # The script gets a run of its own, which is thrown away.
        assignment = Assignment(name=name, default_name=name, dir=scratch, job=new_id(), repro=order)
        if not allow_writes:
            command = sandbox.around(command, scratch, exit_file)
        with contextlib.suppress(SystemExit):
            run_guarded(command, assignment)
        if not (exit_file.exists() and (code := exit_file.read_text())):
            raise UsageError(
                f"the command ended before it came to step {incident.step}: "
                "give the command that started the run, with the same arguments"
            )
    raise typer.Exit(int(code))
