"""Prunes a conv net from 50% to 80% on scikit-learn's digits.

Its instance norm has no epsilon, so the loss is NaN as soon as pruning empties a filter. The guard finds
that out, keeps a weight in every filter, and still reaches 80%. Add --unguarded to see the failure.
"""

import argparse
import tempfile

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import guard

EPOCHS = 15
PRUNING = {"initial_sparsity": 0.5, "final_sparsity": 0.8, "begin_step": 0, "end_step": 200, "frequency": 20}


class InstanceNorm(nn.Module):
    def forward(self, x):
        return (x - x.mean((2, 3), keepdim=True)) / x.std((2, 3), keepdim=True)


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), InstanceNorm(), nn.ReLU())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--unguarded", action="store_true", help="prune and report, but repair nothing")
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels).float().reshape(-1, 1, 8, 8) / 16, torch.tensor(digits)
    test, train = torch.randperm(len(images)).split([360, len(images) - 360])
    loader = DataLoader(TensorDataset(images[train], labels[train]), batch_size=64, shuffle=True)
    model = nn.Sequential(block(1, 32), block(32, 16), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    def train_step(batch):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        return loss

    config = {"pruning": PRUNING, "mode": "observe" if options.unguarded else "repair"}
    with tempfile.TemporaryDirectory() as folder:
        run = guard.watch(model, optimizer, dir=folder, config=config)
        losses = [step.loss for step in run.train(train_step, loader, epochs=EPOCHS)]

    weights = torch.cat([weight.flatten() for weight in model.parameters() if weight.dim() > 1])
    accuracy = (model(images[test]).argmax(1) == labels[test]).float().mean()
    print(f"loss {losses[-1]:.3f}, sparsity {(weights == 0).float().mean():.1%}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
