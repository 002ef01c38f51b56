"""The real bindings, with a stand-in for the driver's calls."""

import types

import pynvml
import pytest

from guard.launch.exits import exit_of_exception
from guard.system import gpu_health


@pytest.fixture(autouse=True)
def fresh():
    gpu_health.watch_gpus.cache_clear()
    yield
    gpu_health.watch_gpus.cache_clear()


def driver(monkeypatch, ecc, events):
    def ecc_errors(gpu, *_):
        if isinstance(ecc[gpu], Exception):
            raise ecc[gpu]
        return ecc[gpu]

    def wait(*_):
        if not events:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        return types.SimpleNamespace(device=events[0][0], eventData=events.pop(0)[1])

    calls = {
        "nvmlInit": lambda: None,
        "nvmlEventSetCreate": object,
        "nvmlDeviceGetCount": lambda: len(ecc),
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetIndex": int,
        "nvmlDeviceRegisterEvents": lambda *_: None,
        "nvmlEventSetWait": wait,
        "nvmlDeviceGetTotalEccErrors": ecc_errors,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)


def test_a_failed_device_is_reported_with_its_hosts_errors(monkeypatch):
    no_ecc, lost = map(pynvml.NVMLError, (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_GPU_IS_LOST))
    driver(monkeypatch, [0, 2, no_ecc, lost], [(1, 48)])
    reason = exit_of_exception(0, RuntimeError("CUDA error: uncorrectable ECC error encountered")).reason
    assert reason.endswith(
        "NVML says that GPU 1 has Xid 48 and 2 uncorrected ECC errors; GPU 3 has fallen off the bus"
    )


def test_a_clean_record_is_said_too(monkeypatch):
    driver(monkeypatch, [0], [])
    assert gpu_health.with_gpu_health("rank 1") == "rank 1. NVML shows no uncorrected ECC error and no Xid"


def test_with_no_driver_nothing_is_added(monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    assert gpu_health.with_gpu_health("rank 1") == "rank 1"
