"""One regression job of any size, in each kind of loop. Its last line of output says what its steps cost.

Usage: python benchmarks/sized_job.py LOOP --layers N --width N --batch N --steps N [--bad-step N]
"""

import argparse
import json
import os
import resource
import tempfile
import time
from collections.abc import Callable

import torch
from torch import nn

RATE = 1e-4
FEATURES = 16


class Network(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(FEATURES, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(layers - 2))
        self.last = nn.Linear(width, 1)

    def forward(self, rows: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = self.first(rows)
        for block in self.blocks:
            hidden = hidden.add(block(hidden).tanh(), alpha=1 / len(self.blocks))
        return {"loss": nn.functional.mse_loss(self.last(hidden), labels)}


class Job:
    def __init__(self, options: argparse.Namespace) -> None:
        torch.manual_seed(0)
        self.options = options
        self.rows = torch.randn(options.steps, options.batch, FEATURES)
        self.labels = self.rows[..., :1].sin() + 0.1 * torch.randn(options.steps, options.batch, 1)
        if options.bad_step is not None:
            self.rows[options.bad_step, 0, 0] = float("nan")
        self.batches = list(zip(self.rows, self.labels, strict=True))
        self.ticks: list[float] = []

    def network(self) -> Network:
        return Network(self.options.layers, self.options.width)

    def tick(self, *_: object, **__: object) -> None:
        self.ticks.append(time.process_time())

    def own_step(self) -> tuple[Network, torch.optim.Optimizer, Callable]:
        model = self.network()
        optimizer = torch.optim.AdamW(model.parameters(), RATE)

        def step(batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
            optimizer.zero_grad()
            loss = model(*batch)["loss"]
            loss.backward()
            optimizer.step()
            return loss

        return model, optimizer, step


def by_hand(job: Job) -> None:
    *_, step = job.own_step()
    for batch in job.batches:
        step(batch).item()
        job.tick()


def watched(job: Job) -> None:
    import guard

    model, optimizer, step = job.own_step()
    for _ in guard.watch(model, optimizer).train(step, job.batches):
        job.tick()


def huggingface(job: Job) -> None:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Ticking(TrainerCallback):
        on_step_end = staticmethod(job.tick)

    arguments = TrainingArguments(
        tempfile.mkdtemp(dir="."),
        per_device_train_batch_size=1,
        max_steps=job.options.steps,
        learning_rate=RATE,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    samples = [{"rows": rows, "labels": labels} for rows, labels in job.batches]
    Trainer(job.network(), arguments, train_dataset=samples, callbacks=[Ticking()]).train()


def lightning(job: Job) -> None:
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = job.network()

        def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
            return self.network(*batch)["loss"]

        def on_train_batch_end(self, *_: object) -> None:
            job.tick()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), RATE)

    trainer = pl.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(Module(), torch.utils.data.DataLoader(job.batches, batch_size=None))


def keras(job: Job) -> None:
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    options = job.options
    dense = keras.layers.Dense
    blocks = [dense(options.width, "tanh", kernel_initializer="identity") for _ in range(options.layers - 2)]
    model = keras.Sequential([keras.Input((FEATURES,)), dense(options.width), *blocks, dense(1)])
    model.compile(keras.optimizers.AdamW(RATE), "mse")
    ticking = keras.callbacks.LambdaCallback(on_train_batch_end=job.tick)
    rows = job.rows.flatten(0, 1).numpy()
    labels = job.labels.flatten(0, 1).numpy()
    model.fit(rows, labels, batch_size=options.batch, shuffle=False, verbose=0, callbacks=[ticking])


LOOPS = {loop.__name__: loop for loop in (by_hand, watched, huggingface, lightning, keras)}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("loop", choices=LOOPS)
    for name in ("layers", "width", "batch", "steps", "bad-step"):
        parser.add_argument(f"--{name}", type=int)
    job = Job(parser.parse_args())
    LOOPS[job.options.loop](job)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(json.dumps({"ticks": job.ticks, "megabytes": megabytes}))


if __name__ == "__main__":
    main()
