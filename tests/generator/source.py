"""Writes a program's source: the plain script, and its port to `guard.watch`."""

import re
from textwrap import indent

from tests.generator.program import Program

_SHORT = {"STEPS": 60, "TURN": 30}
_LONG = {"STEPS": 280, "TURN": 120}
_CONSTANTS = {"BATCH": 16, "ACCUMULATE": 1, "RATE": 0.01, "EPOCH": 20, "FAULT_AT": "TURN + 23", "SPARE": 0}

_WORDS = {
    "body": "nn.Linear(8, 16), nn.Tanh()",
    "net": "model",
    "weights": "model.parameters()",
    "optimizer": "torch.optim.Adam($weights, RATE)",
    "real": "optimizer",
    "each": "optimizer",
    "data": "list(zip(xs.split(BATCH), ys.split(BATCH)))",
    "batches": "data",
    "output": "output = net(x)",
    "cast": "",
    "criterion": "F.mse_loss(output, y)",
    "zero_before": "$each.zero_grad()",
    "backward": "loss.backward()",
    "passes": "loss = compute_loss(batch, step)\n$backward",
    "unscale": "",
    "update": "$each.step()",
    "returned": "loss",
    "reported": "done.loss",
    "name": '"job"',
    "seed": "0",
    "rank": "0",
    "faulty": "",
    "all_epochs": "STEPS // EPOCH",
    "last_epoch": "STEPS // EPOCH",
    "config": "{}",
    "in_step": "{write}",
    "in_body": "",
    "wrote": "observe.wrote(model)",
}

# A slot that ends in `...` holds the heads of blocks, and all that follows it is inside them.
_SCRIPT = """
import collections, contextlib, copy, itertools, math, os, random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
{imports}

import observe

{constants}
ROWS = EPOCH * ACCUMULATE * BATCH - SPARE

{definitions}

{start}
{around_all...}
{around_model...}
random.seed($seed)
np.random.seed($seed)
torch.manual_seed($seed)
body = nn.Sequential($body)
model = nn.Sequential(collections.OrderedDict(body=body, head=nn.Linear(16, 2)))
{model}
net = $net
{around_optimizer...}
name = $name
optimizer = $optimizer
{setup}
{open}
{state}

source = torch.Generator().manual_seed($rank)
truth = torch.randn(8, 2, generator=torch.Generator().manual_seed(7)) / 3
xs = torch.randn(ROWS, 8, generator=source)
ys = (xs @ truth).tanh() + 0.2 * torch.randn(ROWS, 2, generator=source)
held_out = torch.randn(32, 8, generator=torch.Generator().manual_seed(8))
{rows}
{data}
data = $data

def compute_loss(batch, step):
    x, y = batch
    {batch}
    x = x$cast
    $output
    output = output.float()
    loss = $criterion
    {loss}
    return loss

@torch.no_grad()
def evaluate(module):
    module.eval()
    error = F.mse_loss(module(held_out$cast).float(), (held_out @ truth).tanh())
    module.train()
    return error.item()

{loop}
{after_loop}
observe.finish(name, {compared})
"""

_STEP = """
observe.begin(name, step, model)
{before_forward}
$zero_before
$passes
{before_update}
observe.updating(model)
$update
observe.updated(model)
{after_update}
$in_step
"""

_BODY = """
$in_body
{body}
if step % 10 == 0:
    print(name, step, f"{loss:.4f}")
observe.end(step, loss, model)
{after_body}
"""

_PLAIN = {
    "open": "state = {}\nstep = 0",
    "loop": """
{own_resume}
{around_loop...}
{before_loop}
for epoch in range(step // EPOCH, $last_epoch):
    for batch in $batches:
        {step}
        loss = loss.item()
        {rest}
        step += 1
    {epoch_end}
    {own_save}
""",
}

_PORT = {
    "open": "run = guard.watch({watched}, name=name, config=$config)",
    "loop": """
def train_step(batch):
    step = run.index
    {step}
    return $returned

def end_epoch(epoch):
    {epoch_end}
    return

{around_loop...}
{before_loop}
for done in run.train(train_step, data, epochs=$last_epoch, accumulate=ACCUMULATE{on_epoch_end}):
    step = done.index
    loss = $reported
    {rest}
""",
}

