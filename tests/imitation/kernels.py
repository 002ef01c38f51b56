"""Runs torch's CUDA operators with the CPU's kernels, since the imitation's device memory is host memory."""

import contextlib
import ctypes
import functools
import random
import threading
import traceback
import warnings

import torch

from tests.imitation import library, refusals

aten = torch.ops.aten
CPU = torch.device("cpu")

noisy_share = 0.0

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_NEED_NO_KERNEL = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "_efficientzerotensor"),
    *("view", "view_as_real", "view_as_complex", "as_strided", "unfold", "_reshape_alias"),
    *("is_pinned", "_pin_memory", "_local_scalar_dense", "_fused_sdp_choice"),
}
_NOISY = {
    *("mm", "addmm", "bmm", "baddbmm", "convolution_backward"),
    *("index_add", "index_add_", "scatter_add", "scatter_add_", "embedding_dense_backward"),
}
_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_SHARE_OF_NOISY_ELEMENTS = 0.25

_noise = random.Random()
_drawing = threading.Lock()
_captured = []
"""What graphs replay, by the number that the native side knows it under."""
_registrations = torch.library.Library("aten", "IMPL")


def install(_torch_module):
    """Replace every CUDA kernel. It does not start CUDA, so the process may still fork."""
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, name = qualified.partition("::")
            if namespace == "aten" and name.partition(".")[0] not in _NEED_NO_KERNEL:
                _registrations.impl(name, functools.partial(_run, name), "CUDA", allow_override=True)
        _registrations.impl("copy_", _copy, "CUDA")


def _run(name, /, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        return _operator(name)(args, kwargs)


def _copy(target, source, non_blocking=False):
    """Leave copies between devices to torch, which makes them with `cudaMemcpyAsync`."""
    if target.device == source.device:
        return _run("copy_", target, source)
    with torch._C.DisableTorchFunction():
        return aten.copy_.default.redispatch(_CPU_KERNEL, target, source, non_blocking)


@ctypes.CFUNCTYPE(None, ctypes.c_long)
def _replay(number):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode():
        _captured[number]()


class Operator:
    """One overload of an operator, as it behaves on a GPU."""

    def __init__(self, name):
        self.name, _, overload = name.partition(".")
        self.op = getattr(getattr(aten, self.name), overload or "default")
        self.parameters = self.op._schema.arguments
        self.tensor_names = {each.name for each in self.parameters if str(each.type) == "Tensor"}
        self.written_names = {each.name for each in self.parameters if each.is_write}
        tags = set(self.op.tags)
        self.draws = torch.Tag.nondeterministic_seeded in tags
        self.reads_values = bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})

    def __call__(self, args, kwargs):
        arguments = dict(zip((each.name for each in self.parameters), args, strict=False)) | kwargs
        tensors = _tensors_in(list(arguments.values()))
        if self.name.startswith("_foreach") and len({(each.device, each.dtype) for each in tensors}) > 1:
            return self.op.redispatch(_CPU_KERNEL, *args, **kwargs)  # torch's loop, with a kernel for each
        device = self._device_of(arguments, tensors)
        with torch.cuda.device(device):
            result = self._launch(arguments, device)
            if self._makes_host_wait(arguments):
                torch.cuda.current_stream().synchronize()
        if self.name.startswith("_foreach") and "self" in self.written_names:  # these count their own writes
            torch._C._increment_version([each for each in arguments["self"] if not each.is_inference()])
        return result

    def _device_of(self, arguments, tensors):
        """Raise as CUDA does for tensors of another device, except for indices and numbers on the host."""
        device = next((each.device for each in tensors if each.is_cuda), arguments.get("device"))
        for name, value in arguments.items():
            takes_a_number = name not in self.written_names and name not in ("found_inf", "grad_scale")
            for tensor in _tensors_in(value):
                is_number = takes_a_number and tensor is value and tensor.dim() == 0
                if tensor.device != device and not (tensor.is_cpu and (is_number or name == "indices")):
                    _refuse(
                        "Expected all tensors to be on the same device, but found at least two devices, "
                        f"{device} and {tensor.device}! (argument {name} of {self.op})"
                    )
        return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device

    def _makes_host_wait(self, arguments):
        if isinstance(arguments.get("indices"), list):
            return any(each.is_cpu or each.dtype is torch.bool for each in _tensors_in(arguments["indices"]))
        return self.reads_values

    def _launch(self, arguments, device):
        """On a stuck or capturing stream, it gives results of the right shape and changes no argument."""
        stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(device.index))
        runs_now = library().imitation_launch(stream, _replay, ctypes.c_long(len(_captured)))
        is_captured = not runs_now and torch.cuda.is_current_stream_capturing()  # raises for a broken device
        on_host = {name: _mapped(value, _on_host) for name, value in arguments.items()}
        if runs_now:
            given, results = on_host, self._compute(on_host, device)
        else:
            given = on_host | {name: _mapped(on_host[name], torch.clone) for name in self._written(on_host)}
            results = self._compute(given, None)
        pairs = zip(_tensors_in(list(given.values())), _tensors_in(list(arguments.values())), strict=True)
        originals = {id(alias): tensor for alias, tensor in pairs}
        outputs = _mapped(results, lambda result: _on_device(result, originals.get(id(result)), device))
        if is_captured:
            targets = _mapped(outputs, _on_host)
            _captured.append(functools.partial(self._compute_into, targets, on_host, device))
        return outputs

    def _written(self, arguments):
        """Return the names of what it writes to. The schema of batch norm leaves out the statistics."""
        return [name for name in arguments if name in self.written_names or name.startswith("running_")]

    def _compute_into(self, targets, arguments, device):
        results = self._compute(arguments, device)
        for target, result in zip(_tensors_in(targets), _tensors_in(results), strict=True):
            target.copy_(result)

    def _compute(self, arguments, device):
        """Run the CPU's kernel. With no device it is a dry run, which leaves the device's generator alone."""
        arguments = arguments | ({"device": CPU} if "device" in arguments else {})
        generator = arguments.pop("generator", None)
        with _drawing_as(device, generator) if self.draws else contextlib.nullcontext():
            results = self._call_kernel(arguments)
        is_noisy = self.name in _NOISY and not torch.are_deterministic_algorithms_enabled()
        if is_noisy and _noise.random() < noisy_share:
            _mapped(results, _flip_last_bits)
        return results

    def _call_kernel(self, arguments):
        # Only CUDA's softmax widens half precision by itself.
        if arguments.get("half_to_float"):
            return self.op(arguments["self"].float(), arguments["dim"], False)
        if "input_dtype" in arguments and "softmax" in self.name:
            wide = arguments | {"input_dtype": arguments["output"].dtype}
            return self.op(**wide).to(arguments["input_dtype"])
        # A number that torch wrapped in a tensor arrives as a number, which only another overload takes.
        is_unwrapped = any(not torch.is_tensor(arguments[name]) for name in self.tensor_names)
        return (self.op.overloadpacket if is_unwrapped else self.op)(**arguments)


