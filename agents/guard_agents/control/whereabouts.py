"""Reads from the training thread's stack where it is, and what it waits in."""

import sysconfig
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch

import guard
from guard.records import Wait
from guard_agents.comm.waits import Waiter

_STACK_DEPTH = 12
_SCRIPT_FRAMES = 4
_CODE_CHARACTERS = 100
_TORCH = f"{Path(torch.__file__).parent}/"
_GUARD = (f"{Path(guard.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_STANDARD_LIBRARY = (f"{sysconfig.get_path('stdlib')}/", "<frozen ")
_PACKAGE_FOLDERS = ("/site-packages/", "/dist-packages/")
_GUARD_COLLECTIVES = f"{Path(__file__).parents[1]}/comm/"
_WRAPPERS = (f"{_TORCH}nn/parallel/distributed.py", f"{_TORCH}distributed/fsdp/")
_TORCH_COLLECTIVES = tuple(
    f"{_TORCH}distributed/{file}"
    for file in ("distributed_c10d.py", "_functional_collectives.py", "utils.py")
)
"""Not all of torch.distributed, in which a checkpoint also waits for storage."""
_COMPILER_FILES = (
    "_dynamo/convert_frame.py",
    "_inductor/compile_fx.py",
    "utils/cpp_extension.py",
    "triton/compiler/compiler.py",
    "triton/runtime/autotuner.py",
)
_DEBUGGER_FILES = ("/bdb.py", "/pdb.py", "/pydevd.py")


@dataclass(frozen=True)
class Whereabouts:
    """Where a thread is. It holds text alone, and so keeps none of the script's tensors alive."""

    site: str = ""
    """The user's innermost `file:line`."""
    code: str = ""
    wait: Wait | None = None
    stack: str = ""
    is_compiling: bool = False
    is_in_debugger: bool = False


def whereabouts_of(frame: FrameType) -> Whereabouts:
    """Describe the thread whose innermost frame this is."""
    stack = traceback.extract_stack(frame)
    files = [entry.filename for entry in stack]
    # A trainer that is installed as a package has no script outside it.
    own = [entry for entry in stack if not _is_plumbing(entry.filename)] or stack
    own = [entry for entry in own if not _is_installed(entry.filename)] or own
    innermost = stack[-_STACK_DEPTH:]
    leading_there = [entry for entry in own if not any(entry is inner for inner in innermost)]
    return Whereabouts(
        site=f"{own[-1].filename}:{own[-1].lineno}",
        code=(own[-1].line or "")[:_CODE_CHARACTERS],
        wait=_wait_of(frame, files),
        stack="".join(traceback.format_list(leading_there[-_SCRIPT_FRAMES:] + innermost)),
        is_compiling=any(file.endswith(_COMPILER_FILES) for file in files),
        is_in_debugger=any(file.endswith(_DEBUGGER_FILES) for file in files),
    )


def _wait_of(frame: FrameType, files: list[str]) -> Wait | None:
    running = {outer.f_code for outer, _ in traceback.walk_stack(frame)}
    if Waiter.for_device.__code__ in running:
        return Wait.DEVICE
    if Waiter.for_collective.__code__ in running or files[-1].startswith(_GUARD_COLLECTIVES):
        return Wait.GUARD
    if any(file.startswith(f"{_TORCH}utils/data/") for file in files):
        return Wait.LOADER
    if files[-1].startswith(f"{_TORCH}autograd/"):
        return Wait.BACKWARD
    if not files[-1].startswith((*_TORCH_COLLECTIVES, *_WRAPPERS)):
        is_saving = any("save" in code.co_name and _is_of_a_writer(code.co_filename) for code in running)
        return Wait.SAVE if is_saving else None
    for file in reversed(files):
        if file.startswith(_WRAPPERS):
            return Wait.WRAPPER
        if not file.startswith(_TORCH):
            return Wait.GUARD if file.startswith(_GUARD_COLLECTIVES) else Wait.COLLECTIVE
    return Wait.COLLECTIVE


def _is_of_a_writer(file: str) -> bool:
    return (
        file.startswith((f"{_TORCH}serialization.py", f"{_TORCH}distributed/checkpoint/"))
        or "/safetensors/" in file
    )


def _is_plumbing(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and not _is_installed(file)
    return is_standard or file.startswith((_TORCH, *_GUARD))


def _is_installed(file: str) -> bool:
    return any(folder in file for folder in _PACKAGE_FOLDERS)
