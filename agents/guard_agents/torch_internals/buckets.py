"""How many collectives `DistributedDataParallel` itself starts."""

from typing import Any


def collectives_of_backward(ddp: Any) -> int:
    return len(ddp.reducer._get_zeros_like_grad_buckets()) + int(ddp.find_unused_parameters)


def collectives_of_forward(ddp: Any) -> int:
    """Buffers are broadcast in one piece for each type."""
    return len({buffer.dtype for buffer in ddp.modules_buffers}) if ddp.will_sync_module_buffers() else 0
