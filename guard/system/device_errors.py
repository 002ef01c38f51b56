"""Tells the errors of a GPU or a collective from those of the Python code, without importing torch.

The texts are those of `cudaGetErrorString`, `ncclGetErrorString`, torch's ProcessGroupNCCL and gloo.
torch's exception classes say little: `AcceleratorError` is raised for ECC errors and for bad indices alike.
"""

import re
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from guard.errors import GuardError


class GpuUnavailable(GuardError):
    """The job gave this worker a GPU, and torch cannot see it."""


class Cause(Enum):
    """Ordered so that an earlier one explains a later one."""

    HARDWARE = "hardware"
    """This worker's GPU or its driver failed."""
    PROGRAM = "program"
    """The script broke the CUDA context or misused NCCL, and would do so again."""
    LIBRARY = "library"
    """A kernel of cuBLAS, cuDNN or their kin failed, which is often the first sign of a failed GPU."""
    NO_GPU = "no_gpu"
    """The host's fault if the worker was given a GPU, and otherwise the script's."""
    TIMEOUT = "timeout"
    """NCCL's watchdog gave up waiting for the other ranks."""
    LINK = "link"
    """NCCL or NVLink failed, here or because another rank died."""
    PEER = "peer"
    """A connection of gloo or of the store broke, which is what the end of another rank looks like."""


class DeviceError(NamedTuple):
    """An error after which this process can train no further. It is never a batch's to be skipped."""

    cause: Cause
    summary: str
    """The line of the message that shows the cause."""


_CUDA = r"\b(?:CUDA|HIP)\b.*"
_STATUS = r"\b(?:CU|HIP)(?:BLAS|DNN|SPARSE|RAND)_STATUS_"
_PATTERNS = {
    Cause.HARDWARE: r"\b(?:ECC|NVLink) error|ECC_UNCORRECTABLE"
    r"|\bGPU is lost|fallen off the bus|CUDA unknown error"
    rf"|{_CUDA}(?:unspecified launch failure|launch timed out|hardware stack error|: unknown error"
    r"|busy or unavailable|system not yet initialized)",
    Cause.PROGRAM: r"device-side assert triggered|nccl(?:InvalidUsage|InvalidArgument)"
    rf"|{_CUDA}(?:illegal memory access|illegal instruction|misaligned address)"
    r"|NCCL error.*invalid (?:usage|argument)|(?:Cuda failure|watchdog thread).*out of memory"
    r"|Failed to CUDA (?:calloc|malloc)",
    Cause.LIBRARY: rf"{_STATUS}(?:EXECUTION_FAILED|MAPPING_ERROR|LAUNCH_FAILURE)|CUFFT_EXEC_FAILED",
    Cause.NO_GPU: r"No (?:CUDA|HIP) GPUs are available|no CUDA-capable device|Found no NVIDIA driver"
    r"|NCCL is only supported with GPUs|CUDA driver initialization failed",
    Cause.TIMEOUT: r"Watchdog caught collective operation timeout",
    Cause.LINK: r"\bNCCL (?:error|timeout|communicator was aborted)|watchdog thread terminated"
    r"|nccl(?:System|Internal|Remote|UnhandledCuda)Error|Invalid access of peer GPU memory",
    Cause.PEER: r"gloo.*(?:Connection (?:closed|reset|refused)|Broken pipe|Timed out"
    r"|Socket (?:unexpectedly )?closed)|NCCL.*(?:remote process exited|aborted)",
}
_VAGUE_FAILURE = re.compile(
    rf"{_STATUS}(?:INTERNAL_ERROR|NOT_INITIALIZED)|CUFFT_INTERNAL_ERROR"
    r"|CUSOLVER_STATUS_(?:EXECUTION_FAILED|INTERNAL_ERROR)(?!.*NaN)"
)
_FROM_CUDA = re.compile(r"\b(?:CUDA|HIP|cuDNN|cuFFT|cusolver) (?:driver |runtime )?error|Triton Error", re.I)
_CLASSES = {"DistBackendError": Cause.LINK, "DistNetworkError": Cause.PEER, "DistStoreError": Cause.PEER}
# NCCL gives its reason a few lines down. What follows is a C++ stack, or a dump of the user's data.
_READ_CHARACTERS = 4000
_SUMMARY_CHARACTERS = 300


def device_error(error: BaseException) -> DeviceError | None:
    """What the exception, or one that it wraps, says of the device. Running out of memory says nothing."""
    found = filter(None, map(_of_one, _chain(error)))
    return min(found, key=lambda each: list(Cause).index(each.cause), default=None)


def is_loss_of_peer(error: BaseException) -> bool:
    """Whether a collective has failed, with no sign that this worker's own device has."""
    found = device_error(error)
    return found is not None and found.cause in (Cause.TIMEOUT, Cause.LINK, Cause.PEER)


def device_error_in(message: str) -> DeviceError | None:
    """The same for a message, such as the last words of a process that NCCL's watchdog aborted."""
    lines = message[:_READ_CHARACTERS].splitlines()
    for cause, pattern in _PATTERNS.items():
        for line in lines:
            if re.search(pattern, line, re.IGNORECASE):
                return DeviceError(cause, line.strip().removeprefix("what():").lstrip()[:_SUMMARY_CHARACTERS])
    return None


def vague_library_error(error: BaseException) -> DeviceError | None:
    """Return a failure of cuBLAS or its kin that a process may survive, as when it was short of memory.

    `device_error` leaves these out. But if one has ended a process, the GPU may be why.
    """
    for line in _lines_of(error):
        if _VAGUE_FAILURE.search(line):
            return DeviceError(Cause.LIBRARY, line.strip()[:_SUMMARY_CHARACTERS])
    return None


def is_from_cuda(error: BaseException) -> bool:
    """Return whether CUDA or one of its libraries has raised it, for any reason but a lack of memory."""
    return any(_FROM_CUDA.search(line) and "out of memory" not in line for line in _lines_of(error))


def _lines_of(error: BaseException) -> Iterator[str]:
    for link in _chain(error):
        yield from _message_of(link)[:_READ_CHARACTERS].splitlines()


def _message_of(error: BaseException) -> str:
    """Return its text, if it is of a class that torch raises."""
    if not isinstance(error, RuntimeError | ValueError):
        return ""
    try:
        return str(error)
    except Exception:  # the user's own __str__
        return ""


def _of_one(error: BaseException) -> DeviceError | None:
    if isinstance(error, GpuUnavailable):
        return DeviceError(Cause.NO_GPU, str(error))
    message = _message_of(error)
    found = device_error_in(message)
    if found is None and (cause := _CLASSES.get(type(error).__name__)):
        return DeviceError(cause, message.partition("\n")[0][:_SUMMARY_CHARACTERS])
    return found


def _chain(error: BaseException) -> Iterator[BaseException]:
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        if (each := pending.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            pending += [each.__context__, each.__cause__]
            if isinstance(each, BaseExceptionGroup):
                pending += each.exceptions
