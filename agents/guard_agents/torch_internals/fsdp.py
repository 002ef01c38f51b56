"""Changes the mixed-precision policy of live FSDP2 modules, which have no public way to."""

from dataclasses import replace
from typing import Any

import torch

from guard_agents.tensors.norms import HALF_TYPES


def set_fsdp_precision(modules: list[Any], dtype: torch.dtype | None) -> None:
    """Gather and compute in `dtype` wherever the user chose half precision; None gives their policy back."""
    for module in modules:
        state = module._get_fsdp_state()
        policy = vars(state).setdefault("_guard_users_policy", state._mp_policy)
        stored_in_half = any(parameter.dtype in HALF_TYPES for parameter in module.parameters())
        if dtype is not None and (policy.param_dtype in HALF_TYPES or stored_in_half):
            reduced = dtype if policy.reduce_dtype in HALF_TYPES else policy.reduce_dtype
            output = dtype if policy.output_dtype in HALF_TYPES else policy.output_dtype
            policy = replace(policy, param_dtype=dtype, reduce_dtype=reduced, output_dtype=output)
        if policy != state._mp_policy:
            module.reshard()
            _install(state, policy)


def _install(state: Any, policy: Any) -> None:
    state._mp_policy = policy
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for group in filter(None, groups):
        group.mp_policy = policy
        for parameter in group.fsdp_params:
            parameter.mp_policy = policy
            parameter.all_gather_outputs = []  # they have the old type, and are made anew when missing
            vars(parameter).pop("_unsharded_param", None)
        group._init_mp_dtypes()
