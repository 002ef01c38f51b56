"""A CUDA graph writes each run's outputs over the last run's, so the guard may not keep them."""

import pytest
import torch
from torch import nn

import guard
from guard_agents.frontends.unedited.losses import Losses
from tests.support.device_job import DeviceJob, on_accelerators
from tests.support.training import NAN, Job, assert_same_bits, batches, layers, mse


class ReusedOutput:
    """Each call gives its argument in the same memory, and no version counter tells."""

    def __init__(self):
        self._memory = torch.zeros(())

    def __call__(self, value):
        output = value.clone()
        output.data = self._memory.copy_(value.detach())
        return output


def test_a_watched_step_reports_its_own_loss_despite_replays(tmp_path):
    def losses(output, folder):
        job = Job(loss=lambda model, batch: output(mse(model, batch)))
        return job.guarded(folder, data, {"recompute_every": 4}), job.losses, job.actions

    data = batches(14)
    data[9][0][0, 0] = NAN
    assert_same_bits([*losses(ReusedOutput(), tmp_path / "a")], [*losses(torch.clone, tmp_path / "b")])


def test_an_unedited_script_has_the_sum_of_its_accumulated_losses():
    losses, output = Losses(), ReusedOutput()
    for value in (1.0, 2.0, 4.0):
        losses.backward(output(torch.tensor(value)), None)
    output(torch.tensor(8.0))
    assert losses.take() == (7, 3)


@pytest.mark.slow
@pytest.mark.extra
def test_a_hugging_face_trainer_sees_a_bad_loss_of_an_earlier_micro_batch(tmp_path):
    transformers = pytest.importorskip("transformers")
    from tests.support.huggingface import make_trainer

    output, losses = ReusedOutput(), iter([1.0, 1.0, NAN])

    class Graphed(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            return output(super().training_step(*args, **kwargs) * next(losses, 1.0))

    trainer = make_trainer(tmp_path, kind=Graphed, gradient_accumulation_steps=2, max_steps=3)
    run = guard.attach(trainer, dir=tmp_path / "runs")
    trainer.train()
    assert [(each.step, each.kind) for each in run.incidents] == [(1, "non_finite")]


def overwrite(tensor):
    """Do what the next run of a compiled CUDA graph does to an output of the last: any use then raises."""
    if tensor.is_cuda:
        torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, "overwritten")


class KeepsItsSpread(nn.Module):
    """For the script's log. With `every`, only some runs replace it, and it is overwritten all the same."""

    def __init__(self, as_buffer, every):
        super().__init__()
        self.every, self.runs = every, []
        self.register_buffer("spread", torch.zeros(()), persistent=False) if as_buffer else None
        self.spread = torch.zeros(())

    def forward(self, x):
        if self.runs:
            overwrite(self.runs[-1]())
        if len(self.runs) % self.every == 0:
            self.spread = x.detach().nan_to_num().std()
        self.runs.append(lambda output=self.spread: output)
        return x


@pytest.mark.parametrize(("as_buffer", "every"), [(False, 1), (False, 5), (True, 1)])
@on_accelerators
def test_an_output_that_a_module_keeps_is_not_read_once_overwritten(tmp_path, device, as_buffer, every):
    def make():
        return DeviceJob(
            device, model=lambda: layers(kept=KeepsItsSpread(as_buffer, every), fc=nn.Linear(6, 1))
        )

    job, data = make(), batches(20)
    data[6][0][0, 0] = data[14][0][0, 0] = NAN
    bits = job.guarded(tmp_path, data, {"checkpoint.every": 1})
    assert_same_bits(bits, make().plain(data, without={6, 14}))
    assert job.actions == ["skip"] * 2
