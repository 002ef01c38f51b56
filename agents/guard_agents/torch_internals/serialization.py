"""What it takes to read and write torch's files without torch's own loader, which would run their code."""

from typing import Any

import torch

PICKLED_BUILDERS = {
    "torch._utils._rebuild_tensor": "dense",
    "torch._utils._rebuild_tensor_v2": "dense_v2",
    "torch._utils._rebuild_tensor_v3": "dense_v3",
    "torch._utils._rebuild_qtensor": "quantized",
    "torch._utils._rebuild_sparse_tensor": "sparse",
    "torch._utils._rebuild_parameter": "first_argument",
    "torch._utils._rebuild_parameter_with_state": "first_argument",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": "first_argument",
    "torch._utils._rebuild_meta_tensor_no_storage": "meta",
    "torch._utils._rebuild_wrapper_subclass": "wrapper_subclass",
    "torch._tensor._rebuild_from_type": "subclass",
    "torch._tensor._rebuild_from_type_v2": "subclass",
    "torch.serialization._get_layout": "layout",
}
"""The functions that `torch.save` names in its pickles, and what each one builds."""

PICKLED_MODULE_FIELDS = frozenset({"_parameters", "_modules"})
"""They tell a whole pickled `nn.Module` from other objects."""


def quantized_tensor(integers: torch.Tensor, *parameters: Any) -> torch.Tensor:
    """`parameters` are the scale and the zero point, then the axis if those are per channel."""
    if len(parameters) == 2:
        return torch._make_per_tensor_quantized_tensor(integers, *parameters)
    return torch._make_per_channel_quantized_tensor(integers, *parameters)


def coo_parts(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values as they are stored. The public methods need a coalesced tensor."""
    return sparse._indices(), sparse._values()


def dcp_location(file: str, offset: int, length: int) -> Any:
    """Where a chunk lies, as the index of a `torch.distributed.checkpoint` folder records it."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo  # slow to import

    return _StorageInfo(file, offset, length)
