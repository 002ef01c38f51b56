"""A script for torchrun or `guard run` that trains on GPUs, and writes a digest of its weights.

Usage: script.py {loop,watch,huggingface,lightning} [--bad] [--full] [--killed]
"""

import argparse
import hashlib
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from tests.support.shared_gpu import device_of

STEPS = 16
ROWS = 8
BAD_STEP = 5
KILLED_STEP = 11
LEFT_FREE = 128 << 20
"""Too little for a context or an NCCL communicator."""


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(8, 96), nn.ReLU(), nn.Dropout(0.1), nn.Linear(96, 96), nn.Linear(96, 1)
        )

    def forward(self, x, labels):
        return {"loss": F.mse_loss(self.layers(x).float(), labels)}


def rows(is_bad):
    in_a_step = ROWS * int(os.environ.get("WORLD_SIZE", 1))
    inputs = torch.randn(STEPS * in_a_step, 8, generator=torch.Generator().manual_seed(1))
    labels = inputs[:, :1].clone()
    if is_bad:
        inputs[(BAD_STEP + 1) * in_a_step - 1, 0] = torch.nan
    return [{"x": x, "labels": label} for x, label in zip(inputs, labels, strict=True)]


def by_hand(model, data, options):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    parallel = DistributedDataParallel(model.cuda())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    loader = DataLoader(data, ROWS, sampler=DistributedSampler(data, shuffle=False), pin_memory=True)
    ballast = []

    def step(batch):
        optimizer.zero_grad()
        loss = parallel(**{name: each.cuda(non_blocking=True) for name, each in batch.items()})["loss"]
        loss.backward()
        if options.full and not ballast:  # before the first update, which is when the guard starts
            free, _ = torch.cuda.mem_get_info()
            ballast.append(torch.empty(free - LEFT_FREE, dtype=torch.uint8, device="cuda"))
        optimizer.step()
        return loss

    if options.way == "loop":
        for batch in loader:
            step(batch)
        return
    import guard

    run = guard.watch(parallel, optimizer)

    def die_once(*_):
        if run.index == KILLED_STEP and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    if options.killed and dist.get_rank() == dist.get_world_size() - 1:
        model.register_forward_hook(die_once)
    for _ in run.train(step, loader):
        pass


def with_huggingface(model, data, options):
    import transformers

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=ROWS,
        num_train_epochs=1,
        bf16=True,
        optim="adamw_torch_fused",
        report_to="none",
        disable_tqdm=True,
    )
    InOrder(model, arguments, train_dataset=data).train()


def with_lightning(model, data, options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

        def train_dataloader(self):
            return DataLoader(data, ROWS, sampler=DistributedSampler(data, shuffle=False))

    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    layout = {"devices": devices, "num_nodes": int(os.environ["WORLD_SIZE"]) // devices, "strategy": "ddp"}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(precision="16-mixed", max_epochs=1, **layout, **quiet)
    trainer.fit(Module())


WAYS = {"loop": by_hand, "watch": by_hand, "huggingface": with_huggingface, "lightning": with_lightning}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("--bad", action="store_true", help="the last rank has a NaN in one batch")
    parser.add_argument("--full", action="store_true", help="the job takes nearly all of its device")
    parser.add_argument("--killed", action="store_true", help="the last rank is killed once")
    options = parser.parse_args()
    rank = int(os.environ["RANK"])
    if device_of(rank, int(os.environ["WORLD_SIZE"])) != rank:
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=str(rank))
    model = Regressor()
    WAYS[options.way](model, rows(options.bad), options)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    digest = hashlib.sha256(weights.numpy()).hexdigest() if weights.isfinite().all() else "NaN"
    Path(f"weights-{rank}").write_text(digest)
    if "IMITATION_FOLDER" in os.environ:
        from tests import imitation

        assert imitation.contexts() == [int(os.environ["LOCAL_RANK"])], imitation.contexts()
        assert imitation.counts().communicators <= 1 and not imitation.refusals
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
