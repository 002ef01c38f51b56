"""Refuses the layouts under which the guard's promises would silently not hold."""

from guard.errors import UsageError
from guard_agents.model.engines import engines_among
from guard_agents.model.watched import Watched
from guard_agents.torch_internals import ddp, fsdp

_FIRST_FSDP = (
    "FSDP1 (FullyShardedDataParallel) and run its steps again: use FSDP2 (fully_shard), "
    "or `guard exec` with no call of the guard"
)
_DDP_OVER_SHARDS = "DDP around tensor parallelism, which hides the shards: use fully_shard in place of DDP"
# By package and class, since importing them would cost every user seconds.
_MODULES = {
    ("torch_xla", "XlaFullyShardedDataParallel"): "XLA's FSDP: use DDP or FSDP2",
    ("fairscale", "FullyShardedDataParallel"): "FairScale's FSDP: use FSDP2 (fully_shard)",
    ("fairscale", "ShardedDataParallel"): "FairScale's sharded DDP: use FSDP2 (fully_shard)",
    ("megatron", "MegatronModule"): "Megatron, whose optimizer is out of its reach: use torch's own layouts",
}


def refuse_unsupported(watched: Watched, *, can_replay: bool) -> None:
    """Raises a UsageError that names the layout, and what to use in its place."""
    modules = [module for model in watched.models.values() for module in model.modules()]
    kinds = {type(module) for module in modules}
    names = {(base.__module__.partition(".")[0], base.__name__) for kind in kinds for base in kind.__mro__}
    found = [text for name, text in _MODULES.items() if name in names]
    parameters = watched.parameters.values()
    if any(map(fsdp.is_flattened, parameters)) and (can_replay or not watched.flat_handles):
        found.append(_FIRST_FSDP)
    if any(map(ddp.is_hidden_shard, parameters)):
        found.append(_DDP_OVER_SHARDS)
    if engines_among(modules):
        found.append("an engine inside another module: watch the engine itself")
    for engine in watched.engines:
        found += engine.unsupported()
    if found:
        raise UsageError(f"the guard cannot protect training with {found[0]}")
