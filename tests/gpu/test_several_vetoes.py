"""Several fused optimizers commit together or not at all, by flags that stay on the device."""

from statistics import median

import pytest
import torch
from torch.optim import AdamW

from tests import imitation
from tests.support.device_job import DeviceJob
from tests.support.training import NAN, assert_same_bits, batches, mlp

pytestmark = pytest.mark.gpu

BAD_STEP = 28


class TwoOptimizers(DeviceJob):
    def __init__(self, *, spoilt_layer=None, mends=False, is_second_fused=True):
        def first(_, fused):
            return AdamW(self.bare.fc1.parameters(), 1e-2, fused=fused)

        super().__init__("cuda", fused=True, model=mlp, optimizer=first)
        self.second = AdamW(self.bare.fc2.parameters(), 1e-2, fused=is_second_fused)
        self.extras.append(self.second)
        self.spoilt_layer, self.mends = spoilt_layer, mends
        self.data = batches(BAD_STEP + 8)

    def step(self, batch):
        self.runs += 1
        self.optimizer.zero_grad()
        self.second.zero_grad()
        loss = self.loss(self.model, batch)
        loss.backward()
        if self.spoilt_layer and torch.equal(batch[0], self.data[BAD_STEP][0]):
            self.bare.get_submodule(self.spoilt_layer).bias.grad.mul_(NAN)
        self.optimizer.step()
        if self.mends:
            for weight in self.bare.fc2.parameters():
                weight.grad.nan_to_num_()
        self.second.step()
        return loss


@pytest.mark.imitation
def test_they_share_one_wait(tmp_path):
    job, seen = TwoOptimizers(), []
    with imitation.waits() as waits:
        bits = job.guarded(tmp_path, job.data, body=lambda _: (seen.append(len(waits)), waits.clear()))
    assert_same_bits(bits, TwoOptimizers().plain(job.data))
    assert median(seen[-9:]) == 1


@pytest.mark.parametrize("is_second_fused", [True, False])
@pytest.mark.parametrize("layer", ["fc1", "fc2"])
def test_a_nan_for_either_vetoes_both_with_no_restore_point(tmp_path, layer, is_second_fused):
    job = TwoOptimizers(spoilt_layer=layer, is_second_fused=is_second_fused)
    bits = job.guarded(tmp_path, job.data, {"snapshot.memory": 0})
    assert_same_bits(bits, TwoOptimizers(is_second_fused=is_second_fused).plain(job.data, without={BAD_STEP}))
    assert [(each.step, each.actions) for each in job.incidents] == [(BAD_STEP, ("skip",))]
    assert job.runs < len(job.data) + BAD_STEP // 2, "the run was replayed from its first checkpoint"


def test_a_nan_that_the_script_mends_between_the_updates_costs_no_batch(tmp_path):
    job = TwoOptimizers(spoilt_layer="fc2", mends=True)
    bits = job.guarded(tmp_path, job.data)
    assert_same_bits(bits, TwoOptimizers(spoilt_layer="fc2", mends=True).plain(job.data))
