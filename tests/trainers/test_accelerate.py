"""A loop of the user's own, with objects that went through Accelerate."""

import subprocess
import sys

import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import guard
from tests.support.trainers import BATCH, Samples, bits, network, remedies


@pytest.mark.parametrize("bad_batch", [9, 21], ids=["first of its step", "alone at the epoch's end"])
def test_a_skip_leaves_no_trace_in_the_accumulation(tmp_path, bad_batch):
    def set_up(batches):
        model, accelerator = network(), Accelerator(cpu=True, gradient_accumulation_steps=3)
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        *objects, loader = accelerator.prepare(model, optimizer, scheduler, DataLoader(batches, None))
        model, optimizer, scheduler = objects

        def train_on(batches):
            for batch in batches:
                with accelerator.accumulate(model):
                    loss = torch.nn.functional.mse_loss(model(batch["x"]), batch["labels"])
                    accelerator.backward(loss)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            return loss

        return [*objects, accelerator], loader, train_on

    batches = list(DataLoader(Samples(poisoned=[bad_batch * BATCH]), BATCH))
    objects, loader, train_on = set_up(batches[:bad_batch] + batches[bad_batch + 3 :])
    train_on(loader), train_on(loader)
    without = bits(objects[0])

    objects, loader, train_on = set_up(batches)
    run = guard.watch(*objects, dir=tmp_path)
    list(run.train(train_on, loader, epochs=2, accumulate=3))
    assert remedies(run) == [(bad_batch // 3, "skip"), (8 + bad_batch // 3, "skip")]
    assert bits(objects[0]) == without


def test_no_trainer_library_is_imported_until_it_is_used():
    code = "import sys, guard; guard.attach, guard.watch; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "torch" in modules.split()
    assert not {"accelerate", "lightning", "pytorch_lightning", "transformers"}.intersection(modules.split())
