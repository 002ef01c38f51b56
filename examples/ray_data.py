"""GuardedTrainer on two workers, reading a Ray Data pipeline in which one row is broken.

Run: python examples/ray_data.py
"""

import tempfile

import numpy as np
import ray.data
import ray.train
import torch
from torch import nn

import guard


def load_rows() -> ray.data.Dataset:
    features = np.random.default_rng(0).normal(size=(4096, 8)).astype("float32")
    targets = np.sin(features[:, :1]) + features[:, 1:2] * features[:, 2:3]
    features[1000, 3] = np.nan
    rows = [{"features": x, "target": y} for x, y in zip(features, targets, strict=True)]
    return ray.data.from_items(rows, override_num_blocks=8)


def train(config: dict) -> None:
    torch.manual_seed(0)
    model = guard.prepare(nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"])

    def train_step(batch):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch["features"]), batch["target"])
        loss.backward()
        optimizer.step()
        return loss

    batches = ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=32)
    run = guard.watch(model, optimizer)
    losses = [step.loss for step in run.train(train_step, batches, epochs=config["epochs"])]
    summary = {"first": losses[0], "last": losses[-1], "incidents": [str(each) for each in run.incidents]}
    with tempfile.TemporaryDirectory() as folder:  # Ray keeps only metrics that come with a checkpoint
        checkpoint = None
        if ray.train.get_context().get_world_rank() == 0:
            torch.save(model.state_dict(), f"{folder}/model.pt")
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report(summary, checkpoint)


if __name__ == "__main__":
    ray.data.DataContext.get_current().enable_progress_bars = False
    trainer = guard.GuardedTrainer(
        train,
        train_loop_config={"lr": 1e-2, "epochs": 2},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        # A function, so that Ray Data does not start a Ray of its own before the trainer has one.
        datasets={"train": load_rows},
        guard_config={"checkpoint": {"every": 50}},
    )
    summary = trainer.fit().metrics
    print(*summary["incidents"], sep="\n")
    print(f"the loss went from {summary['first']:.3f} to {summary['last']:.3f}")
