"""FSDP2, which gathers the parameters for each pass. Where their shards are is `mesh.py`'s business."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

import torch

from guard_agents.comm.collectives import Collectives
from guard_agents.model.watched import Watched
from guard_agents.parallel.layout import Layout
from guard_agents.tensors.norms import HALF_TYPES
from guard_agents.torch_internals import fsdp

_USERS_POLICY = "_guard_users_policy"


class Fsdp(Layout):
    """Modules that went through `fully_shard`."""

    casts_inputs = True

    def __init__(self, watched: Watched) -> None:
        self._watched = watched

    @classmethod
    def find(cls, watched: Watched, ranks: Collectives) -> Self | None:
        return cls(watched) if watched.sharded_modules() else None

    def reset_after_error(self) -> None:
        self._forget_forward_passes()

    def set_precision(self, dtype: torch.dtype | None) -> None:
        for module in self._watched.sharded_modules():
            policy = vars(module).setdefault(_USERS_POLICY, fsdp.mixed_precision_policy(module))
            stored_in_half = any(parameter.dtype in HALF_TYPES for parameter in module.parameters())
            if dtype is not None and (policy.param_dtype in HALF_TYPES or stored_in_half):
                reduced = dtype if policy.reduce_dtype in HALF_TYPES else policy.reduce_dtype
                output = dtype if policy.output_dtype in HALF_TYPES else policy.output_dtype
                policy = replace(policy, param_dtype=dtype, reduce_dtype=reduced, output_dtype=output)
            if policy != fsdp.mixed_precision_policy(module):
                fsdp.set_mixed_precision_policy(module, policy)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._watched.reshard()
            self._forget_forward_passes()

    def _forget_forward_passes(self) -> None:
        """FSDP would else prefetch for their backward passes, which never come."""
        for module in self._watched.sharded_modules():
            if fsdp.is_root(module) and hasattr(module, "reset_iter_state"):
                module.reset_iter_state()
