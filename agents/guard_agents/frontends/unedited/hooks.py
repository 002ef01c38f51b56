"""Hooks into torch, from which an unedited script's training is seen.

Every process of the command that imports torch imports this too, so it loads the guard only when one
makes an optimizer or a backward pass.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import get_worker_info
from wrapt import register_post_import_hook

from guard_agents.torch_internals.tensors import has_values

if TYPE_CHECKING:
    from guard_agents.frontends.unedited.script import Script
    from guard_agents.frontends.unedited.start_watch import StartWatch

_ERROR_IF_NONFINITE = 3
"""Its place among the arguments of `clip_grad_norm_`."""

_script: "Script | None" = None
_start_watch: "StartWatch | None" = None
_cannot_load = False
_around_backward: Callable[..., Any] | None = None


def install(_: object = None) -> None:
    """Right after `import torch`, since a script may take these names out of it."""
    wrap(Optimizer, "__init__", _make_optimizer)
    wrap(torch.autograd, "backward", _backward)
    wrap(torch, "save", _save)
    torch.serialization.save = torch.save
    wrap(torch.nn.utils, "clip_grad_norm_", _clip_gradients)
    torch.nn.utils.clip_grad.clip_grad_norm_ = torch.nn.utils.clip_grad_norm_
    wrap(torch.cuda.CUDAGraph, "capture_end", _end_capture)
    if dist.is_available():
        wrap(dist, "init_process_group", _make_group)
        wrap(dist, "destroy_process_group", _destroy_group)
    os.register_at_fork(after_in_child=_after_fork)


def current_script() -> "Script | None":
    """None in a process that is not to be guarded."""
    global _script
    if _script is None and get_worker_info() is None:
        from guard.runs.assignment import Assignment
        from guard_agents.frontends.unedited.script import Script

        if (assignment := Assignment.from_environment()) is not None:
            _script = Script(assignment)
            _watch_steps()
    return _script


def start_anew() -> None:
    """End the trainings so far, and guard later ones under the assignment that the environment now has."""
    global _script
    if _script is not None:
        _script.close()
    _script = None
    current_script()


def active_script() -> "Script | None":
    """Return the script if it is guarded just now. It raises nothing."""
    script = _script or _load_script()
    return script if script is not None and script.is_active else None


def leave_search_alone(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a library's search for a learning rate unguarded, since it diverges on purpose."""
    if (script := active_script()) is None:
        return original(*args, **kwargs)
    with script.left_alone():
        return original(*args, **kwargs)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the original, and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    vars(wrapper)["__prepare_scriptable__"] = lambda: original  # TorchScript cannot compile ours
    setattr(owner, name, wrapper)


