"""A nanoGPT-style loop: endless random batches, a hand-made schedule, accumulation and evaluation on rank 0.

Run: python examples/nanogpt.py [--compile]
Or:  torchrun --nproc-per-node 2 examples/nanogpt.py
"""

import argparse
import contextlib
import math
import os
from pydoc_data.topics import topics

import torch
from torch import nn

import guard

CONTEXT, BATCH, ACCUMULATE, WIDTH = 32, 8, 2, 64
PEAK_LR, WARM_UP = 3e-3, 10

TEXT = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
TRAIN, VALIDATION = TEXT[:-20_000], TEXT[-20_000:]


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))
        self.register_buffer(
            "mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT), persistent=False
        )

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.places.weight
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())


def get_batch(text: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    windows = text[torch.randint(len(text) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
    return windows[:, :-1], windows[:, 1:]


def endless_batches(epoch: int):
    """It draws from the global generator, which a rollback or a resume restores."""
    while True:
        yield get_batch(TRAIN)


def learning_rate(step: int, steps: int) -> float:
    return PEAK_LR * min((step + 1) / WARM_UP, 0.55 + 0.45 * math.cos(math.pi * step / steps))


@torch.no_grad()
def evaluate(model: nn.Module, device: torch.device) -> float:
    model.eval()
    losses = [model(*(part.to(device) for part in get_batch(VALIDATION))) for _ in range(8)]
    model.train()
    return torch.stack(losses).mean().item()


def main(arguments: list[str] | None = None) -> nn.Module:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--compile", nargs="?", const="inductor", metavar="BACKEND")
    parser.add_argument("--name", help="give it again to resume")
    options, rank = parser.parse_args(arguments), int(os.environ.get("RANK", 0))

    torch.manual_seed(rank)
    bare_model = Gpt()
    model = guard.prepare(
        torch.compile(bare_model, backend=options.compile) if options.compile else bare_model
    )
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    device, no_sync = bare_model.mask.device, getattr(model, "no_sync", contextlib.nullcontext)
    run = guard.watch(model, optimizer, name=options.name)

    def train_step(batches):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(run.index, options.steps)
        optimizer.zero_grad()
        total = 0
        for count, (tokens, targets) in enumerate(batches, 1):
            with no_sync() if count < len(batches) else contextlib.nullcontext():
                loss = model(tokens.to(device), targets.to(device)) / len(batches)
                loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return total

    for step in run.train(train_step, endless_batches, steps=options.steps, accumulate=ACCUMULATE):
        if rank == 0 and (step.index + 1) % 20 == 0:
            run.report(val_loss=(val_loss := evaluate(bare_model, device)))
            print(f"step {step.index + 1}: loss {step.loss:.3f}, validation loss {val_loss:.3f}")
    return bare_model


if __name__ == "__main__":
    main()
