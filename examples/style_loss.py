"""A style loss that no setting can cure, so the guard halts and says which line to change.

The epsilon is outside the root. Where ReLU has zeroed a whole channel the loss is finite, but its gradient is
NaN. Add --fixed to follow the guard's advice.
"""

import argparse
import sys
import tempfile

import torch
import torch.nn.functional as F
from torch import nn

import guard


class ChannelStd(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, features):
        variance = features.var((2, 3))
        if self.fixed:
            return (variance + 1e-8).sqrt()
        return variance.sqrt() + 1e-8


class Stylist(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3)
        self.stats = ChannelStd(fixed)

    def forward(self, images):
        features = self.conv(images)
        return self.stats(features * (features > 0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="move the epsilon inside the root")
    torch.manual_seed(0)
    model = Stylist(parser.parse_args().fixed)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    images, style = list(torch.rand(60, 8, 3, 12, 12)), torch.rand(16) / 2

    def train_step(batch):
        optimizer.zero_grad()
        loss = F.mse_loss(model(batch).mean(0), style)
        loss.backward()
        optimizer.step()
        return loss

    with tempfile.TemporaryDirectory() as folder:
        try:
            losses = [
                step.loss for step in guard.watch(model, optimizer, dir=folder).train(train_step, images)
            ]
        except guard.Halted as halt:
            incident = halt.incident
            sys.exit(f"halted in the {incident.phase} pass of `{incident.where}`, at {incident.source}")
    print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
