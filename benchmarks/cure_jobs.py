"""Jobs for cures.py. Each has a rate that a sweep chose, and is run at a multiple of it."""

import math
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


@dataclass
class Job:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler
    batches: list[Any]
    held_out: Any
    loss: Callable[[nn.Module, Any], torch.Tensor]

    def move_to(self, device: str) -> None:
        def moved(batch: Any) -> Any:
            return batch.to(device) if isinstance(batch, torch.Tensor) else tuple(map(moved, batch))

        self.model.to(device)
        self.batches = list(map(moved, self.batches))
        self.held_out = moved(self.held_out)


def linear_decay(optimizer: torch.optim.Optimizer, steps: int, warm_up: int = 1) -> Any:
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, 1 - step / steps)
    )


@cache
def source_code() -> torch.Tensor:
    """Return the bytes of some of Python's own modules."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    return torch.tensor(list(b" ".join(b"".join(map(Path.read_bytes, paths)).split()))).clamp(max=127)


def windows(tokens: torch.Tensor, count: int, rows: int, length: int) -> list[torch.Tensor]:
    return list(tokens[torch.randint(len(tokens) - length, (count, rows, 1)) + torch.arange(length + 1)])


class Gpt(nn.Module):
    def __init__(self, width: int, depth: int, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(128, width)
        self.places = nn.Parameter(0.02 * torch.randn(length, width))
        nn.init.normal_(self.tokens.weight, std=0.02)
        make = partial(nn.TransformerEncoderLayer, dropout=0.0, batch_first=True, norm_first=True)
        self.blocks = nn.ModuleList(make(width, max(width // 64, 3), 4 * width) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.places
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits: torch.Tensor = self.head(hidden)
        return logits


def next_token_loss(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    output = model(tokens[:, :-1])
    return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), tokens[:, 1:].flatten())


def gpt(rate: float, steps: int, width: int = 48, depth: int = 2, length: int = 24) -> Job:
    train, held_out = source_code().split(len(source_code()) * 9 // 10)
    model = Gpt(width, depth, length)
    optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.95), weight_decay=0.1)
    batches = windows(train, steps, 8, length)
    scheduler = linear_decay(optimizer, steps, warm_up=25)
    return Job(model, optimizer, scheduler, batches, windows(held_out, 1, 128, length)[0], next_token_loss)


def distilgpt2(rate: float, steps: int) -> Job:
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").train()
    # GPT-2's first tokens are the printable characters, and token 220 is the space.
    tokens = torch.where(source_code() > 32, source_code() - 33, 220)
    train, held_out = tokens.split(len(tokens) * 9 // 10)
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    scheduler = linear_decay(optimizer, steps)
    batches = windows(train, steps, 2, 32)
    return Job(model, optimizer, scheduler, batches, windows(held_out, 1, 16, 32)[0], next_token_loss)


def digits(count: int, rows: int, *, held_out: bool = False) -> list[tuple[torch.Tensor, torch.Tensor]]:
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pool = torch.arange(len(labels))[(torch.arange(len(labels)) % 5 == 0) == held_out]
    chosen = pool[torch.randint(len(pool), (count, rows))]
    images = pixels[chosen].float() / 16 + 0.3 * torch.randn(count, rows, 64)
    return list(zip(images, labels[chosen], strict=True))


def label_loss(model: nn.Module, batch: Any) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def on_digits(model: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> Job:
    held_out = digits(1, 1024, held_out=True)[0]
    return Job(model, optimizer, linear_decay(optimizer, steps), digits(steps, 32), held_out, label_loss)


def deep_mlp(rate: float, steps: int) -> Job:
    hidden = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(64, 10))
    return on_digits(model, torch.optim.Adam(model.parameters(), rate), steps)


def autoencoder(rate: float, steps: int) -> Job:
    widths = (64, 96, 24, 96)
    pairs = pairwise(widths)
    model = nn.Sequential(
        *(part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU())), nn.Linear(96, 64)
    )
    job = on_digits(model, torch.optim.Adam(model.parameters(), rate), steps)
    job.loss = lambda model, batch: F.mse_loss(model(batch[0]), batch[0])
    return job


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.first = nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after))
        self.second = nn.Sequential(nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after))
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.extend([nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return F.relu(self.second(F.relu(self.first(images))) + self.shortcut(images))


def resnet18(rate: float, steps: int) -> Job:
    widths = [64 * 2 ** math.floor(max(place - 1, 0) / 2) for place in range(9)]
    stem = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()
    blocks = map(Residual, widths, widths[1:])
    model = nn.Sequential(*stem, *blocks, nn.Flatten(), nn.Linear(512, 10))
    return on_digits(model, torch.optim.SGD(model.parameters(), rate, 0.9, weight_decay=5e-4), steps)


JOBS: dict[str, tuple[Callable[[float, int], Job], float]] = {
    "small_gpt": (gpt, 0.003),
    "deep_mlp": (deep_mlp, 0.01),
    "autoencoder": (autoencoder, 0.003),
    "gpt_5m": (partial(gpt, width=256, depth=6, length=32), 0.001),
    "resnet18": (resnet18, 0.05),
    "distilgpt2": (distilgpt2, 1e-4),
}
"""Each with its rate. Those of the three large ones are customary, and were not swept."""
SMALL = ("small_gpt", "deep_mlp", "autoencoder")
