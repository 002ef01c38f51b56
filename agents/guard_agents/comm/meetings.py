"""What the ranks agree on through the default store alone, with no process group of the guard's.

torchrun's store outlives the workers that it restarts, so any key may be left from an earlier start.
"""

import math
import os
import time
from datetime import timedelta

import torch.distributed as dist

from guard_agents.torch_internals.distributed import default_store

_POLL_SECONDS = 0.005


def fresh_key(patience: timedelta) -> str:
    """Return a key that all ranks share, and that no earlier start has used. Every rank calls this.

    Each rank leaves a new ticket, and rank 0 answers every ticket that it finds, old ones too.
    """
    store = default_store()
    mine = os.urandom(8).hex()
    if dist.get_rank() > 0:
        store.set(f"guard/tickets/{dist.get_rank()}", mine)
        store.wait([f"guard/answers/{mine}"], patience)
        key: str = store.get(f"guard/answers/{mine}").decode()
        store.add(f"guard/{key}/answered", 1)
        return key
    places = [f"guard/tickets/{rank}" for rank in range(1, dist.get_world_size())]
    deadline = time.monotonic() + patience.total_seconds()
    store.wait(places, patience)
    answered: set[bytes] = set()
    while store.add(f"guard/{mine}/answered", 0) < len(places):
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"not every rank has reached the guard within {patience}")
        for ticket in set(store.multi_get(places)) - answered:
            store.set(f"guard/answers/{ticket.decode()}", mine)
            answered.add(ticket)
        time.sleep(_POLL_SECONDS)
    return mine


def meet(key: str, size: int, seconds: float) -> bool:
    """Tell whether `size` ranks come with this key in time."""
    deadline = time.monotonic() + seconds
    try:
        store = default_store()
        goal = size * math.ceil(store.add(key, 1) / size)
        while not (is_whole := store.add(key, 0) >= goal) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        # The first to write the verdict decides for all, so a latecomer cannot go on alone.
        return bool(store.compare_set(f"{key}/verdict/{goal}", "", str(is_whole)) == b"True")
    except (RuntimeError, ValueError):  # the group is destroyed, or its store has died
        return False
