"""The demo's Ray job. Each scenario is trained twice from the same seed: plain, and guarded."""

import logging
import sys
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import guard
from guard.demo.gpt import GPT, UnitRowHead, load_text
from guard.demo.scenarios import SCENARIOS, Update

BATCH, CONTEXT, PADDING = 16, 32, 0
BAD_BATCH_AT, PRUNE_AT = 120, 100
RATE, HIGH_RATE, WARM_UP = 5e-3, 5e-2, 20
UPDATE_EVERY = 5


def windows(text: torch.Tensor, count: int, seed: int) -> torch.Tensor:
    starts = torch.randint(len(text) - CONTEXT, (count, 1), generator=torch.Generator().manual_seed(seed))
    return text[starts + torch.arange(CONTEXT + 1)]


def next_character_loss(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    inputs, targets = batch[:, :-1], batch[:, 1:]
    losses = F.cross_entropy(model(inputs).float().transpose(1, 2), targets, reduction="none")
    counted = targets != PADDING
    return (losses * counted).sum() / counted.sum()


class Training:
    """Ordinary PyTorch, with one mistake for each scenario."""

    def __init__(self, scenario: str, text: torch.Tensor) -> None:
        torch.manual_seed(0)
        self.scenario, self.steps, self.rank = scenario, SCENARIOS[scenario].steps, dist.get_rank()
        text, self.held_out = text.split(len(text) * 9 // 10 + 1)
        self.batches = list(windows(text, self.steps * BATCH, seed=self.rank).split(BATCH))
        if scenario == "bad-batch" and self.rank == 1:
            self.batches[BAD_BATCH_AT].fill_(PADDING)
        self.gpt = GPT(context=CONTEXT, head=UnitRowHead if scenario == "pruning" else nn.Linear)
        self.model = nn.parallel.DistributedDataParallel(
            self.gpt.half() if scenario == "half-precision" else self.gpt
        )
        rate = HIGH_RATE if scenario == "high-rate" else RATE
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=rate)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: self.lr_factor(step))

    def lr_factor(self, step: int) -> float:
        return min((step + 1) / WARM_UP, (self.steps - step) / (self.steps - WARM_UP))

    def step(self, batch: torch.Tensor) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss = next_character_loss(self.model, batch)
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        return loss

    def after_step(self, index: int) -> None:
        if self.scenario == "pruning" and index == PRUNE_AT:
            weights = [(layer, "weight") for layer in self.gpt.modules() if isinstance(layer, nn.Linear)]
            prune.global_unstructured(weights, prune.L1Unstructured, amount=0.6)

    @torch.no_grad()
    def held_out_loss(self) -> float:
        return float(next_character_loss(self.gpt, windows(self.held_out, 256, seed=0)))


def plain(training: Training) -> Iterator[tuple[int, float, list[guard.Incident]]]:
    for index, batch in enumerate(training.batches):
        yield index, training.step(batch).item(), []


def guarded(training: Training, name: str) -> Iterator[tuple[int, float, list[guard.Incident]]]:
    run = guard.watch(
        training.model,
        training.optimizer,
        training.scheduler,
        name=name,
        config={"checkpoint": {"every": 50}},
    )
    for step in run.train(training.step, training.batches):
        yield step.index, step.loss, run.incidents


def train(scenario: str, text: torch.Tensor, name: str | None) -> None:
    training, reported = Training(scenario, text), 0

    def report(step: int, loss: float, incidents: list[guard.Incident], is_final: bool = False) -> None:
        update = Update(
            scenario=scenario,
            guarded=bool(name),
            step=step,
            loss=loss,
            incidents=incidents,
            is_final=is_final,
        )
        if training.rank == 0:
            print(update.model_dump_json(), flush=True)

    for index, loss, incidents in guarded(training, name) if name else plain(training):
        training.after_step(index)
        if index % UPDATE_EVERY == 0 or len(incidents) > reported:
            report(index, loss, incidents[reported:])
            reported = len(incidents)
    report(training.steps, training.held_out_loss(), [], is_final=True)


def main(prefix: str) -> None:
    logging.getLogger("guard").addHandler(logging.NullHandler())  # the incidents go out as updates
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    text = load_text()
    for scenario in SCENARIOS:
        train(scenario, text, None)
        train(scenario, text, f"{prefix}-{scenario}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
