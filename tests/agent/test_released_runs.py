"""Every release must resume this run, which format version 1 left in mid-epoch. Never rewrite it."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.training import Augmented, Job

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run_v1"
CONFIG = {"checkpoint.keep": 1, "pruning": {"final_sparsity": 0.5, "end_step": 20, "frequency": 10}}


def job_and_data(seed):
    job = Job(optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.5, momentum=0.9), seed=seed)
    return job, DataLoader(Augmented(), 12, shuffle=True)


def test_a_run_of_version_1_goes_on_with_its_remedies(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "job")
    job, data = job_and_data(seed=9)
    run = job.watch(tmp_path, CONFIG)
    assert (run.index, run.epoch, run.state) == (125, 15, {"best": 0.25})
    assert "lower_lr" in job.actions and (job.bare.fc1.weight == 0).sum() == 72
    losses = [step.loss for step in run.train(job.step, data, steps=128)]
    assert losses == pytest.approx([0.09122, 0.51809, 0.19029], rel=1e-3)
