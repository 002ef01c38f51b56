"""DDP: every rank holds a replica, and the wrapper averages the gradients."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from guard_agents.comm.collectives import Collectives
from guard_agents.model.heap import alive
from guard_agents.model.watched import Watched
from guard_agents.parallel.layout import BackwardHooks, Layout, Placement
from guard_agents.tensors.cuda_graphs import is_capturing
from guard_agents.tensors.names import unwrap
from guard_agents.tensors.norms import norms
from guard_agents.tensors.shards import is_sharded
from guard_agents.torch_internals import ddp


class Ddp(Layout):
    """Keeps the wrappers sound through faults, and sees the gradients before they are averaged."""

    holds_weights = True

    def __init__(self, wrappers: list[DistributedDataParallel], watched: Watched, ranks: Collectives) -> None:
        self._wrappers = wrappers
        self._watched = watched
        self._ranks = ranks
        self._handles: list[Any] = []
        self._queued: set[int] = set()
        self._synced: list[DistributedDataParallel] = []
        self._usually_synced = list(wrappers)
        self._collectives_at_start = 0
        self._local_norms: list[torch.Tensor] = []
        self._is_fresh = not any(map(ddp.has_rebuilt_buckets, wrappers))
        """No backward pass has told the wrappers in which order to fill their buckets."""
        self._orders: list[list[int]] = []
        """That order for each wrapper, once it is known."""

    @classmethod
    def find(cls, watched: Watched, ranks: Collectives) -> Self | None:
        inside = [module for model in watched.models.values() for module in model.modules()]
        found = [module for module in inside if isinstance(module, DistributedDataParallel)]
        if not found and ranks.size > 1 and not watched.sharded_modules():
            # The user may watch the bare model and train through a wrapper that they keep to themselves.
            models = [unwrap(model) for model in watched.models.values()]
            wrappers = alive(DistributedDataParallel)
            found = [wrapper for model in models for wrapper in wrappers if unwrap(wrapper) is model]
        return cls(found, watched, ranks) if found else None

    def placements(self) -> dict[str, Placement]:
        placed, key_of = {}, self._watched.key_of
        for wrapper in self._wrappers:
            place = Placement(tuple(dist.get_process_group_ranks(wrapper.process_group)))
            for name, parameter in wrapper.module.named_parameters():
                is_averaged = name not in wrapper.parameters_to_ignore and not is_sharded(parameter)
                if is_averaged and id(parameter) in key_of:
                    placed[key_of[id(parameter)]] = place
        return placed

    def attach(self, backward: BackwardHooks) -> None:
        self._backward = backward
        for wrapper in self._wrappers if self._ranks.size > 1 else ():
            trainable = [parameter for parameter in wrapper.module.parameters() if parameter.requires_grad]
            hook = partial(self._on_gradient, wrapper, trainable)
            self._handles += [
                each.register_post_accumulate_grad_hook(hook) for each in trainable[:1] + trainable[-1:]
            ]

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def begin_step(self) -> None:
        self._synced, self._local_norms = [], []
        self._queued.clear()
        self._collectives_at_start = self._ranks.collectives_started()

    def end_step(self) -> None:
        self._usually_synced, self._is_fresh = self._synced, False

    def _on_gradient(self, wrapper: DistributedDataParallel, trainable: list[torch.Tensor], _: Any) -> None:
        if is_capturing():
            return
        if wrapper.require_forward_param_sync and id(wrapper) not in self._queued:  # not under `no_sync`
            self._queued.add(id(wrapper))
            work = partial(self._after_backward, wrapper, trainable)
            ddp.call_after_backward(partial(self._backward.behind_barrier, work))

    def _after_backward(self, wrapper: DistributedDataParallel, trainable: list[torch.Tensor]) -> None:
        """Queued before DDP's own callback, which overwrites the gradients with their average."""
        self._queued.discard(id(wrapper))
        self._synced.append(wrapper)
        self._backward.after_own_work()
        # In a view of a bucket, the averaging is already under way.
        if self._backward.reads_own_gradients and not wrapper.gradient_as_bucket_view:
            gradients = [parameter.grad for parameter in trainable if parameter.grad is not None]
            self._local_norms.append(norms(gradients, self._watched.device))

    def own_gradient_norms(self) -> list[float] | None:
        return torch.cat(self._local_norms).tolist() if self._local_norms else None

    def join_after_error(self) -> None:
        if self._ranks.size == 1:
            return
        nothing_sent = self._ranks.collectives_started() == self._collectives_at_start
        for place, wrapper in enumerate(self._usually_synced[len(self._synced) :]):
            ddp.join_gradient_sync(wrapper, with_buffers=place > 0 or nothing_sent)

    def reset_after_error(self) -> None:
        self._replace_reducers()  # an exception in the backward pass breaks a reducer

    def forget_gradients(self) -> None:
        for wrapper in self._wrappers:
            for state in ddp.error_feedback_states(wrapper):
                ddp.forget_error_feedback(state)

    def unsaved_state(self) -> str | None:
        has_feedback = any(map(ddp.error_feedback_states, self._wrappers))
        return "the state of DDP's PowerSGD hook" if has_feedback else None

    def weights_were_cast(self) -> None:
        self._replace_reducers()  # a cast drops its hooks

    def needs_warm_up(self, updates: int) -> bool:
        """A wrapper lays its buckets out anew after its first step.

        With three or more ranks that changes the order of a sum, and so its bits. Where the order of the
        gradients is known, the wrappers are shown it here, and the step need not run.
        """
        if self._ranks.size < 3:
            return False
        if updates == 0 and not self._is_fresh:
            self._replace_reducers()
        if updates == 0 or not self._is_fresh:
            return False
        self._is_fresh = False
        if not self._orders or not all(map(ddp.can_imitate_backward, self._wrappers, self._orders)):
            return True
        for wrapper, order in zip(self._wrappers, self._orders, strict=True):
            ddp.imitate_backward(wrapper, order)
        return False

    def state_dict(self) -> dict[str, Any]:
        self._learn_orders()
        return {"gradient_orders": self._orders} if self._orders else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        orders = state.get("gradient_orders", [])
        if len(orders) == len(self._wrappers):
            self._orders = [list(order) for order in orders]

    def _learn_orders(self) -> None:
        if self._ranks.size >= 3 and not self._orders:
            orders = [ddp.gradient_order(wrapper) for wrapper in self._wrappers]
            self._orders = orders if all(orders) else []

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        syncs = [wrapper.require_forward_param_sync for wrapper in self._wrappers]
        try:
            yield
        finally:
            for wrapper, sync in zip(self._wrappers, syncs, strict=True):
                wrapper.require_forward_param_sync = sync

    def _replace_reducers(self) -> None:
        self._learn_orders()
        for wrapper in self._wrappers:
            ddp.replace_reducer(wrapper)
        self._is_fresh = True
