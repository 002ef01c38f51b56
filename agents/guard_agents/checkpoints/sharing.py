"""Finds out, before training starts, whether all ranks see the same checkpoint folder."""

import contextlib
import logging
import socket
import time

from torch.distributed import ProcessGroup

from guard.errors import CheckpointError, UsageError
from guard.records.base import new_id
from guard_agents.checkpoints.storage import Folder
from guard_agents.comm.exchange import gather_json

logger = logging.getLogger(__name__)

PATIENCE = 5.0
"""Seconds for a network file system to show a new file."""


def require_shared(folder: Folder, group: ProcessGroup) -> None:
    """A collective. Storage that is down or full passes with a warning: training need not wait for it."""
    token = gather_json(_leave_token(folder) if group.rank() == 0 else None, group)[0]
    if token is None:
        return
    blind = gather_json(None if _sees(folder, token) else socket.gethostname(), group)
    if group.rank() == 0:
        with contextlib.suppress(CheckpointError):
            folder.remove(token)
    if ranks := [f"rank {rank} on {host}" for rank, host in enumerate(blind) if host is not None]:
        raise UsageError(
            f"the workers do not share {folder}: {', '.join(ranks[:4])} cannot see what rank 0 wrote there. "
            "Set `dir` to a shared file system or to a URL such as s3://bucket/runs"
        )


def _leave_token(folder: Folder) -> str | None:
    token = f".shared-{new_id()}"
    try:
        folder.replace(token, b"")
    except CheckpointError as error:
        logger.warning("could not check that the workers share %s: %s", folder, error)
        return None
    return token


def _sees(folder: Folder, token: str) -> bool:
    deadline = time.monotonic() + PATIENCE
    try:
        while (folder / token).kind() is None and token not in folder.names():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
    except CheckpointError as error:
        logger.warning("could not check that this worker shares %s: %s", folder, error)
    return True
