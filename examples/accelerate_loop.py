"""An Accelerate loop with gradient accumulation, on scikit-learn's digits.

Run: python examples/accelerate_loop.py
Or:  accelerate launch examples/accelerate_loop.py
"""

import argparse

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import guard

ACCUMULATE = 4


def load_rows() -> TensorDataset:
    features, labels = load_digits(return_X_y=True)
    return TensorDataset(torch.tensor(features).float() / 16, torch.tensor(labels))


def set_up(accelerator: Accelerator):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.99)
    return accelerator.prepare(model, optimizer, scheduler, DataLoader(load_rows(), 16, shuffle=True))


def main(arguments: list[str] | None = None) -> nn.Module:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--name", help="give it again to resume")
    options = parser.parse_args(arguments)

    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(), gradient_accumulation_steps=ACCUMULATE
    )
    model, optimizer, scheduler, loader = set_up(accelerator)
    run = guard.watch(model, optimizer, scheduler, accelerator, name=options.name)

    def train_step(batches):
        total = 0
        for features, labels in batches:
            with accelerator.accumulate(model):
                loss = nn.functional.cross_entropy(model(features), labels)
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            total += loss.detach()
        return total / len(batches)

    for step in run.train(train_step, loader, epochs=options.epochs, accumulate=ACCUMULATE):
        if step.index % 10 == 0:
            accelerator.print(f"epoch {step.epoch}, step {step.index}: loss {step.loss:.3f}")
    return accelerator.unwrap_model(model)


if __name__ == "__main__":
    main()
