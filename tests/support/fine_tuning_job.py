"""Fine-tunes distilgpt2 on Python's help texts. One sample is bad, and rank 1 is killed once."""

import json
import os
import signal
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import guard

MODEL, STEPS, BAD_STEP, KILLED_STEP = "distilbert/distilgpt2", 10, 3, 8

print("arguments", json.dumps(sys.argv[1:]))
rank, marker = int(os.environ["RANK"]), Path("killed")
text = "".join(topics.values())[:20_000]
tokens = transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=True)(
    text, verbose=False
).input_ids
rows = torch.tensor(tokens).unfold(0, 32, 32)
rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
held_out, batches = rows[:8], rows[8:][rank::2].split(2)
weights = [float("nan") if (rank, index) == (1, BAD_STEP) else 1.0 for index in range(STEPS)]

gpt = transformers.AutoModelForCausalLM.from_pretrained(MODEL, local_files_only=True)
model = guard.prepare(gpt)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0005)


def train_step(batch):
    optimizer.zero_grad()
    loss = model(batch["rows"], labels=batch["rows"]).loss * batch["weight"]
    loss.backward()
    optimizer.step()
    return loss


@torch.no_grad()
def validate(when):
    if rank == 0:
        print(f"held-out loss {when}: {gpt(held_out, labels=held_out).loss:.3f}")


validate("before")
data = [
    {"rows": rows, "weight": torch.tensor(weight)} for rows, weight in zip(batches, weights, strict=False)
]
for step in guard.watch(model, optimizer).train(train_step, data, epochs=1):
    if (rank, step.index) == (1, KILLED_STEP) and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
validate("after")
