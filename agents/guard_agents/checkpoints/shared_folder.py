"""Finds out, before training starts, whether all ranks see the same checkpoint folder."""

import contextlib
import logging
import socket
import time
from collections.abc import Callable
from typing import Any

from guard.errors import CheckpointError, UsageError
from guard.records.base import new_id
from guard_agents.checkpoints.storage import Folder
from guard_agents.comm.rank_tree import RankTree, Reduction

logger = logging.getLogger(__name__)

PATIENCE = 65.0
"""Seconds for a new file to show. By default NFS caches "no such file" for up to 60 (`acdirmax`)."""
_QUIET_SECONDS = 5.0


def require_shared(folder: Folder, ranks: RankTree, io: Callable[[Callable[[], Any]], Any]) -> None:
    """Storage that is down or full passes with a warning: training need not wait for it."""

    def attempt(work: Callable[[], Any]) -> Any:
        try:
            return io(work)
        except CheckpointError as error:
            logger.warning("could not check that the workers share %s: %s", folder, error)
            return None

    token = ranks.run(lambda: attempt(lambda: _leave_token(folder)) if ranks.rank == 0 else None)
    if token is None:
        return
    me = f"rank {ranks.rank} on {socket.gethostname()}"
    first_few = Reduction(lambda lists: [each for some in lists for each in some][:4])
    blind = ranks.run(lambda: [me] if attempt(lambda: not _sees(folder, token)) else [], first_few)
    if ranks.rank == 0:
        with contextlib.suppress(CheckpointError):
            io(lambda: folder.remove(token))
    if blind:
        raise UsageError(
            f"the workers do not share {folder}: {', '.join(blind)} cannot see what rank 0 wrote there. "
            "Set `dir` to a shared file system or to a URL such as s3://bucket/runs"
        )


def _leave_token(folder: Folder) -> str:
    token = f".shared-{new_id()}"
    folder.replace(token, b"")
    return token


def _sees(folder: Folder, token: str) -> bool:
    started, has_warned = time.monotonic(), False
    while token not in folder.names() and (folder / token).kind() is None:
        waited = time.monotonic() - started
        if waited > PATIENCE:
            return False
        if waited > _QUIET_SECONDS and not has_warned:
            logger.warning("waiting up to %.0f s to see what rank 0 wrote in %s", PATIENCE, folder)
            has_warned = True
        time.sleep(0.1)
    return True
