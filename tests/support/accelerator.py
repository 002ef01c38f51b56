"""A stand-in for a GPU: a PrivateUse1 device whose memory is the host's, and whose kernels are the CPU's.

As CUDA does, it refuses to mix its tensors with the CPU's, has a generator of its own, and runs the backward
pass in another thread. It notes each call for which the host would wait. It has no streams, events or pinned
memory. A process cannot get rid of it, so use it only through `device_job.on_devices`.
"""

import contextlib
import functools
import sys
import threading
import traceback
import types

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

DEVICE = "standin"
aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_LOWERED_BY_AUTOCAST = ("linear", "mm", "addmm", "bmm", "matmul", "conv2d")
_WIDENED_BY_AUTOCAST = ("mse_loss", "layer_norm", "cross_entropy_loss", "exp")
_generator = torch.Generator()
_libraries = []
_waits = {}
refusals = []
"""The stack of each operation that was refused. The guard goes on past its own errors, which hides them."""


@contextlib.contextmanager
def waits():
    """A list that grows by the caller's place, each time that this thread would wait for the device.

    That is a read, and also a copy to the device without `non_blocking`, after which CUDA synchronizes.
    """
    thread = threading.get_ident()
    _waits[thread] = places = []
    try:
        yield places
    finally:
        del _waits[thread]


def overwrite(tensor):
    """What the next run of a CUDA graph does to an output of the last: any use of it then raises."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    tensor.untyped_storage().is_overwritten = True


def _wait():
    if (places := _waits.get(threading.get_ident())) is not None:
        callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next(each for each in callers if each.f_globals["__name__"] != __name__)
        places.append(f"{caller.f_globals['__name__']}.{caller.f_code.co_name}")


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE


def _point_at(tensor, host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    storage.host = memory  # which lives as long as any tensor has this storage
    layout = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *layout)


def _on_device(host):
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _on_host(tensor):
    if hasattr(tensor.untyped_storage(), "is_overwritten"):
        _refuse("accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run")
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(tensor.untyped_storage().host, *layout)


def _refuse(text):
    refusals.append("".join([*traceback.format_stack(limit=12), text]))
    raise RuntimeError(text)


def _check_devices(op, arguments):
    for argument, value in arguments:
        if argument.name == "indices" and op.overloadpacket in (aten.index, aten._index_put_impl_):
            if any(index is not None and (index.is_cpu or index.dtype is torch.bool) for index in value):
                _wait()
            continue
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        takes_a_number = not (is_written or argument.name in ("found_inf", "grad_scale"))
        for each in value if isinstance(value, list | tuple) else [value]:
            is_foreign = isinstance(each, torch.Tensor) and not _is_ours(each)
            if is_foreign and not (takes_a_number and each is value and each.dim() == 0):
                _refuse(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"{DEVICE}:0 and {each.device}! (argument {argument.name} of {op})"
                )


@contextlib.contextmanager
def _own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _run(op, *args, **kwargs):
    """Any operation: the CPU's kernel, on CPU tensors over the same memory."""
    if op.is_view or op.overloadpacket is aten.set_:
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    schema = op._schema.arguments
    arguments = [*zip(schema, args, strict=False), *((a, kwargs[a.name]) for a in schema if a.name in kwargs)]
    _check_devices(op, arguments)
    if op is not aten.index.Tensor and {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {
        *op.tags
    }:
        _wait()
    given = {}

    def alias(tensor):
        host = _on_host(tensor) if _is_ours(tensor) else tensor
        given[id(host)] = tensor, host
        return host

    def result(host):
        if id(host) not in given:
            return _on_device(host)
        tensor = given[id(host)][0]
        is_resized = (tensor.shape, tensor.stride()) != (host.shape, host.stride())
        return _point_at(tensor, host) if is_resized else tensor

    # A number that torch wrapped in a tensor arrives as a number, which only another overload takes.
    is_unwrapped = any(str(a.type) == "Tensor" and not torch.is_tensor(value) for a, value in arguments)
    kernel = op.overloadpacket if is_unwrapped else op
    args, kwargs = tree_map_only(torch.Tensor, alias, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    with _own_generator() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext():
        return tree_map_only(torch.Tensor, result, kernel(*args, **kwargs))


def _copy(source, target, non_blocking=False):
    if _is_ours(source) != _is_ours(target) and not non_blocking:
        _wait()
    (_on_host(target) if _is_ours(target) else target).copy_(_on_host(source) if _is_ours(source) else source)
    return target


def _clone_storage(storage, clone):
    """The device has no allocator, which `copy.deepcopy` would use."""
    if storage.device.type != DEVICE:
        return clone(storage)
    return _on_device(torch.empty(0, dtype=torch.uint8).set_(storage.host.clone())).untyped_storage()


def _autocast(op, dtype, *args, **kwargs):
    def cast(tensor):
        is_eligible = _is_ours(tensor) and tensor.is_floating_point() and tensor.dtype is not torch.float64
        return tensor.to(dtype or torch.get_autocast_dtype(DEVICE)) if is_eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        return op(*tree_map_only(torch.Tensor, cast, args), **kwargs)


def _device_module():
    """What `torch.cuda` is for CUDA."""
    module = types.ModuleType(f"torch.{DEVICE}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        device=lambda device: contextlib.nullcontext(),
        synchronize=lambda device=None: _wait(),
        manual_seed_all=_generator.manual_seed,
        get_rng_state=lambda device=None: _generator.get_state(),
        set_rng_state=lambda state, device=None: _generator.set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module


def install():
    backend_registration._setup_privateuseone_for_python_backend(DEVICE, _device_module())
    torch.UntypedStorage.clone = functools.partialmethod(_clone_storage, torch.UntypedStorage.clone)
    every, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([every, library])
    every.fallback(_run, "PrivateUse1")
    every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    # Torch would put these together from their `out` variants, at several times the cost.
    for name in torch._C._dispatch_get_registrations_for_dispatch_key(
        "CompositeExplicitAutogradNonFunctional"
    ):
        if name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            library.impl(op, functools.partial(_run, op), "PrivateUse1")
    library.impl("_copy_from", _copy, "PrivateUse1")
    for names, dtype in ((_LOWERED_BY_AUTOCAST, None), (_WIDENED_BY_AUTOCAST, torch.float32)):
        for name in names:
            library.impl(
                name, functools.partial(_autocast, getattr(aten, name).default, dtype), "AutocastPrivateUse1"
            )
