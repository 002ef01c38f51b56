"""Which tasks are taken for ranks, from Slurm's variables and a real roll call."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from guard.exec.roll_call import roll_call
from guard.exec.slurm import Task, first_host, place
from tests.support.slurm import ROOT

STEP = {
    "SLURM_JOB_ID": str(os.getpid()),
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_NUM_NODES": "1",
    "SLURM_STEP_NODELIST": "gpu07",
}
TASK = Task.from_environment(STEP)
TRAIN = ["python", "train.py"]


@pytest.fixture(autouse=True)
def plain_folder_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)


def place_all(commands, runs=("job",) * 3, seconds=30):
    def one(rank):
        return place(replace(TASK, rank=rank, local_rank=rank), commands[rank], runs[rank], seconds)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(one, range(len(commands))))


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b[1-2]", "a"), ("gpu[08-11,15],x", "gpu08"), ("r[2-3]-n[7,9].ib", "r2-n7.ib")],
)
def test_the_first_host(nodes, first):
    assert first_host(nodes) == first


@pytest.mark.parametrize(
    "environment",
    [
        {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"},
        STEP | {"SLURM_STEP_ID": "4294967290"},
        STEP | {"SLURM_PTY_PORT": "40000"},
        STEP | {"RAY_RAYLET_PID": "9"},
        STEP | {"SLURM_PROCID": ""},
    ],
    ids=["batch script", "salloc's shell", "srun --pty", "Ray", "blank"],
)
def test_these_are_no_tasks(environment):
    assert Task.from_environment(environment) is None


def test_only_the_task_itself_has_a_lasting_name():
    own = Task.from_environment(STEP | {"SLURM_TASK_PID": str(os.getpid())})
    assert TASK.run_name(TRAIN) is None
    assert own.run_name(TRAIN) not in (
        None,
        own.run_name([*TRAIN, "-x"]),
        replace(own, step=1).run_name(TRAIN),
    )


def test_tasks_with_one_command_are_ranks(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "8(x2),3")
    monkeypatch.setenv("SLURM_NODEID", "2")
    shared = {"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1"}
    assert place_all([TRAIN] * 3) == [
        (shared | {"RANK": rank, "LOCAL_RANK": rank, "MASTER_PORT": str(TASK.port + 1)}, True)
        for rank in "012"
    ]


def test_one_other_command_or_name_sets_all_apart(caplog):
    assert place_all([TRAIN, TRAIN, [*TRAIN, "--seed=2"]]) == [({}, True)] * 3
    assert place_all([TRAIN] * 3, runs="aab") == [({}, False)] * 3
    assert caplog.text.count("their command lines differ") == 2


def test_a_script_that_reads_its_task_is_left_alone_unless_the_size_is_exported(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text("seed = int(os.environ['SLURM_PROCID'])")
    assert [each.variables for each in place_all([TRAIN] * 3)] == [{}] * 3
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("MASTER_PORT", "1234")
    ranks = [(each.variables["RANK"], each.variables["MASTER_PORT"]) for each in place_all([TRAIN] * 3)]
    assert ranks == [(rank, "1234") for rank in "012"]


def test_a_launcher_gives_its_own_ranks():
    assert place_all([["/env/bin/torchrun", "train.py"]] * 3) == [({}, True)] * 3
    assert all(each.variables for each in place_all([[*TRAIN, "--strategy", "deepspeed"]] * 3))


def test_a_world_of_one_waits_for_nobody(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert place_all([TRAIN], seconds=1000) == [({}, False)]


def test_when_a_task_never_comes_the_others_go_on_alone(caplog):
    assert place_all([TRAIN] * 2, seconds=0.3) == [({}, False)] * 2
    assert "not all of them met" in caplog.text


def test_a_port_that_is_taken_is_no_error():
    with socket.create_server(("127.0.0.1", 0)) as other:
        assert roll_call(*other.getsockname(), "key", 0, 2, ["word"], 30) is None


def test_the_docs_give_the_file_that_is_tested():
    assert (ROOT / "examples/train.sbatch").read_text() in (ROOT / "docs/how-to/slurm.md").read_text()
