"""Keeps the state of a DDP communication hook together with the buckets that it was made for.

A wrapper lays its buckets out anew after its first step, and a hook such as PowerSGD keeps tensors by
bucket. So a state from later on must not meet the first buckets of a new wrapper.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from guard_agents.parallel.hook_state import HookState
from guard_agents.torch_internals import ddp


class DdpHook:
    """One wrapper's hook. Only a reducer that `replace_reducer` has made calls it through this class."""

    def __init__(self, wrapper: DistributedDataParallel, state: Any, device: torch.device) -> None:
        self._wrapper = weakref.proxy(wrapper)  # the collector cannot see a cycle through the reducer
        self.state = HookState(state, device)
        self.needs_rebuilt_buckets = ddp.has_rebuilt_buckets(wrapper)
        """The state is that of a wrapper whose next step has the buckets laid out anew."""
        self.is_intercepted = False
        self.edited_settings: list[str] = []
        """Those that the script has changed since the state that was last loaded."""
        self._is_muted = False

    @property
    def waits_for_buckets(self) -> bool:
        """Whether the wrapper has yet to lay out the buckets that the state was made for."""
        return self.needs_rebuilt_buckets and not ddp.has_rebuilt_buckets(self._wrapper)

    def end_step(self, *, was_synced: bool) -> None:
        wrapper = self._wrapper
        rebuilds_next = was_synced and not (wrapper.static_graph or wrapper.find_unused_parameters)
        self.needs_rebuilt_buckets |= rebuilds_next or ddp.has_rebuilt_buckets(wrapper)

    def state_dict(self) -> dict[str, Any]:
        return {
            **self.state.state_dict(),
            "wrapper": self._settings_of_wrapper(),
            "needs_rebuilt_buckets": self.needs_rebuilt_buckets,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Load the state, unless other buckets or another kind of hook have made it."""
        settings = self._settings_of_wrapper()
        self.edited_settings = [name for name, value in settings.items() if saved["wrapper"][name] != value]
        if self.edited_settings:
            self.state.forget_gradients()
            return
        self.edited_settings = self.state.load_state_dict(saved)
        self.needs_rebuilt_buckets = saved["needs_rebuilt_buckets"]
        if self.edited_settings:  # its tensors may have other shapes now
            self.state.forget_gradients()

    def _settings_of_wrapper(self) -> dict[str, Any]:
        wrapper = self._wrapper
        return {
            "class": type(self.state.state).__name__,
            "dtype": str(next(wrapper.parameters()).dtype),
            "bucket_cap_mb": wrapper.bucket_bytes_cap,
            "find_unused_parameters": wrapper.find_unused_parameters,
        }

    def intercept(self, hook: ddp.Hook) -> ddp.Hook:
        """Return what a new reducer is to call in place of `hook`."""
        self.is_intercepted = True

        def intercepted(state: Any, bucket: Any) -> torch.futures.Future[torch.Tensor]:
            if self._is_muted:
                done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
                done.set_result(bucket.buffer())
                return done
            if self.waits_for_buckets:
                return allreduce_hook(self._wrapper.process_group, bucket)
            return hook(state, bucket)

        return intercepted

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Let backward passes inside reach neither the hook nor the other ranks."""
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False