_SLOT_LINE = re.compile(r"( *)\{(\w+)(\.\.\.)?\}")
_WORD_LINE = re.compile(r"( *)\$(\w+)")
_WORD = re.compile(r"\$(?!each\b)(\w+)")


def plain_source(program: Program, *, has_fault: bool = True) -> str:
    """Return the script that knows nothing of the guard. Without its fault it keeps its length."""
    writer = _Writer(program, _PLAIN)
    if not has_fault:
        writer.words["faulty"] = "False and "
    return writer.write()


def ported_source(program: Program) -> str:
    """Return the same training, with its step as a function under `guard.watch`."""
    writer = _Writer(program, _PORT)
    writer.slots["imports"] += "\nimport guard"
    if writer.slots.get("epoch_end"):
        writer.inline["{on_epoch_end}"] = ", on_epoch_end=end_epoch"
    else:
        writer.slots["loop"] = re.sub(r"def end_epoch.*?return\n", "", writer.slots["loop"], flags=re.S)
    if writer.words["in_step"]:
        # A rollback may cross a write of the step function, because it runs that function again.
        writer.words["wrote"] = ""
    return re.sub(r"(?<![\w.])state(?=\[|\.setdefault|,|\))", "run.state", writer.write())


def config_of(program: Program) -> str:
    """Return the guard's configuration, as text that is both JSON and Python."""
    return _Writer(program, _PLAIN).words["config"]


class _Writer:
    """Fills the templates with what a program's options bring."""

    def __init__(self, program: Program, form: dict[str, str]) -> None:
        self.words = dict(_WORDS)
        self.slots = {"imports": "", "step": _STEP.strip(), "rest": _BODY.strip()}
        self.slots |= {name: text.strip() for name, text in form.items()}
        constants = (_LONG if "long" in program.tags else _SHORT) | _CONSTANTS
        watched = ["net", "optimizer"]
        compared = []
        for option in program.options:
            self.words |= option.words
            constants |= option.constants
            watched += option.watch
            compared += option.compare
            for name, text in option.slots.items():
                gap = "\n\n" if name == "definitions" else "\n"
                self.slots[name] = (self.slots.get(name, "") + gap + text).strip()
        self.slots["constants"] = "\n".join(f"{name} = {value}" for name, value in constants.items())
        names = ["model", *watched[1:], *compared, "state"]
        self.inline = {
            "{watched}": ", ".join(watched),
            "{compared}": ", ".join(f"{name}={name}" for name in names),
            "{on_epoch_end}": "",
        }
        self._used: set[str] = set()

    def write(self) -> str:
        lines = []
        depth = 0
        for line in self._expand(_SCRIPT.strip()):
            if line.startswith("\0"):
                lines.append(indent(line[1:], "    " * depth))
                depth += line.endswith(":")
            else:
                lines.append(indent(line, "    " * depth))
        lines += ["", *self._expand("{last}")]
        if unknown := self.slots.keys() - self._used - {"own_resume", "own_save"}:
            raise ValueError(f"the templates have no slot named {sorted(unknown)}")
        text = "\n".join(lines)
        for mark, replacement in self.inline.items():
            text = text.replace(mark, replacement)
        text = re.sub(r" +x = x\n", "", text)
        return re.sub(r"\n{3,}", "\n\n", text).strip() + "\n"

    def _expand(self, text: str) -> list[str]:
        """Return the finished lines. One that opens a block around the rest begins with a null character."""
        lines = []
        for line in text.splitlines():
            if slot := _SLOT_LINE.fullmatch(line):
                self._used.add(slot[2])
                margin = "\0" if slot[3] else slot[1]
                lines += [margin + inner for inner in self._expand(self.slots.get(slot[2], ""))]
            elif (word := _WORD_LINE.fullmatch(line)) and word[2] != "each":
                lines += [word[1] + inner for inner in self._expand(self.words[word[2]])]
            else:
                lines += self._fill(line)
        return lines

    def _fill(self, line: str) -> list[str]:
        while _WORD.search(line):
            line = _WORD.sub(lambda word: self.words[word[1]], line)
        if "$each" not in line:
            return [line]
        return [line.replace("$each", optimizer) for optimizer in self.words["each"].split()]
