"""What a Ray Train worker does under `GuardedTrainer`: it calls the user's function, once."""

import datetime
import logging
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import ray.train.torch
import torch
import torch.distributed as dist

from guard.launch.backend import on_sigterm
from guard.launch.exits import ExitKind, WorkerExit, exit_of_exception
from guard.launch.mailbox import Mailbox
from guard.launch.messages import Exited, Order, Signal, Start
from guard.launch.rendezvous import Rendezvous
from guard.launch.spare_client import prepare_spare
from guard.runs.assignment import SIGTERM_SEEN

logger = logging.getLogger(__name__)

_SLOW_IMPORTS = ("guard.launch.trainer", "torch._dynamo", "guard_agents.frontends.loop")


def call_function(function: Callable[[], Any], torch_config: Any, mailbox: Mailbox) -> Any:
    """Join the other ranks, call the function, and tell the launcher how it ended."""
    on_sigterm(SIGTERM_SEEN.set)
    rendezvous = Rendezvous()
    mailbox.post(rendezvous.ready())
    orders = mailbox.orders()
    start = next(order for order in orders if isinstance(order, Start))
    service = rendezvous.service(start)
    if service:
        prepare_spare(service, _SLOW_IMPORTS)
    listener = threading.Thread(target=_pass_on_signals, args=(orders,), daemon=True)
    listener.start()
    result = None
    try:
        _join_process_group(rendezvous, start, torch_config.backend, torch_config.timeout_s)
        with torch_config.train_func_context():
            result = function()
        ended = WorkerExit(rank=rendezvous.rank, kind=ExitKind.FINISHED)
    except BaseException as error:
        ended = exit_of_exception(rendezvous.rank, error)
    mailbox.post(Exited(ended))
    listener.join()  # the store and the connections stay up until the launcher has heard from every rank
    return result


def _join_process_group(rendezvous: Rendezvous, start: Start, backend: str, timeout: float) -> None:
    device = ray.train.torch.get_device()
    os.environ.update(rendezvous.defaults() | dict(os.environ) | rendezvous.variables(start, device.index))
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
    if start.assignment.gpus and not torch.accelerator.is_available():
        logger.warning(
            "rank %d was given a GPU, but torch %s sees no GPU", rendezvous.rank, torch.__version__
        )
    rendezvous.serve()
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))


def _pass_on_signals(orders: Iterator[Order]) -> None:
    for order in orders:
        if isinstance(order, Signal):
            SIGTERM_SEEN.set()
