"""torchrun keeps its store when it restarts the workers, with all that the earlier ones left there."""

import time

import pytest
import torch
import torch.distributed as dist

from guard_agents.comm.collectives import Collectives
from guard_agents.comm.meetings import meet
from tests.support.ranks import on_ranks


@pytest.mark.parametrize("late_rank", [0, 1])
def test_the_guards_groups_do_not_take_the_addresses_of_an_earlier_start(late_rank):
    def start_twice(rank):
        world = dist.distributed_c10d._world
        groups_at_start = set(world.pg_map)
        count_at_start = world.group_count
        results = []
        for _ in range(2):
            time.sleep(0.3 * (rank == late_rank))
            results.append((Collectives(torch.device("cpu")).sum([1.0]), meet("key", 2, 20)))
            dist.barrier()
            for group in set(world.pg_map) - groups_at_start:
                dist.destroy_process_group(group)
            world.group_count = count_at_start  # a new process names its groups alike
        return results

    assert on_ranks(2, start_twice) == [[([2.0], True)] * 2] * 2
