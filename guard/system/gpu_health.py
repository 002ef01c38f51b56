"""What NVIDIA's driver knows against this host's GPUs. It needs the nvidia-ml-py package."""

import contextlib
import functools
import importlib
from collections import defaultdict
from typing import Any

_MOST_EVENTS = 64


class _Monitor:
    def __init__(self, nvml: Any) -> None:
        nvml.nvmlInit()
        self._nvml, self._events = nvml, nvml.nvmlEventSetCreate()
        self._gpus = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
        self._xids: defaultdict[int, set[int]] = defaultdict(set)
        for gpu in self._gpus:
            with contextlib.suppress(nvml.NVMLError):
                nvml.nvmlDeviceRegisterEvents(gpu, nvml.nvmlEventTypeXidCriticalError, self._events)

    def describe(self) -> str:
        nvml = self._nvml
        with contextlib.suppress(nvml.NVMLError):  # a timeout, once there are no more
            for _ in range(_MOST_EVENTS):
                event = nvml.nvmlEventSetWait(self._events, 0)
                self._xids[nvml.nvmlDeviceGetIndex(event.device)].add(event.eventData)
        found = [
            f"GPU {n} has {' and '.join(each)}" for n in range(len(self._gpus)) if (each := self._faults(n))
        ]
        return (
            f"NVML says that {'; '.join(found)}"
            if found
            else "NVML shows no uncorrected ECC error and no Xid"
        )

    def _faults(self, index: int) -> list[str]:
        nvml, found = self._nvml, [f"Xid {xid}" for xid in sorted(self._xids[index])]
        counter = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        try:
            count = nvml.nvmlDeviceGetTotalEccErrors(self._gpus[index], *counter)
        except nvml.NVMLError as error:  # many GPUs have no ECC
            return [*found, "fallen off the bus"] if error.value == nvml.NVML_ERROR_GPU_IS_LOST else found
        return [*found, f"{count} uncorrected ECC error{'s' * (count > 1)}"] if count else found


@functools.cache
def watch_gpus() -> _Monitor | None:
    """The driver tells of an Xid only those who have asked before."""
    try:
        return _Monitor(importlib.import_module("pynvml"))
    except Exception:  # no package, no driver, or one of NVML's own errors
        return None


def with_gpu_health(text: str) -> str:
    """For a message that points to this host."""
    return f"{text}. {monitor.describe()}" if (monitor := watch_gpus()) else text
