"""Hides torchrun's variables from a job of one worker, since many scripts take a set `RANK` to mean NCCL."""

import os
import sys
import traceback

_PREFIXES = ("MASTER_", "TORCHELASTIC_", "ROLE_", "GROUP_")
_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK")
_ONLY_ASKING = ("collections.abc", "os")
"""The modules of `os.environ.get`, of `in` and of `os.getenv`."""


def withhold_rank_variables() -> None:
    """They come back when the script cannot do without: it subscripts one, or makes a process group."""
    names = [name for name in os.environ if name in _NAMES or name.startswith(_PREFIXES)]
    withheld, plain = {name: os.environ.pop(name) for name in names}, type(os.environ)

    def look_up(environment: "os._Environ[str]", name: str) -> str:
        if name in withheld and name not in list(environment) and _insists():
            os.environ.__class__ = plain
            if "MASTER_PORT" in os.environ:  # the script hosts a store of its own
                withheld.pop("TORCHELASTIC_USE_AGENT_STORE", None)
            os.environ.update(withheld | dict(os.environ))
        return plain.__getitem__(environment, name)

    os.environ.__class__ = type(plain.__name__, (plain,), {"__getitem__": look_up})


def _insists() -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe(2)))
    if next(modules) not in _ONLY_ASKING:
        return True
    return (
        next((name for name in modules if name not in _ONLY_ASKING), None) == "torch.distributed.rendezvous"
    )
