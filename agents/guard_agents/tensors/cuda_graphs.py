"""The outputs of a CUDA graph, as under `torch.compile(mode="reduce-overhead")`, last until its next run."""

import torch


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded. A read would break that, and any other work would join it."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_overwritten(value: object) -> bool:
    """Whether this is such an output that a later run has taken back, after which any read of it raises."""
    if type(value) is not torch.Tensor or value.is_cpu or value.layout is not torch.strided:
        return False
    try:
        value.untyped_storage().data_ptr()
    except RuntimeError:
        return True
    return False
