"""The state of a live FSDP2 module, for which there is no public way in."""

from typing import Any


def mixed_precision_policy(module: Any) -> Any:
    return module._get_fsdp_state()._mp_policy


def set_mixed_precision_policy(module: Any, policy: Any) -> None:
    module.reshard()
    state = module._get_fsdp_state()
    state._mp_policy = policy
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for group in filter(None, groups):
        group.mp_policy = policy
        for parameter in group.fsdp_params:
            parameter.mp_policy = policy
            parameter.all_gather_outputs = []  # they have the old type, and are made anew when missing
            vars(parameter).pop("_unsharded_param", None)
        group._init_mp_dtypes()


def is_root(module: Any) -> bool:
    return bool(module._get_fsdp_state()._is_root)


def is_flattened(parameter: Any) -> bool:
    """By the first FSDP."""
    return getattr(parameter, "_fsdp_flattened", False)
