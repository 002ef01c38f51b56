"""Which checkpoint a run's folder stands for."""

import os
import signal

import pytest
from safetensors.torch import load_file

import guard
from guard.endings import Preempted
from guard.records import CheckpointState
from guard_agents.loading.check import check
from tests.support import checkpoints
from tests.support.ranks import on_ranks
from tests.support.training import NAN, Job, assert_same_bits, batches, mlp


def end_early(rank, folder, ending):
    job, data = Job(mlp), batches(20)
    if ending == "halt":
        data[12][0][0, 0] = NAN

    def body(index):
        if ending == "sigterm" and index == 12:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(guard.Halted if ending == "halt" else Preempted):
        job.guarded(folder, data, {"mode": "halt", "checkpoint.every": 5}, body)
    return job.run.index, dict(job.bare.state_dict())


@pytest.mark.parametrize("ending", ["halt", "sigterm"])
def test_load_export_and_check_give_the_state_in_which_the_run_ended(tmp_path, ending):
    ((step, weights),) = on_ranks(1, end_early, tmp_path, ending)
    model, run = mlp(), tmp_path / "job"
    report = guard.load(run, model)
    assert f"step-{step:08}" in report.path and check(run).newest_healthy == report.path
    assert_same_bits(dict(model.state_dict()), weights)
    exported = load_file(guard.export(run, tmp_path / "model.safetensors"))
    assert_same_bits({key: exported[key] for key in weights}, weights)


def test_an_ending_no_longer_counts_once_the_run_has_gone_on(tmp_path):
    def write(step, state=None, **options):
        tree = checkpoints.tree_of(checkpoints.mlp(step))
        return str(checkpoints.write_ours(tmp_path, tree, state, step=step, **options))

    healthy, ending = write(1, CheckpointState.HEALTHY), write(2, final=True)
    assert guard.load(tmp_path, checkpoints.mlp()).path == ending
    write(3)
    assert guard.load(tmp_path, checkpoints.mlp()).path == healthy
