"""On a GPU a step that is run again differs in its last bits, and that is no fault."""

from functools import partial

import pytest
import torch
from torch.optim import SGD

from tests import imitation
from tests.support.device_job import DeviceJob, on_gpus
from tests.support.training import NAN, batches, mlp, once
from tests.support.unedited import exec_script

pytestmark = pytest.mark.imitation


@pytest.mark.parametrize("half", [None, torch.bfloat16])
@pytest.mark.parametrize("share", [1.0, 0.05], ids=["always", "rarely"])
def test_recomputed_steps_convict_no_hardware(tmp_path, share, half):
    job = DeviceJob("cuda", fused=True, half=half)
    with imitation.noise(share):
        job.guarded(tmp_path, batches(24), {"recompute_every": 2})
    assert job.incidents == [] and job.runs > 24


def test_a_bad_batch_and_a_passing_fault_are_told_apart_and_the_run_resumes(tmp_path):
    job, data, is_first = DeviceJob("cuda", fused=True), batches(20), once()
    data[5][0][0, 0] = NAN
    job.after_update = lambda: job.run.index == 11 and is_first() and job.bare.fc1.weight.data.mul_(NAN)
    with imitation.noise():
        job.guarded(tmp_path, data, steps=15)
        resumed = DeviceJob("cuda", fused=True)
        resumed.guarded(tmp_path, data)
    assert [(each.step, each.actions) for each in resumed.incidents] == [(5, ("skip",)), (11, ("retry",))]
    assert resumed.indices[0] == 15


def test_a_rate_that_is_too_high_is_cured(tmp_path):
    job = DeviceJob("cuda", fused=True, model=mlp, optimizer=partial(SGD, lr=1.5))
    with imitation.noise():
        job.guarded(tmp_path, batches(70))
    assert "lower_lr" in job.actions and job.final_loss() < 0.2


def test_replicas_do_not_seem_to_drift(tmp_path):
    def train(rank):
        job = DeviceJob("cuda", fused=True)
        with imitation.noise():
            job.guarded(tmp_path, batches(30, seed=rank), {"recompute_every": 10, "checkpoint.every": 10})
        return job.incidents

    assert on_gpus(2, train) == [[], []]


def test_a_healthy_script_with_no_edits_has_no_incident(tmp_path):
    def script():
        with imitation.noise():
            DeviceJob("cuda", fused=True).plain(batches(40))

    assert exec_script(script, tmp_path).incidents == []
