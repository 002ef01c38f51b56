"""An ImageNet-style loop on scikit-learn's digits: epochs, validation, an epoch scheduler and a best score.

Run: python examples/imagenet_style.py
Or:  guard run --workers 2 examples/imagenet_style.py
"""

import argparse
import os

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import guard


def load_images() -> tuple[TensorDataset, TensorDataset]:
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    return TensorDataset(images[:1500], labels[:1500]), TensorDataset(images[1500:], labels[1500:])


def make_model() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

    return nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Dropout(0.1), nn.Linear(128, 10))


@torch.no_grad()
def validate(model: nn.Module, loader: DataLoader, device: torch.device) -> float:
    model.eval()
    hits = sum((model(images.to(device)).argmax(1).cpu() == labels).sum() for images, labels in loader)
    model.train()
    return float(hits / len(loader.dataset))


def main(arguments: list[str] | None = None) -> nn.Module:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--name", help="give it again to resume")
    options = parser.parse_args(arguments)
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    torch.manual_seed(0)
    model = guard.prepare(make_model())
    device = next(model.parameters()).device
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.1)
    train_set, validation_set = load_images()
    train_loader = DataLoader(train_set, 32, sampler=DistributedSampler(train_set, world_size, rank))
    run = guard.watch(model, optimizer, scheduler, name=options.name)

    def train_step(batch):
        images, labels = batch
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        return loss

    def end_epoch(epoch):
        accuracy = validate(model, DataLoader(validation_set, 128), device)
        scheduler.step()
        run.report(accuracy=accuracy)
        run.state["best"] = max(accuracy, run.state.get("best", 0.0))
        if rank == 0:
            print(f"epoch {epoch}: accuracy {accuracy:.1%}, best {run.state['best']:.1%}")

    for step in run.train(train_step, train_loader, epochs=options.epochs, on_epoch_end=end_epoch):
        if rank == 0 and step.index % 50 == 0:
            print(f"step {step.index}: loss {step.loss:.3f}")
    return model


if __name__ == "__main__":
    main()
