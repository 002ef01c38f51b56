"""Keeps DDP wrappers sound through faults, and sees gradients before they are averaged."""

import gc
import time
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from guard_agents.comm.collectives import Collectives
from guard_agents.model.watched import Watched
from guard_agents.tensors.names import unwrap
from guard_agents.tensors.norms import norms


class DdpWrappers:
    def __init__(self, watched: Watched, ranks: Collectives) -> None:
        self._watched = watched
        self._ranks = ranks
        self.wrappers = _find_wrappers(watched, search_the_heap=ranks.size > 1)
        self._handles: list[Any] = []
        self._queued: set[int] = set()
        self._synced: list[DistributedDataParallel] = []
        self._usually_synced = list(self.wrappers)
        self._collectives_at_start = 0
        self._local_norms: list[torch.Tensor] = []
        self.backward_done_at: float | None = None
        self._is_fresh = not any(wrapper._has_rebuilt_buckets for wrapper in self.wrappers)
        """No backward pass has told the wrappers in which order to fill their buckets."""

    def attach(self) -> None:
        for wrapper in self.wrappers if self._ranks.size > 1 else ():
            trainable = [parameter for parameter in wrapper.module.parameters() if parameter.requires_grad]
            hook = partial(self._on_gradient, wrapper, trainable)
            self._handles += [
                each.register_post_accumulate_grad_hook(hook) for each in trainable[:1] + trainable[-1:]
            ]

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def begin_step(self) -> None:
        self._synced, self._local_norms, self.backward_done_at = [], [], None
        self._queued.clear()
        self._collectives_at_start = self._ranks.collectives_started()

    def end_step(self) -> None:
        self._usually_synced, self._is_fresh = self._synced, False

    def _on_gradient(self, wrapper: DistributedDataParallel, trainable: list[torch.Tensor], _: Any) -> None:
        if wrapper.require_forward_param_sync and id(wrapper) not in self._queued:  # not under `no_sync`
            self._queued.add(id(wrapper))
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(partial(self._after_backward, wrapper, trainable))

    def _after_backward(self, wrapper: DistributedDataParallel, trainable: list[torch.Tensor]) -> None:
        """Queued before DDP's own callback, which overwrites the gradients with their average."""
        self._queued.discard(id(wrapper))
        self._synced.append(wrapper)
        self.backward_done_at = time.monotonic()
        if not wrapper.gradient_as_bucket_view:  # else the averaging is already under way, in place
            gradients = [parameter.grad for parameter in trainable if parameter.grad is not None]
            self._local_norms.append(norms(gradients, self._watched.device))

    def own_gradient_norm(self) -> float | None:
        """This rank's, before the averaging spread any fault. Read only when a step has failed."""
        return float(torch.cat(self._local_norms).cpu().double().norm()) if self._local_norms else None

    def finish_collectives(self) -> None:
        """After an exception, join the all-reduces in which the other ranks wait for this one."""
        if self._ranks.size == 1:
            return
        nothing_sent = self._ranks.collectives_started() == self._collectives_at_start
        for place, wrapper in enumerate(self._usually_synced[len(self._synced) :]):
            wrapper.reducer._rebuild_buckets()
            if place > 0 or nothing_sent:
                wrapper._check_and_sync_module_buffers()
            wrapper._match_all_reduce_for_bwd_pass()
            if wrapper.find_unused_parameters:
                wrapper._match_unused_params_allreduce()

    def needs_warming(self, updates: int) -> bool:
        """Whether a throwaway backward pass must come first, for this step to sum as in an unbroken run.

        A wrapper lays its buckets out anew after its first step. With three or more ranks that changes the
        order of a sum, and so its bits.
        """
        if not self.wrappers or self._ranks.size < 3:
            return False
        if updates == 0 and not self._is_fresh:
            self.rebuild()
        needed, self._is_fresh = updates > 0 and self._is_fresh, self._is_fresh and updates == 0
        return needed

    def rebuild(self) -> None:
        """Give each wrapper a new reducer: an exception breaks the old one, and a cast drops its hooks."""
        for wrapper in self.wrappers:
            ddp: Any = wrapper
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
        self._is_fresh = True


def _find_wrappers(watched: Watched, search_the_heap: bool) -> list[DistributedDataParallel]:
    inside = [module for model in watched.models.values() for module in model.modules()]
    found = [module for module in inside if isinstance(module, DistributedDataParallel)]
    if found or not search_the_heap or watched.sharded_modules():
        return found
    # The user may watch the bare model and train through a wrapper that they keep to themselves.
    models = [unwrap(model) for model in watched.models.values()]
    alive = [thing for thing in gc.get_objects() if issubclass(type(thing), DistributedDataParallel)]
    return [wrapper for model in models for wrapper in alive if unwrap(wrapper) is model]
