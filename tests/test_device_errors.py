import pytest
import torch.distributed as dist

from guard.system.device_errors import Cause, device_error, is_from_cuda, vague_library_error

ADVICE = (
    "\nCUDA kernel errors might be asynchronously reported at some other API call."
    "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
)
NCCL = "NCCL error in: torch/csrc/distributed/c10d/NCCLUtils.cpp:77, {}, NCCL version 2.27.3\n{}"


def cuda(text):
    return RuntimeError(f"CUDA error: {text}{ADVICE}")


def nccl(text, details):
    return dist.DistBackendError(NCCL.format(text, details))


def unhandled(text):
    return nccl("unhandled cuda error", f"ncclUnhandledCudaError: failed.\nLast error:\nCuda failure {text}")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (cuda("uncorrectable ECC error encountered"), Cause.HARDWARE),
        (cuda("uncorrectable NVLink error detected during the execution"), Cause.HARDWARE),
        (cuda("unspecified launch failure"), Cause.HARDWARE),
        (cuda("unknown error"), Cause.HARDWARE),
        (cuda("CUDA-capable device(s) is/are busy or unavailable"), Cause.HARDWARE),
        (RuntimeError("Triton Error [CUDA]: uncorrectable ECC error encountered"), Cause.HARDWARE),
        (unhandled("214 'uncorrectable ECC error encountered'"), Cause.HARDWARE),
        (cuda("CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm(handle)`"), Cause.LIBRARY),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED_CUDART"), Cause.LIBRARY),
        (RuntimeError("cuFFT error: CUFFT_EXEC_FAILED"), Cause.LIBRARY),
        (cuda("device-side assert triggered"), Cause.PROGRAM),
        (cuda("an illegal memory access was encountered"), Cause.PROGRAM),
        (unhandled("2 'out of memory'"), Cause.PROGRAM),
        (nccl("invalid usage", "ncclInvalidUsage\nLast error:\nDuplicate GPU detected"), Cause.PROGRAM),
        (nccl("unhandled system error", "ncclSystemError: System call failed."), Cause.LINK),
        (RuntimeError("NCCL communicator was aborted on rank 3. "), Cause.LINK),
        (cuda("Invalid access of peer GPU memory over nvlink or a hardware error"), Cause.LINK),
        (dist.DistBackendError("[1] is setting up NCCL communicator, but store->get failed"), Cause.LINK),
        (dist.DistBackendError("[Rank 1] Watchdog caught collective operation timeout"), Cause.TIMEOUT),
        (ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!"), Cause.NO_GPU),
        (dist.DistStoreError("wait timeout after 600000ms"), Cause.PEER),
    ],
)
def test_errors_of_devices_are_told_apart(error, cause):
    assert device_error(error).cause is cause


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB."),
        cuda("out of memory"),
        cuda("invalid device ordinal"),
        RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu"),
        RuntimeError("the tokenizer said: unknown error"),
        KeyError("uncorrectable ECC error encountered"),
    ],
)
def test_other_errors_are_the_scripts_own(error):
    assert device_error(error) is None


@pytest.mark.parametrize(
    ("text", "is_vague", "is_tested"),
    [
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", True, True),
        ("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", True, True),
        (
            "cusolver error: CUSOLVER_STATUS_EXECUTION_FAILED. This may be if the input contains NaN",
            False,
            True,
        ),
        ("CUDA error: CUBLAS_STATUS_INVALID_VALUE", False, True),
        ("CUDA error: out of memory", False, False),
        ("Expected all tensors to be on cuda:0", False, False),
    ],
)
def test_an_error_that_a_process_may_survive_is_judged_only_once_it_has_not(text, is_vague, is_tested):
    error = RuntimeError(text)
    assert device_error(error) is None
    assert (vague_library_error(error) is not None, is_from_cuda(error)) == (is_vague, is_tested)


def test_a_wrapped_error_is_found_wherever_it_lies():
    wrapper = ValueError("the step failed")
    wrapper.__cause__, wrapper.__context__ = KeyError("k"), cuda("uncorrectable ECC error encountered")
    wrapper.__cause__.__cause__ = wrapper
    found = device_error(ExceptionGroup("tasks failed", [OSError(), wrapper]))
    assert found == (Cause.HARDWARE, "CUDA error: uncorrectable ECC error encountered")


def test_an_nccl_error_while_cleaning_up_does_not_hide_an_assertion():
    error = nccl("unhandled cuda error", "ncclUnhandledCudaError")
    error.__context__ = cuda("device-side assert triggered")
    assert device_error(error).cause is Cause.PROGRAM
