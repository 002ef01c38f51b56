"""The reducer of `DistributedDataParallel`."""

from collections.abc import Callable
from typing import Any

import torch


def has_rebuilt_buckets(ddp: Any) -> bool:
    return bool(ddp._has_rebuilt_buckets)


def call_after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass. Callbacks run in the order in which they were queued."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def join_gradient_sync(ddp: Any, *, with_buffers: bool) -> None:
    """Take part in the collectives of a forward and backward pass without running either, as `join` does."""
    ddp.reducer._rebuild_buckets()
    if with_buffers:
        ddp._check_and_sync_module_buffers()
    ddp._match_all_reduce_for_bwd_pass()
    if ddp.find_unused_parameters:
        ddp._match_unused_params_allreduce()


def replace_reducer(ddp: Any) -> None:
    """Leave the wrapper as if it had just been made, with its communication hooks."""
    ddp._remove_autograd_hooks()
    parameters, expect_sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, expect_sparse, names, ddp.static_graph)
    ddp._has_rebuilt_buckets, ddp.require_forward_param_sync = False, True
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)


def is_hidden_shard(parameter: Any) -> bool:
    """DDP swaps each DTensor for a plain parameter, which holds this rank's part of it."""
    return hasattr(parameter, "_st_info")