def _make_optimizer(original: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if (script := _load_script()) is not None:
        script.made(optimizer)
        _watch_the_start()  # a device mesh makes the group without a call of ours


def _load_script() -> "Script | None":
    global _cannot_load
    try:
        return None if _cannot_load else current_script()
    except Exception as error:  # as when the script's Python lacks something that we import
        _cannot_load = True
        os.write(2, f"guard: the script goes on unguarded: {error!r}\n".encode())
        return None


def _backward(original: Any, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
    if _around_backward is None and not torch.compiler.is_compiling() and _is_real(tensors):
        _load_script()
    if _around_backward is None:
        return original(tensors, grad_tensors, *args, **kwargs)
    return _around_backward(original, tensors, grad_tensors, *args, **kwargs)


def _is_real(roots: Any) -> bool:
    """Nothing is imported during a pass that only counts operations, where tensors get no memory."""
    root = roots[0] if isinstance(roots, list | tuple) and roots else roots
    return isinstance(root, torch.Tensor) and has_values(root)


def _clip_gradients(original: Any, *args: Any, **kwargs: Any) -> Any:
    """With `error_if_nonfinite`, as Fabric sets it, torch would end the script ahead of the veto."""
    if _script is not None and _script.vetoes_every_bad_update:
        if len(args) > _ERROR_IF_NONFINITE:
            args = (*args[:_ERROR_IF_NONFINITE], False, *args[_ERROR_IF_NONFINITE + 1 :])
        kwargs.pop("error_if_nonfinite", None)
    return original(*args, **kwargs)


def _save(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    def write(target: Any) -> None:
        original(obj, target, *args, **kwargs)

    if _script is not None:
        _script.settle()
    write(f) if _script is None else _script.save(obj, f, write)


def _end_capture(original: Any, graph: torch.cuda.CUDAGraph) -> None:
    original(graph)
    if _script is not None:
        _script.after_capture()


def _make_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    _watch_the_start()
    return result


def _is_starting() -> bool:
    return _script is None or _script.is_starting


def _watch_the_start() -> None:
    """Have a hang of several ranks reported before their first update. It raises nothing."""
    global _start_watch
    if _start_watch is not None or not _is_starting():
        return
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return
    with contextlib.suppress(Exception):  # what cannot be imported is reported at the first optimizer
        from guard.runs.assignment import Assignment
        from guard_agents.frontends.unedited.start_watch import StartWatch

        if (assignment := Assignment.from_environment()) is not None:
            _start_watch = StartWatch(assignment, _is_starting)


def _destroy_group(original: Any, group: Any = None) -> None:
    global _start_watch
    if _start_watch is not None and group in (None, dist.group.WORLD):
        _start_watch.stop()
        _start_watch = None
    if _script is not None and group in (None, dist.group.WORLD):
        _script.close()
    original(group)


def _after_fork() -> None:
    """A fork may be a rank that has yet to train. That of a process which trains is left alone."""
    global _script
    if _script is not None and not _script.updates_seen:
        _script = None


def _event(name: str) -> Callable[..., Any]:
    def tell(*arguments: Any) -> Any:
        script = _script or current_script()
        return None if script is None else getattr(script, name)(*arguments)

    return torch.compiler.disable(tell)  # type: ignore[no-any-return]


def _is_torch_optimizer(optimizer: Any) -> bool:
    """A GradScaler steps anything that has `param_groups`, also a wrapper that is no `Optimizer`."""
    return isinstance(optimizer, Optimizer) or isinstance(vars(optimizer).get("optimizer"), Optimizer)


class _MethodCall(threading.local):
    is_running = False
    """A call of `Tensor.backward`, which will report the end of its pass."""


_method_call = _MethodCall()


@functools.cache
def _end_steps_outside_modes(after_backward: Callable[..., Any]) -> None:
    """A step that ends with its backward pass may remove a torch function mode, so not from inside one."""

    def around_method(original: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if _method_call.is_running:  # a mode passes the call on
            return original(loss, *args, **kwargs)
        _method_call.is_running = True
        try:
            result = original(loss, *args, **kwargs)
        finally:
            _method_call.is_running = False
        if _script is not None and _script.in_backward.is_in_use:
            after_backward(loss)
        return result

    wrap(torch.Tensor, "backward", around_method)


@functools.cache
def _watch_steps() -> None:
    global _around_backward
    before, after, backward = _event("before_update"), _event("after_update"), _event("backward")
    scaled, end_round, after_backward = _event("scaled"), _event("end_round"), _event("after_backward")

    def around_backward(
        original: Any, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        backward(tensors, grad_tensors)
        result = original(tensors, grad_tensors, *args, **kwargs)
        if _script is not None and _script.in_backward.is_in_use:
            _end_steps_outside_modes(after_backward)
            if _method_call.is_running:
                return result
        after_backward(tensors)
        return result

    def around_scale(original: Any, scaler: GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled():
            scaled(outputs)
        return original(scaler, outputs)

    def around_step(
        original: Any, scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        if _script is None or not scaler.is_enabled() or not _is_torch_optimizer(optimizer):
            return original(scaler, optimizer, *args, **kwargs)
        with _script.turn(optimizer, scaler):
            return original(scaler, optimizer, *args, **kwargs)

    def around_update(original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        end_round()

    def watch_sharded_scaler(module: Any) -> None:
        """The first FSDP's scaler has these two methods of its own."""
        wrap(module.ShardedGradScaler, "scale", around_scale)
        wrap(module.ShardedGradScaler, "update", around_update)

    def around_bce(original: Any, input: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        """torch raises on NaN here, and on a GPU that ends the process. As a NaN loss it can be vetoed."""
        if _script is None or not _script.vetoes_updates:
            return original(input, target, *args, **kwargs)
        loss = original(input.nan_to_num(0.5), target.nan_to_num(0.5), *args, **kwargs)
        poison = (input.detach() + target.detach()) * 0
        return loss + (poison if loss.dim() else poison.sum())

    def around_exit(original: Any, code: Any = None) -> None:
        """No exit handler is told the exit code."""
        if _script is not None and code not in (None, 0):
            _script.note_exit(code)
        original(code)

    wrap(sys, "exit", around_exit)
    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)
    _around_backward = around_backward
    wrap(torch.nn.functional, "binary_cross_entropy", around_bce)
    wrap(GradScaler, "scale", around_scale)
    wrap(GradScaler, "step", torch.compiler.disable(around_step, recursive=False))
    wrap(GradScaler, "update", around_update)
    register_post_import_hook(watch_sharded_scaler, "torch.distributed.fsdp.sharded_grad_scaler")