_operator = functools.cache(Operator)


def _refuse(message):
    refusals.append("".join([*traceback.format_stack(limit=16), message]))
    raise RuntimeError(message)


def _tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _mapped(value, function):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(item, function) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def _on_host(tensor):
    """Return a CPU tensor over the same memory. Like a kernel's pointer, it does not keep that alive."""
    if not tensor.is_cuda:
        return tensor
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=CPU).set_(memory, *layout)


def _on_device(result, original, device):
    """Return a kernel's result on the device. `original` is the argument that it was written to, if any."""
    if original is None:
        output = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)
    elif original.shape != result.shape:
        output = original.resize_(result.shape)
    else:
        return original
    _on_host(output).copy_(result)
    return output


@contextlib.contextmanager
def _drawing_as(device, generator):
    """Have the CPU's kernels draw what follows from the seed and the offset of the device's generator."""
    with _drawing:
        own_state = torch.get_rng_state()
        if device is not None:
            generator = generator or torch.cuda.default_generators[device.index]
            offset = generator.get_offset()
            generator.set_offset(offset + 4)  # Philox moves in fours
            torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
        try:
            yield
        finally:
            torch.set_rng_state(own_state)


def _flip_last_bits(tensor):
    if tensor.is_floating_point():
        generator = torch.Generator().manual_seed(_noise.getrandbits(63))
        is_chosen = torch.rand(tensor.shape, generator=generator, device=CPU) < _SHARE_OF_NOISY_ELEMENTS
        is_chosen &= tensor.isfinite() & (tensor != 0)
        tensor.view(_INTEGER_OF_SIZE[tensor.element_size()]).bitwise_xor_(is_chosen)
