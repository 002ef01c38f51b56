"""`guard run`: launches a training script."""

from typing import Annotated

import typer

from guard.cli.job_options import ConfigFile, JobDir, JobMode, JobName, config_keys, log_to_stderr


def run(
    script: Annotated[str, typer.Argument(help="A Python script, as you would give it to torchrun.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARG]...", help="Passed to the script.")
    ] = None,
    workers: Annotated[int, typer.Option(min=1, metavar="N", help="Ranks to start.")] = 1,
    gpus_per_worker: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="N",
            help="GPUs for each rank, or a fraction of one.",
            show_default="1 if there are GPUs",
        ),
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(
            help="A Ray cluster's HOST:PORT, or auto.", show_default="RAY_ADDRESS, else this machine"
        ),
    ] = None,
    name: JobName = None,
    dir: JobDir = None,
    config: ConfigFile = None,
    mode: JobMode = None,
    auto: Annotated[bool, typer.Option(help="Guard a script that never calls guard.watch or attach.")] = True,
) -> None:
    """Run a training script on Ray workers, and restart them when one dies or hangs."""
    from guard.endings import Halted, Preempted
    from guard.errors import GuardError
    from guard.launch.output import TerminalOutput
    from guard.launch.script import launch_script

    logger = log_to_stderr()
    terminal = TerminalOutput()
    try:
        launch_script(
            script,
            arguments or (),
            workers=workers,
            gpus_per_worker=gpus_per_worker,
            ray_address=ray_address,
            name=name,
            dir=dir,
            config=config_keys(config, mode),
            auto=auto,
            terminal=terminal,
        )
    except Halted as halt:
        is_known = terminal.has_just_shown(halt.incident.headline)  # rank 0 logs its own incidents
        detail = f"step {halt.incident.step}" if is_known else halt.incident
        raise GuardError(f"the run halted at {detail}") from None
    except Preempted as preemption:
        logger.warning(preemption.reason)
        raise
    except KeyboardInterrupt:
        logger.warning("interrupted")
        raise typer.Exit(130) from None
