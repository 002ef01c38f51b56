"""DDP: every rank holds a replica, and the wrapper averages the gradients."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from guard_agents.comm.collectives import Collectives
from guard_agents.model.heap import alive
from guard_agents.model.watched import Watched
from guard_agents.parallel.ddp_hook import DdpHook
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
        self._has_left_out_a_sync = False
        self._has_trained_alone = False
        """All of some step's backward passes were under `no_sync`."""
        self._collectives_at_start = 0
        self._local_norms: list[torch.Tensor] = []
        self._is_fresh = not any(map(ddp.has_rebuilt_buckets, wrappers))
        """No backward pass has told the wrappers in which order to fill their buckets."""
        self._orders: list[list[int]] = []
        """That order for each wrapper, once it is known."""
        self._arrivals: list[dict[int, None]] = []
        self._arrival_handles: list[Any] = []
        self._hooks: dict[int, DdpHook] = {}
        """By the place of the wrapper."""
        self._stateful_hooks: dict[int, DdpHook] = {}
        self._is_carried_state_loaded = False
        """It comes from a restore point or an undo, and no step has run since."""
        self._find_hooks()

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

    def has_trained_alone(self) -> bool:
        return self._has_trained_alone

    def may_skip_averaging(self) -> bool:
        return any(map(ddp.may_skip_averaging, self._wrappers))

    def _find_hooks(self) -> dict[int, DdpHook]:
        """Return the hooks that have state. The script may register one after `guard.watch`."""
        for place, wrapper in enumerate(self._wrappers):
            for state in () if place in self._hooks else ddp.hook_states(wrapper):
                hook = self._hooks[place] = DdpHook(wrapper, state, self._watched.device)
                if hook.state.holds_anything:
                    self._stateful_hooks[place] = hook
        return self._stateful_hooks

    def attach(self, backward: BackwardHooks) -> None:
        if self._find_hooks() and self._buckets_matter and not self._orders:
            self._note_arrivals()
        self._backward = backward
        for wrapper in self._wrappers if self._ranks.size > 1 else ():
            trainable = [parameter for parameter in wrapper.module.parameters() if parameter.requires_grad]
            hook = partial(self._on_gradient, wrapper, trainable)
            self._handles += [
                each.register_post_accumulate_grad_hook(hook) for each in trainable[:1] + trainable[-1:]
            ]

    def _note_arrivals(self) -> None:
        """Learn the order of the gradients in the next step. DDP tells it only two steps later."""
        self._arrivals = [{} for _ in self._wrappers]
        for wrapper, arrivals in zip(self._wrappers, self._arrivals, strict=True):
            for place, parameter in enumerate(ddp.reduced_parameters(wrapper)):
                note = partial(_note_arrival, arrivals, place)
                self._arrival_handles.append(parameter.register_post_accumulate_grad_hook(note))

    def _stop_noting_arrivals(self) -> None:
        while self._arrival_handles:
            self._arrival_handles.pop().remove()

    def detach(self) -> None:
        self._stop_noting_arrivals()
        while self._handles:
            self._handles.pop().remove()

    def begin_step(self) -> None:
        self._synced, self._local_norms = [], []
        self._queued.clear()
        self._has_left_out_a_sync = False
        self._is_carried_state_loaded = False
        self._collectives_at_start = self._ranks.collectives_started()

    def end_step(self) -> None:
        self._usually_synced, self._is_fresh = self._synced, False
        self._has_trained_alone |= self._has_left_out_a_sync and not self._synced
        for place, hook in self._stateful_hooks.items():
            hook.end_step(was_synced=self._wrappers[place] in self._synced)
        if self._arrival_handles and any(self._arrivals):
            self._stop_noting_arrivals()
            orders = [list(arrivals) for arrivals in self._arrivals]
            sizes = [len(ddp.reduced_parameters(wrapper)) for wrapper in self._wrappers]
            if not self._orders and list(map(len, orders)) == sizes:
                self._orders = orders

    def _on_gradient(self, wrapper: DistributedDataParallel, trainable: list[torch.Tensor], _: Any) -> None:
        if is_capturing():
            return
        self._has_left_out_a_sync |= not wrapper.require_backward_grad_sync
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
        if not self._is_carried_state_loaded:
            for hook in self._find_hooks().values():
                hook.state.forget_gradients()

    def carried_state(self) -> dict[str, Any]:
        return {f"ddp_hook_{place}": hook.state_dict() for place, hook in self._find_hooks().items()}

    def load_carried_state(self, state: dict[str, Any]) -> None:
        hooks = self._find_hooks()
        saved = {place: state[key] for place in hooks if (key := f"ddp_hook_{place}") in state}
        for place, tree in saved.items():
            hooks[place].load_state_dict(tree)
        self._is_carried_state_loaded = len(saved) == len(hooks)
        if any(hook.waits_for_buckets and not hook.is_intercepted for hook in hooks.values()):
            self._replace_reducers()

    def why_resume_is_inexact(self) -> str | None:
        subject = "the state of DDP's communication hook"
        for hook in self._find_hooks().values():
            if not self._is_carried_state_loaded:
                return f"{subject} is not in the checkpoint, and starts anew"
            if names := ", ".join(hook.edited_settings):
                return f"{subject} was saved with other settings ({names}), and is not restored in full"
            if names := ", ".join(hook.state.unsaved_fields()):
                return f"{subject} has parts with no `state_dict`, which start anew: {names}"
            if hook.waits_for_buckets and not self._can_imitate_backward():
                return (
                    f"{subject} fits the buckets that DDP lays out in its first steps, "
                    "so until then the gradients are averaged without the hook"
                )
        return None

    def weights_were_cast(self) -> None:
        self._replace_reducers()  # a cast drops its hooks
        for hook in self._stateful_hooks.values():
            hook.state.forget_gradients()  # its tensors are of the type from before

    def needs_warm_up(self, updates: int) -> bool:
        """A wrapper lays its buckets out anew after its first step.

        With three or more ranks that changes the order of a sum, and so its bits. It also changes what a
        hook's state means. Where the order of the gradients is known, the wrappers are shown it here, and
        the step need not run.
        """
        if not self._buckets_matter:
            return False
        # The script may have trained before `guard.watch`.
        is_first = updates == 0 and not any(
            hook.needs_rebuilt_buckets for hook in self._stateful_hooks.values()
        )
        if is_first and not self._is_fresh:
            self._replace_reducers()
        if is_first or not self._is_fresh:
            return False
        if not self._can_imitate_backward():
            self._is_fresh = False
            return True
        if self._stateful_hooks and not all(hook.is_intercepted for hook in self._hooks.values()):
            self._replace_reducers()
        self._is_fresh = False
        with ExitStack() as stack:
            for hook in self._hooks.values():
                stack.enter_context(hook.muted())
            for wrapper, order in zip(self._wrappers, self._orders, strict=True):
                ddp.imitate_backward(wrapper, order)
        return False

    @property
    def _buckets_matter(self) -> bool:
        """Whether a step's bits depend on how the buckets are laid out, and that may change."""
        wrappers = (self._wrappers[place] for place in self._stateful_hooks)
        may_change = (wrapper.static_graph or not wrapper.find_unused_parameters for wrapper in wrappers)
        return self._ranks.size >= 3 or any(may_change)

    def _can_imitate_backward(self) -> bool:
        can_imitate = partial(ddp.can_imitate_backward, mutes_hook=bool(self._stateful_hooks))
        return bool(self._orders) and all(map(can_imitate, self._wrappers, self._orders))

    def state_dict(self) -> dict[str, Any]:
        self._learn_orders()
        state = {"gradient_orders": self._orders, "has_trained_alone": self._has_trained_alone}
        return {name: value for name, value in state.items() if value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._has_trained_alone |= state.get("has_trained_alone", False)
        orders = state.get("gradient_orders", [])
        if len(orders) == len(self._wrappers):
            self._orders = [list(order) for order in orders]

    def _learn_orders(self) -> None:
        if self._orders or not self._buckets_matter:
            return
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
        for place, wrapper in enumerate(self._wrappers):
            hook = self._hooks.get(place) if self._stateful_hooks else None
            ddp.replace_reducer(wrapper, hook.intercept if hook else None)
        self._is_fresh = True


def _note_arrival(arrivals: dict[int, None], place: int, _: torch.Tensor) -> None:
    arrivals.setdefault(place)
