"""The sbatch file of the docs, and other ways to use `srun`, on Debian's Slurm."""

import os
import tempfile
from pathlib import Path

import pytest

from guard.runs.run_folder import RunFolder
from tests.support.lost_gpu import STARTUP
from tests.support.slurm import ROOT, UNPACKED, cluster, wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.extra,
    pytest.mark.skipif(not UNPACKED.exists() or os.geteuid() != 0, reason="needs .ci/slurm, and root"),
]

JOB = ROOT / "tests/support/slurm_job.py"
UNEDITED = """
import os, torch
if {joins}:
    torch.distributed.init_process_group("gloo")
from tests.support.training import Job, batches
data, job = batches(8), Job()
if os.environ.get("RANK") == "1":
    data[5][0].fill_(float("nan"))
job.plain(data)
if {joins}:
    torch.distributed.destroy_process_group()
"""
WATCHED = """
import sys, torch, guard
from tests.support.training import Job, batches
job = Job(wrap=guard.prepare if sys.argv[1:] else None)
list(guard.watch(*job.objects).train(job.step, batches(3)))
print("grouped" if torch.distributed.is_initialized() else "alone")
"""


@pytest.fixture(scope="module")
def slurm():
    with (
        tempfile.TemporaryDirectory() as folder,
        cluster(Path(folder)) as running,
    ):  # sockets need short paths
        yield running


def submit(slurm, folder, *arguments):
    return slurm.run("sbatch", "--parsable", "--output=out", *arguments, cwd=folder)


def finish(slurm, folder, number):
    wait_for(lambda: slurm.job(number)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"))
    output = (folder / "out").read_text()
    assert slurm.job(number)["JobState"] == "COMPLETED", output
    return output


def run_batch(slurm, folder, line, script, *options):
    (folder / "train.py").write_text(script)
    return finish(slurm, folder, submit(slurm, folder, "--ntasks=2", *options, f"--wrap={line}"))


def runs(folder):
    names = sorted(path.name for path in (folder / "runs").iterdir())
    return {name: RunFolder(folder / "runs", name).read_record().incidents for name in names}


def assert_resumed_once(folder, ranks):
    ((preempted,),) = runs(folder).values()
    assert preempted.kind == "preempted" and preempted.step > 10
    ended = {path.name: int(path.read_text()) for path in folder.glob("rank-*")}
    assert ended == {f"rank-{rank}-of-{ranks}": preempted.step for rank in range(ranks)}


def test_the_sbatch_file_saves_before_the_time_limit_and_its_job_goes_on_exactly(slurm, tmp_path):
    number = submit(slurm, tmp_path, ROOT / "examples/train.sbatch", JOB, 300)
    wait_for((tmp_path / "training").exists)
    slurm.run("scontrol", "update", f"JobId={number}", "TimeLimit=3")  # so that the warning is due
    wait_for(lambda: slurm.job(number)["Restarts"] == "1")
    slurm.run("scontrol", "update", f"JobId={number}", "TimeLimit=60")
    finish(slurm, tmp_path, number)
    assert list(runs(tmp_path)) == [f"train-{number}"]
    assert_resumed_once(tmp_path, 2)


def test_a_cancelled_job_is_saved_and_stays_cancelled(slurm, tmp_path):
    number = submit(slurm, tmp_path, ROOT / "examples/train.sbatch", JOB, 300)
    wait_for((tmp_path / "training").exists)
    slurm.run("scancel", number)
    wait_for(lambda: slurm.job(number)["JobState"] not in ("RUNNING", "COMPLETING"))
    assert slurm.job(number)["JobState"] == "CANCELLED"
    assert [incident.kind for incident in runs(tmp_path)[f"train-{number}"]] == ["preempted"]


def test_the_sbatch_file_requeues_without_a_node_whose_gpu_is_lost(slurm, tmp_path):
    variables = (
        f"--export=ALL,CUDA_VISIBLE_DEVICES=0,LOST_GPU_ON=node1,PYTHONPATH={STARTUP}:{ROOT}:{ROOT}/agents"
    )
    job = ROOT / "tests/support/lost_gpu/job.py"
    number = submit(slurm, tmp_path, variables, "--ntasks-per-node=1", ROOT / "examples/train.sbatch", job)
    assert "finished on node2" in finish(slurm, tmp_path, number)
    assert (slurm.job(number)["Restarts"], slurm.job(number)["ExcNodeList"]) == ("1", "node1")


def test_an_unnamed_run_on_two_nodes_saves_on_usr1_and_resumes_with_no_guard_exec(slurm, tmp_path):
    line = f'srun python {JOB} 300 || scontrol requeue "$SLURM_JOB_ID"'
    number = submit(slurm, tmp_path, "--nodes=2", "--ntasks=2", f"--wrap={line}")
    wait_for((tmp_path / "training").exists)
    slurm.run("scancel", "--signal=USR1", number)
    finish(slurm, tmp_path, number)
    assert_resumed_once(tmp_path, 2)


def test_a_script_written_for_torchrun_is_one_run_on_two_nodes(slurm, tmp_path):
    run_batch(slurm, tmp_path, "srun guard exec -- python train.py", UNEDITED.format(joins=True), "--nodes=2")
    ((name, incidents),) = runs(tmp_path).items()
    assert name.startswith("slurm-") and [each.step for each in incidents if each.actions] == [5]


def test_torchrun_in_each_task_gives_the_ranks(slurm, tmp_path):
    torchrun = "python -m torch.distributed.run --nnodes=2 --node-rank=$SLURM_NODEID --master-addr=node1"
    line = f"srun bash -c 'guard exec --name job -- {torchrun} train.py'"
    assert run_batch(slurm, tmp_path, line, WATCHED, "--nodes=2").count("grouped") == 2
    assert list(runs(tmp_path)) == ["job"]


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("WORLD_SIZE=2 python train.py prepare", None),
        ("srun guard exec --name job -- python train.py", ["job", "job-rank1"]),
        ("srun bash -c 'guard exec --name s$SLURM_PROCID -- python train.py prepare'", ["s0", "s1"]),
        ("srun bash -c 'python train.py --seed=$SLURM_PROCID'", None),
    ],
    ids=["no srun", "no DDP", "other names", "other arguments"],
)
def test_what_is_not_one_job_trains_alone(slurm, tmp_path, line, names):
    output, count = run_batch(slurm, tmp_path, line, WATCHED), 1 + line.startswith("srun")
    assert output.splitlines().count("alone") == len(runs(tmp_path)) == count
    assert names in (None, list(runs(tmp_path)))


def test_lightning_keeps_its_own_way_with_slurm(slurm, tmp_path):
    script = """
from tests.support.lightning import Regressor, loader, make_trainer
from tests.support.trainers import Samples
make_trainer(".", devices=2, strategy="ddp", max_epochs=1).fit(Regressor(), loader(Samples(poisoned=[50])))
"""
    run_batch(slurm, tmp_path, "srun guard exec --name job -- python train.py", script, "--ntasks-per-node=2")
    assert {name: [each.actions for each in found] for name, found in runs(tmp_path).items()} == {
        "job": [("skip",)]
    }


def test_a_hugging_face_script_becomes_data_parallel(slurm, tmp_path):
    script = """
from tests.support.huggingface import make_trainer
from tests.support.trainers import Samples
trainer = make_trainer(".", Samples(poisoned=[50]), num_train_epochs=1)
trainer.train()
assert trainer.args.world_size == 2
"""
    run_batch(slurm, tmp_path, "srun guard exec --name job -- python train.py", script)
    assert [each.actions for each in runs(tmp_path).pop("job")] == [("skip",)]
