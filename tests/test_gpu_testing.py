"""The test of a GPU in a fresh process, and what each of its ends is taken for."""

import json
import os

import pytest
import torch

from guard.exec.bad_nodes import BAD_NODES_VARIABLE, gpus_of, look_for_a_bad_gpu
from guard.exec.slurm import Task
from guard.system import gpu_testing
from guard.system.gpu_testing import Verdict, run_gpu_test
from guard_agents.diagnosis.gpu_check import wrong_result_on

TASK = Task("1", 0, rank=1, count=2, local_rank=1, nodes=1, first_node="a", is_this_process=True)


@pytest.fixture
def check_prints(monkeypatch):
    """Puts a shell in the place of the computation."""

    def check_prints(*reports, then="true"):
        text = "a library's warning\n" + "\n".join(map(json.dumps, reports))
        monkeypatch.setattr(gpu_testing, "_COMMAND", ("sh", "-c", f'echo "$0"; {then}', text))

    return check_prints


@pytest.mark.parametrize(
    ("report", "verdict"),
    [
        ({"wrong": None}, Verdict.PASSED),
        ({"wrong": "a matrix product"}, Verdict.FAILED),
        ({"is_missing": True}, Verdict.FAILED),
        ({"error": "CUDA error: uncorrectable ECC error encountered"}, Verdict.FAILED),
        ({"error": "CUDA error: an illegal memory access was encountered"}, Verdict.FAILED),
        ({"error": "No CUDA GPUs are available"}, Verdict.FAILED),
        ({"error": "CUDA error: out of memory"}, Verdict.UNKNOWN),
        ({"error": "CUDA error: CUDA-capable device(s) is/are busy or unavailable"}, Verdict.UNKNOWN),
        ({"error": "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED"}, Verdict.UNKNOWN),
        ({"error": "The NVIDIA driver on your system is too old"}, Verdict.UNKNOWN),
        ({"error": "Torch not compiled with CUDA enabled"}, Verdict.UNKNOWN),
    ],
)
def test_only_what_a_sound_gpu_never_does_fails_it(check_prints, report, verdict):
    check_prints({"ends": 0, "wrong": None}, {"ends": 1} | report)
    result = run_gpu_test(os.environ | {"CUDA_VISIBLE_DEVICES": "4,7"}, [0, 1])
    assert result.verdict is verdict and (verdict is Verdict.PASSED or "GPU 7" in result.finding)


@pytest.mark.parametrize(
    ("reports", "then", "verdict"),
    [
        ([{"begins": 0}], "exec sleep 60", Verdict.FAILED),
        ([], "exec sleep 60", Verdict.UNKNOWN),
        ([{"begins": 0}], "exit 1", Verdict.UNKNOWN),
    ],
    ids=["stuck in CUDA", "slow to import", "ended"],
)
def test_silence_counts_only_once_the_gpu_has_been_called(check_prints, monkeypatch, reports, then, verdict):
    check_prints(*reports, then=then)
    monkeypatch.setattr(
        gpu_testing, "_SECONDS_PER_GPU" if reports else "_IMPORT_SECONDS", 0.2 if "sleep" in then else 60
    )
    assert run_gpu_test(os.environ, [0]).verdict is verdict


def test_one_wrong_element_is_found(monkeypatch):
    product = torch.Tensor.__matmul__
    calls = []

    def miscompute(left, right):
        calls.append(product(left, right))
        calls[-1][3, 5] += len(calls) == 3
        return calls[-1]

    monkeypatch.setattr(torch.Tensor, "__matmul__", miscompute)
    assert "matrix product" in wrong_result_on(torch.device("cpu")) and len(calls) == 3


@pytest.mark.gpu
def test_a_sound_gpu_passes_and_one_that_is_gone_fails():
    assert run_gpu_test(os.environ, [0]).verdict is Verdict.PASSED
    assert run_gpu_test(os.environ, [torch.cuda.device_count()]).verdict is Verdict.FAILED


@pytest.mark.parametrize(("visible", "indices"), [("", []), ("3", [0]), ("0,1", [1]), ("0,1,2,3", [1, 3])])
def test_the_tasks_of_a_node_share_its_gpus_out(monkeypatch, visible, indices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "2")
    monkeypatch.setenv("SLURM_NODEID", "0")
    assert gpus_of(TASK) == indices


@pytest.mark.parametrize(
    ("code", "wrong", "is_named"),
    [(1, "a sum", True), (-6, "a sum", True), (1, None, False), (0, "a sum", False), (143, "a sum", False)],
)
def test_a_failed_task_names_its_node_only_if_the_gpu_fails(
    check_prints, monkeypatch, tmp_path, code, wrong, is_named
):
    check_prints({"ends": 0, "wrong": wrong})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "2")
    monkeypatch.setenv("SLURM_NODEID", "0")
    monkeypatch.setenv("SLURMD_NODENAME", "gpu07")
    monkeypatch.setenv(BAD_NODES_VARIABLE, str(tmp_path / "bad"))
    look_for_a_bad_gpu(TASK, code)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["gpu07\n"] * is_named


@pytest.mark.parametrize(
    ("visible", "allotted", "report", "is_named"),
    [
        ("0,1", "2", {"is_missing": True}, True),
        ("0,1", "1", {"is_missing": True}, False),
        ("0,1", "", {"error": "No CUDA GPUs are available"}, False),
        ("MIG-a,MIG-b", "2", {"is_missing": True}, False),
    ],
    ids=["lost", "too many listed", "none asked for", "instances"],
)
def test_a_gpu_that_the_task_never_had_convicts_no_node(
    check_prints, monkeypatch, tmp_path, visible, allotted, report, is_named
):
    check_prints({"ends": 1} | report)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", allotted)
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "2")
    monkeypatch.setenv("SLURM_NODEID", "0")
    monkeypatch.setenv(BAD_NODES_VARIABLE, str(tmp_path / "bad"))
    look_for_a_bad_gpu(TASK, 1)
    assert (tmp_path / "bad").exists() == is_named
