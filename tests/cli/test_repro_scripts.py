"""`guard repro` around real commands, and the runbook's way from an alert to the line."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
TORCHRUN = (
    "torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
)

MODEL = """
import torch
from torch.utils.data import DataLoader, DistributedSampler
torch.manual_seed(0)
x, y = torch.randn(96, 4), torch.rand(96, 1) + 1
y[41] = 0
rows = [{"x": a, "labels": b} for a, b in zip(x, y)]
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
    def forward(self, x, labels):
        target = labels.log()
        return {"loss": (self.body(x) - target).square().mean()}
"""
LINE = "train.py:13"
LOOP = """
import os, sys, guard
if "sharded" in sys.argv:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    model = fully_shard(Net(), mesh=init_device_mesh("cpu", (2,)))
else:
    model = guard.prepare(Net())
optimizer = torch.optim.Adam(model.parameters())
sampler = DistributedSampler(rows, int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0)))
def step(batch):
    optimizer.zero_grad()
    loss = model(**batch)["loss"]
    loss.backward()
    optimizer.step()
    return loss
run = guard.watch(model, optimizer, name="job")
try:
    for done in run.train(step, DataLoader(rows, 4, sampler=sampler), epochs=2):
        if "live" in sys.argv and done.epoch == 1:
            print("waiting", flush=True)
            input()
            break
finally:
    open("ended", "a").write("x")
"""
HUGGING_FACE = """
import transformers
arguments = transformers.TrainingArguments(
    "out", use_cpu=True, report_to="none", per_device_train_batch_size=2, gradient_accumulation_steps=2,
    num_train_epochs=2, save_steps=1, save_total_limit=2, disable_tqdm=True,
)
transformers.Trainer(Net(), arguments, train_dataset=rows).train()
"""
LIGHTNING = """
import lightning, guard
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
    def training_step(self, batch, batch_idx):
        return self.net(**batch)["loss"]
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=2, accumulate_grad_batches=2, logger=False, enable_progress_bar=False,
    default_root_dir="out",
)
guard.attach(trainer, name="job")
trainer.fit(Module(), DataLoader(rows, 2, shuffle=True))
"""
BY_HAND = """
model = Net()
optimizer = torch.optim.Adam(model.parameters())
for batch in DataLoader(rows, 4):
    model(**batch)["loss"].backward()
    optimizer.step()
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")

    def shell(command, code=0, typed=""):
        words = shlex.split(command, comments=True)
        done = subprocess.run(words, input=typed, capture_output=True, text=True, timeout=240)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr * (code == 2)

    return shell


def written():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_the_runbooks_three_commands_lead_to_the_sample_and_the_line_while_the_run_is_live(shell):
    page = (ROOT / "docs/runbook.md").read_text().partition("## From an alert to the sample and the line")[2]
    commands = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].replace("RUN", "job").splitlines()
    Path("train.py").write_text(MODEL + LOOP)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "train.py", "live"], **pipes) as live:
        assert live.stdout.readline() == "waiting\n"
        status, incidents, debugged = (shell(each, typed="p labels.min()\ncontinue\n") for each in commands)
        assert not Path("ended").exists()
        live.communicate("\n")
    assert live.returncode == 0
    assert "running" in status and "Last incident" in status
    assert "sample 41 of the dataset" in incidents and LINE in incidents
    assert LINE in debugged and "-> target = labels.log()" in debugged and "tensor(0.)" in debugged


@pytest.mark.extra
@pytest.mark.parametrize(
    ("script", "launcher", "command"),
    [
        (LOOP, "", f"{TORCHRUN} train.py"),
        (LOOP, "", f"{TORCHRUN} train.py sharded"),
        (HUGGING_FACE, "guard exec --name job --", "python train.py"),
        (HUGGING_FACE, "guard exec --name job --", f"{TORCHRUN} train.py"),
        (LIGHTNING, "", "python train.py"),
    ],
    ids=["ddp", "fsdp", "huggingface", "huggingface-ddp", "lightning"],
)
def test_the_step_is_exact_and_no_file_changes(shell, script, launcher, command):
    Path("train.py").write_text(MODEL + script)
    shell(f"{launcher} {command}")
    before = written()
    output = shell(f"guard repro --name job --pdb -- {command}", typed="p labels.min()\ncontinue\n")
    assert "the fault came back" in output and LINE in output and "sample 41" in output
    assert "Exact: the weights are saved with the step" in output and "tensor(0.)" in output
    assert written() == before
    if script is LOOP:
        output = shell("guard repro --name job -- python train.py")
        assert LINE in output and "the run had 2 ranks and this has 1" in output
        assert ("cannot be checked in other shards" in output) == ("sharded" in command)


@pytest.mark.extra
def test_a_command_that_would_train_for_real_is_refused(shell):
    Path("train.py").write_text(MODEL + LOOP)
    Path("by_hand.py").write_text(MODEL + BY_HAND)
    shell("python train.py")
    assert "hand-written loop" in shell("guard repro --name job -- python by_hand.py", 2)
    assert "script's own command" in shell("guard repro --name job -- guard exec -- python train.py", 2)
