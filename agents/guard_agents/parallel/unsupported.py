"""Refuses the layouts under which the guard's promises would silently not hold."""

from collections.abc import Callable
from typing import Any

import torch

from guard.errors import UsageError
from guard_agents.model.watched import Watched
from guard_agents.torch_internals import ddp, fsdp

_FIRST_FSDP = (
    "the first FSDP (FullyShardedDataParallel), which flattens the parameters: use FSDP2 (fully_shard)"
)
_DDP_OVER_SHARDS = "DDP around tensor parallelism, which hides the shards: use fully_shard in place of DDP"
# By package and class, since importing them would cost every user seconds.
_MODULES = {
    ("torch", "FullyShardedDataParallel"): _FIRST_FSDP,
    ("torch_xla", "XlaFullyShardedDataParallel"): "XLA's FSDP: use DDP or FSDP2",
    ("fairscale", "FullyShardedDataParallel"): "FairScale's FSDP: use FSDP2 (fully_shard)",
    ("fairscale", "ShardedDataParallel"): "FairScale's sharded DDP: use FSDP2 (fully_shard)",
    ("megatron", "MegatronModule"): "Megatron, whose optimizer is out of its reach: use torch's own layouts",
    ("deepspeed", "DeepSpeedEngine"): "a DeepSpeed engine inside another module: watch the engine itself",
}
_ENGINE_FEATURES: dict[str, Callable[[Any], Any]] = {
    "offloading": lambda engine: (
        engine.zero_cpu_offload()
        or engine.zero_nvme_offload_optimizer()
        or getattr(engine.zero_offload_param(), "device", "none") != "none"
    ),
    "pipeline or tensor parallelism": lambda engine: engine.pipeline_parallelism or engine.mpu is not None,
    "mixture of experts": lambda engine: engine.has_moe_layers,
    "ZeRO++": lambda engine: (
        engine.zero_hpz_partition_size() > 1
        or engine.zero_quantized_weights()
        or engine.zero_quantized_nontrainable_weights()
    ),
    "torch_autocast in fp16": lambda engine: (
        engine.torch_autocast_enabled() and engine.torch_autocast_dtype() is torch.float16
    ),
    "compute_grad_norm turned off": lambda engine: not engine.zero_compute_grad_norm(),
    "Muon": lambda engine: "Muon" in type(engine.basic_optimizer).__name__,
}


def refuse_unsupported(watched: Watched) -> None:
    """Raises a UsageError that names the layout, and what to use in its place."""
    modules = [module for model in watched.models.values() for module in model.modules()]
    kinds = {type(module) for module in modules if not _is_untrained_engine(module)}
    names = {(base.__module__.partition(".")[0], base.__name__) for kind in kinds for base in kind.__mro__}
    found = [text for name, text in _MODULES.items() if name in names]
    parameters = watched.parameters.values()
    if any(map(fsdp.is_flattened, parameters)):  # the wrapper itself need not be watched
        found.append(_FIRST_FSDP)
    if any(map(ddp.is_hidden_shard, parameters)):
        found.append(_DDP_OVER_SHARDS)
    for engine in watched.engines:
        try:
            used = [name for name, is_used in _ENGINE_FEATURES.items() if is_used(engine)]
        except AttributeError as error:
            raise UsageError(
                f"the guard needs DeepSpeed 0.20, and cannot read this engine: {error}"
            ) from None
        found += [f"DeepSpeed's {name}: it supports ZeRO stages 0 to 3 without that" for name in used]
    if found:
        raise UsageError(f"the guard cannot protect training with {found[0]}")


def _is_untrained_engine(module: Any) -> bool:
    """Such as a reference model's."""
    return vars(module).get("basic_optimizer", ...) is None
