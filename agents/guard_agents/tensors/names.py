"""Names modules and tensors as the unwrapped model would, whatever wraps it."""

from collections.abc import Iterable, Iterator

from torch import nn

from guard_agents.libraries import adapters_of
from guard_agents.torch_internals.modules import own_modules

# Matched by class name, since importing these classes would cost every user seconds.
_WRAPPED_CHILD = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}


class Wrapper:
    """The contract for a library's module that only wraps the real one."""

    @staticmethod
    def child_of(module: nn.Module) -> str | None:
        """Return the attribute that holds the real module, or None if this is no such wrapper."""
        raise NotImplementedError


def wrapped_child(module: nn.Module) -> str | None:
    """The attribute that holds the real module, if this one only wraps it."""
    return _wrapped_child(module, adapters_of(Wrapper))


def has_wrappers(modules: Iterable[nn.Module]) -> bool:
    """Tell whether any of these only wraps another."""
    wrappers = adapters_of(Wrapper)
    return any(_wrapped_child(module, wrappers) for module in modules)


def _wrapped_child(module: nn.Module, wrappers: list[type[Wrapper]]) -> str | None:
    for kind in type(module).__mro__:
        if kind.__name__ in _WRAPPED_CHILD and kind.__module__.startswith("torch."):
            return _WRAPPED_CHILD[kind.__name__]
    for wrapper in wrappers:
        if child := wrapper.child_of(module):
            return child
    return None


def unwrap(module: nn.Module) -> nn.Module:
    while (child := wrapped_child(module)) is not None:
        module = getattr(module, child)
    return module


def plain_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules(remove_duplicate=False)`, with wrappers at any depth left out."""
    module = unwrap(module)
    yield name, module
    for child_name, child in own_modules(module).items():
        if child is not None:
            yield from plain_modules(child, join(name, child_name))


def plain_key(module: nn.Module, key: str) -> str:
    """A key of `module.state_dict()` without its wrappers' parts. Real names that look like them stay."""
    kept = []
    current: nn.Module | None = module
    for part in key.split("."):
        while current is not None and (child := wrapped_child(current)) and part != child:
            current = getattr(current, child)  # an activation wrapper leaves its own part out of the keys
        if current is None or part != wrapped_child(current):
            kept.append(part)
        current = None if current is None else own_modules(current).get(part)
    return ".".join(kept)


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name
