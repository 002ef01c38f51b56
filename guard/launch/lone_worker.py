"""Hides torchrun's variables from a job of one worker, since many scripts take a set `RANK` to mean NCCL."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

_PREFIXES = ("MASTER_", "TORCHELASTIC_", "ROLE_", "GROUP_")
_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK")
_NEEDED_VARIABLE = "GUARD_NEEDS_RANK"
"""It is set for a script that starts again because it failed without the variables."""


class WithheldVariables:
    """Takes the variables out of the environment until the script makes a process group from them."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}

    def withhold(self) -> None:
        """Call this before the script runs. It does nothing if the script has already missed a variable."""
        if os.environ.pop(_NEEDED_VARIABLE, None):
            return
        for name in list(os.environ):
            if name in _NAMES or name.startswith(_PREFIXES):
                self._values[name] = os.environ.pop(name)
        wrapt.register_post_import_hook(self._watch_rendezvous, "torch.distributed.distributed_c10d")

    def explain(self, error: BaseException) -> bool:
        """Return whether the error, or one that led to it, comes from reading a withheld variable."""
        seen: list[BaseException] = []
        link: BaseException | None = error
        while link is not None and link not in seen:
            if isinstance(link, KeyError) and any(link.args == (name,) for name in self._values):
                return True
            seen.append(link)
            link = link.__cause__ or link.__context__
        return False

    def _watch_rendezvous(self, module: ModuleType) -> None:
        # Every way to make a default process group goes through this name.
        wrapt.wrap_function_wrapper(module, "rendezvous", self._rendezvous)

    def _rendezvous(
        self, rendezvous: Callable[..., Any], _: None, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        url = arguments[0] if arguments else keywords["url"]
        if url.startswith("env://"):
            self._give_back()
        return rendezvous(*arguments, **keywords)

    def _give_back(self) -> None:
        if "MASTER_PORT" in os.environ:  # the script hosts a store of its own
            self._values.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        for name, value in self._values.items():
            os.environ.setdefault(name, value)
        self._values.clear()


def without_withholding(environment: dict[str, str]) -> dict[str, str]:
    """Return the environment in which a script that starts again keeps the variables."""
    return environment | {_NEEDED_VARIABLE: "1"}
