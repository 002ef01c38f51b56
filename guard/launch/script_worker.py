"""What a Ray Train worker does under `guard run`: it keeps the user's script in a child process.

There the script has the main thread, its signals, its exit code and its working directory, as under torchrun.
A restart also replaces only the child, which saves Ray's own start-up.
"""

import os
import signal
import socket
from dataclasses import dataclass
from pathlib import Path

from guard.exec.bootstrapping import with_bootstrap
from guard.launch.backend import on_sigterm
from guard.launch.exits import ExitKind, WorkerExit
from guard.launch.gpus import visible_gpus, why_torch_sees_no_gpu
from guard.launch.mailbox import Mailbox
from guard.launch.messages import Exited, Output, Reset, Signal, Start
from guard.launch.rendezvous import Rendezvous
from guard.launch.script_process import ScriptProcess


@dataclass(frozen=True, repr=False)
class Script:
    """The user's command, and where to run it."""

    command: tuple[str, ...]
    cwd: str
    environment: dict[str, str] | None
    """The launcher's, when the workers are on its machine. On a cluster each node's own is used."""
    auto: bool = False
    """Guard it even if it never calls the guard."""


def run_script(script: Script, mailbox: Mailbox) -> None:
    process: ScriptProcess | None = None
    on_sigterm(lambda: process.signal(signal.SIGTERM) if process else None)
    rendezvous = Rendezvous()
    mailbox.post(rendezvous.ready())
    for order in mailbox.orders():
        match order:
            case Start():
                process = _start(script, order, rendezvous, mailbox)
                rendezvous.serve()
            case Signal() if process:
                process.signal(order.number)
            case Reset():
                if process:
                    process.kill()
                rendezvous = Rendezvous()
                mailbox.post(rendezvous.ready())


def _start(script: Script, start: Start, rendezvous: Rendezvous, mailbox: Mailbox) -> ScriptProcess | None:
    # A Ray job's working_dir is unpacked on each node, and Ray starts the worker in it.
    cwd = script.cwd if Path(script.cwd).is_dir() else str(Path.cwd())
    if not Path(cwd, script.command[0]).exists():
        reason = (
            f"{script.command[0]} is not on {socket.gethostname()}: put it on a folder that all nodes share, "
            "or ship it with `ray job submit --working-dir`"
        )
        mailbox.post(Exited(WorkerExit(rank=rendezvous.rank, kind=ExitKind.USAGE_ERROR, reason=reason)))
        return None
    rank = rendezvous.rank
    host = start.hosts[rendezvous.rank]
    visible = visible_gpus(gpus for gpus, at in zip(start.gpus, start.hosts, strict=True) if at == host)
    variables = rendezvous.variables(start, visible.index(start.gpus[rank][0]) if visible else None)
    environment = rendezvous.defaults() | (script.environment or dict(os.environ)) | variables
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
    if "HIP_VISIBLE_DEVICES" in environment:  # it wins on ROCm
        environment["HIP_VISIBLE_DEVICES"] = ",".join(visible)
    is_first = rendezvous.local_rank == 0 and start.assignment.attempt == 0
    if visible and is_first and (problem := why_torch_sees_no_gpu(environment)):
        warning = f"guard: the workers on {host} were given GPUs, but {problem}\n"
        mailbox.post(Output(rank, True, warning.encode()))
    environment = with_bootstrap(environment) if script.auto else environment
    is_restart = start.has_services and start.assignment.attempt > 0
    spare = (start.assignment.job, rendezvous.node_id) if is_restart else None
    return ScriptProcess(rendezvous.rank, script.command, cwd, environment, mailbox.post, spare)
