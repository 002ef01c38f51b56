"""How a generated program tells the oracles what it saw. It imports this as `observe`.

Observing must not change what the guard does. So nothing here keeps state, holds a tensor or adds a hook,
and within a step the weights are read as raw memory, with no operation of torch's. The trace goes to mapped
memory, since the guard does not repeat a step that writes to a file.
"""

import ctypes
import functools
import json
import mmap
import os
import random
import signal
import sys
import zlib
from pathlib import Path

import numpy as np
import torch

_TRACE_BYTES = 2**23


def start(folder):
    """Open this rank's trace, and have torch's optimizers report the rate with which they really update."""
    global _trace
    path = Path(folder, f"trace-{os.environ.get('RANK', 0)}.jsonl")
    with path.open("a+b") as file:
        file.truncate(_TRACE_BYTES)
        _trace = mmap.mmap(file.fileno(), _TRACE_BYTES)
    _trace.seek(_trace.find(b"\0"))
    for kernel in ("sgd", "adam", "adamw", "rmsprop"):
        module = sys.modules[f"torch.optim.{kernel}"]
        setattr(module, kernel, _reporting_rate(getattr(module, kernel)))
    _note("start")


def begin(name, step, model):
    _note("begin", name=name, step=step, weights=_weights(model))


def updating(model):
    _note("updating", weights=_weights(model))


def rate(value):
    _note("rate", rate=float(value))


def updated(model):
    _note("updated", weights=_weights(model))


def end(step, loss, model):
    _note("end", step=step, loss=loss, weights=_weights(model))


def wrote(model):
    """Say that the script has just made a write which no rollback may cross."""
    _note("wrote", weights=_weights(model))


def finish(name, **variables):
    """Record all that a training has left behind."""
    model = variables["model"]
    variables["generators"] = {
        "torch": torch.get_rng_state(),
        "numpy": np.random.get_state(),
        "python": hash(random.getstate()[1]),
    }
    is_finite = all(_local(tensor).isfinite().all() for tensor in model.state_dict().values())
    _note("finish", name=name, is_finite=is_finite, values=fingerprints(variables))


def rate_factor():
    """Return the share of a faulty rate at which this run trains, as if it had been tuned by hand."""
    return float(os.environ.get("RATE_FACTOR", 1))


def die_once(signal_name):
    """End the process, if this start is the one that is to die."""
    if os.environ.get("DIES"):
        sys.stdout.flush()
        del os.environ["DIES"]
        signal.raise_signal(signal.Signals[signal_name])


def fingerprints(value, path=""):
    """Return a short text for each tensor or number inside `value`, by its path."""
    if isinstance(value, torch.Tensor):
        content = _local(value).detach().clone(memory_format=torch.contiguous_format)
        return {path: f"{value.dtype}{list(value.shape)} {_checksum(content):08x}"}
    if isinstance(value, np.ndarray):
        return {path: f"{zlib.crc32(value.tobytes()):08x}"}
    parts = _parts(value)
    if parts is None:
        return {path: repr(value)}
    found = {}
    for key, part in parts.items():
        found |= fingerprints(part, f"{path}/{key}")
    return found


def _parts(value):
    if isinstance(value, torch.nn.Module):
        modules = dict(value.named_modules())
        return {
            **value.state_dict(),
            "grad": {key: weight.grad for key, weight in value.named_parameters()},
            "requires_grad": {key: weight.requires_grad for key, weight in value.named_parameters()},
            "zeros": {
                key: _local(weight) == 0 for key, weight in value.named_parameters() if _is_pruned(weight)
            },
            "training": {key: module.training for key, module in modules.items()},
            "hidden": {key: module.hidden for key, module in modules.items() if hasattr(module, "hidden")},
        }
    if isinstance(value, torch.Generator):
        return {"state": value.get_state()}
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else None


def _is_pruned(weight):
    """A few values may be 0 by chance."""
    return (_local(weight) == 0).float().mean() > 0.25


def _local(tensor):
    return getattr(tensor, "_local_tensor", tensor)


def _checksum(tensor, so_far=0):
    return zlib.crc32(ctypes.string_at(tensor.data_ptr(), tensor.nbytes), so_far)


def _weights(model):
    checksum = 0
    for weight in model.parameters():
        checksum = _checksum(_local(weight), checksum)
    return checksum


def _reporting_rate(kernel):
    @functools.wraps(kernel)
    def reporting(*args, **kwargs):
        rate(kwargs["lr"])
        return kernel(*args, **kwargs)

    return reporting


def _note(event, **fields):
    _trace.write(json.dumps({"event": event, **fields}).encode() + b"\n")


if "TRACES" in os.environ:
    start(os.environ["TRACES"])
