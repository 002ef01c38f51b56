"""What is particular to DeepSpeed. `test_layouts.py` has the promises, stage by stage."""

from functools import partial

import pytest
import torch

import guard
from tests.support.faults import sgd
from tests.support.layouts import Zero
from tests.support.ranks import on_ranks
from tests.support.training import NAN, assert_same_bits

pytestmark = [pytest.mark.slow, pytest.mark.extra]

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 19, "hysteresis": 1, "loss_scale_window": 2}}
UNTESTED = {"zero_allow_untested_optimizer": True}


class Accumulating(Zero):
    def __init__(self):
        super().__init__(2, gradient_accumulation_steps=2, gradient_clipping=0.5)

    def update(self, inputs, targets):
        return super().update(inputs[:4], targets[:4]) + super().update(inputs[4:], targets[4:])


class WatchedInParts(Zero):
    @property
    def objects(self):
        return [self.bare, self.model.optimizer, self.scheduler]


def test_half_precision_and_accumulation_skip_and_resume_exactly(tmp_path):
    def scenario(rank):
        kinds = [
            partial(Zero, 0, **FP16),
            partial(Zero, 1, **BF16, data_types={"grad_accum_dtype": "fp32"}),
            partial(WatchedInParts, 2, **BF16),
            partial(Zero, 3, **FP16),
            Accumulating,
        ]
        overflows = []
        for number, make in enumerate(kinds):
            job, folder = make(), tmp_path / str(number)
            data = job.data(9)
            data[5][0][2, 1] *= NAN if rank else 1
            job.guarded(folder, data, steps=7)
            job = make()
            bits = job.guarded(folder, data, steps=9)
            assert (job.indices, job.actions) == ([7, 8], ["skip"]), number
            assert_same_bits(bits, make().plain(data, without=(5,)), str(number))
            overflows.append(job.model.skipped_steps)
        assert 0 < overflows[3] < 7

    on_ranks(2, scenario, timeout=280)


def test_a_blow_up_is_rolled_back_and_misuse_is_refused(tmp_path):
    def scenario(rank):
        job = Zero(2, sgd(0.8), **UNTESTED)
        job.guarded(tmp_path / "steep", job.data(40))
        assert {"rollback", "lower_lr"} <= set(job.actions)
        assert job.final_loss() < job.losses[0]

        with pytest.raises(guard.UsageError, match="only with its engine"):
            guard.watch(job.optimizer, dir=tmp_path)
        with pytest.raises(guard.UsageError, match="owns the weights"):
            job.watch(tmp_path, {"precision": "bf16"})
        with pytest.raises(guard.UsageError, match="torch_autocast in fp16"):
            Zero(1, torch_autocast={"enabled": True, "dtype": str(torch.float16)}).watch(tmp_path)
        job = Zero(3)
        with pytest.raises(guard.CheckpointError):
            job.watch(tmp_path / "steep")
        with pytest.raises(guard.UsageError, match="export its run"):
            guard.export(job.model, tmp_path)
        job = Zero(2, gradient_accumulation_steps=2)
        with pytest.raises(guard.UsageError, match="accumulate=2"):
            job.guarded(tmp_path / "micro", job.data(4))

    on_ranks(2, scenario, timeout=280)
