"""Runs a function on real gloo or NCCL ranks, each in a process of its own."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import cloudpickle
import pytest

# Forking from a server that has imported torch saves each rank several seconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "torch",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "guard_agents.frontends.loop",
        "pytest",
    ]
)


class Killed:
    """Stands for the result of a rank that died without one."""


def on_ranks(world_size, function, *args, timeout=180, may_die=False, backend="gloo"):
    """Return `function(rank, *args)` of each rank. With `may_die`, a rank that fails gives `Killed`."""
    cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    call = cloudpickle.dumps((function, args, backend, may_die))
    with tempfile.TemporaryDirectory() as scratch:
        processes = [
            CONTEXT.Process(target=_rank_main, args=(rank, world_size, scratch, call, dict(os.environ)))
            for rank in range(world_size)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        stuck = [rank for rank, process in enumerate(processes) if process.is_alive()]
        for rank in stuck:
            processes[rank].kill()
        errors = [path.read_text() for path in sorted(Path(scratch).glob("error-*"))]
        if any("'Stream' object has no attribute 'record_event'" in error for error in errors):
            pytest.skip("this torch's own FSDP2 does not run on a CPU")
        assert may_die or not errors, "\n".join(errors)
        assert not stuck, f"ranks {stuck} did not end"
        files = [Path(scratch, f"result-{rank}") for rank in range(world_size)]
        assert may_die or all(map(Path.exists, files)), [process.exitcode for process in processes]
        return [cloudpickle.loads(file.read_bytes()) if file.exists() else Killed for file in files]


def _rank_main(rank, world_size, scratch, call, environment):
    import torch
    import torch.distributed as dist

    from tests.support.shared_gpu import device_of

    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        function, args, backend, may_die = cloudpickle.loads(call)
        if backend == "nccl":
            torch.cuda.set_device(device_of(rank, world_size))
        dist.init_process_group(
            backend,
            init_method=f"file://{scratch}/store",
            rank=rank,
            world_size=world_size,
            timeout=datetime.timedelta(seconds=90),
        )
        result = function(rank, *args)
        Path(scratch, f"result-{rank}").write_bytes(cloudpickle.dumps(result))
        if dist.is_initialized() and not (may_die and backend == "nccl"):  # it would wait for the dead
            dist.barrier()
    except BaseException:
        if not Path(scratch, f"result-{rank}").exists():
            Path(scratch, f"error-{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
    os._exit(0)
