"""The reducer of `DistributedDataParallel`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook, quantization_hooks

Hook = Callable[[Any, Any], torch.futures.Future[torch.Tensor]]


def has_rebuilt_buckets(ddp: Any) -> bool:
    return bool(ddp._has_rebuilt_buckets)


def call_after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass. Callbacks run in the order in which they were queued."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def join_gradient_sync(ddp: Any, *, with_buffers: bool) -> None:
    """Take part in the collectives of a forward and backward pass without running either, as `join` does."""
    ddp._has_rebuilt_buckets |= ddp.reducer._rebuild_buckets()
    # The method that `join` calls first elects a rank, in a collective that the others never come to.
    if with_buffers and ddp._check_sync_bufs_pre_fwd():
        ddp._sync_buffers()
    ddp._match_all_reduce_for_bwd_pass()
    if ddp.find_unused_parameters:
        ddp._match_unused_params_allreduce()


def replace_reducer(ddp: Any, around_hook: Callable[[Hook], Hook] | None = None) -> None:
    """Leave the wrapper as if it had just been made, with its communication hook.

    The reducer calls what `around_hook` makes of that hook.
    """
    ddp._remove_autograd_hooks()
    parameters, expect_sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, expect_sparse, names, ddp.static_graph)
    ddp._has_rebuilt_buckets, ddp.require_forward_param_sync = False, True
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
    for hook, state in ddp._comm_hooks:
        called = around_hook(hook) if around_hook else hook
        torch._C._distributed_c10d._register_comm_hook(ddp.reducer, state, called)


def hook_states(ddp: Any) -> list[Any]:
    """Return the `state` argument of its communication hook, if it has one."""
    return [state for _, state in ddp._comm_hooks]


def may_skip_averaging(ddp: Any) -> bool:
    """Tell whether it has a communication hook other than those of torch's that average on every step."""
    modules = {getattr(hook, "__module__", None) for hook, _ in ddp._comm_hooks}
    return not modules <= {default_hooks.__name__, powerSGD_hook.__name__, quantization_hooks.__name__}


def is_hidden_shard(parameter: Any) -> bool:
    """DDP swaps each DTensor for a plain parameter, which holds this rank's part of it."""
    return hasattr(parameter, "_st_info")


def gradient_order(ddp: Any) -> list[int]:
    """The places of its parameters as its rebuilt buckets hold them. Empty until it has logged that."""
    logged = ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices", "")
    return [int(place) for place in logged.replace(",", " ").split()]


def reduced_parameters(ddp: Any) -> list[torch.Tensor]:
    """Return the parameters whose places `gradient_order` gives."""
    parameters: list[torch.Tensor] = ddp._build_params_for_reducer()[0]
    return parameters


def can_imitate_backward(ddp: Any, order: list[int], *, mutes_hook: bool = False) -> bool:
    parameters, expect_sparse = ddp._build_params_for_reducer()
    runs_hook = bool(ddp._comm_hooks) and not mutes_hook
    is_plain = not (ddp.static_graph or ddp.find_unused_parameters or runs_hook or any(expect_sparse))
    return is_plain and sorted(order) == list(range(len(parameters)))


def imitate_backward(ddp: Any, order: list[int]) -> None:
    """Shows a new wrapper its gradients in this order, with no forward pass and no hook of the script's."""
    parameters, _ = ddp._build_params_for_reducer()
    with ExitStack() as put_back, torch.enable_grad():
        for parameter in parameters:
            put_back.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
            for hooks in filter(None, (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)):
                put_back.callback(hooks.update, dict(hooks))
                hooks.clear()
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([])
        # Autograd begins with what was computed last.
        torch.autograd.backward([parameters[place].sum() for place in reversed(order)])
