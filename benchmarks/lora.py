"""Fine-tunes GPT-2 (124M) with LoRA, plain and guarded: the size of each checkpoint, and the peak memory.

Downloads the model. Needs 3 GB of memory. Usage: python benchmarks/lora.py
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL, STEPS, EVERY = "openai-community/gpt2", 6, 2
TEXT = "A frozen base does not change from one step to the next, so one copy of it serves every checkpoint."


def train(folder):
    """Guarded if there is a folder."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import guard

    torch.set_num_threads(1)
    torch.manual_seed(0)
    adapters = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), adapters).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-3)
    batches = [AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids] * STEPS

    def step(batch):
        optimizer.zero_grad()
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        return loss

    started = time.process_time()
    if folder:
        config = {"checkpoint": {"every": EVERY, "keep": STEPS}}
        run = guard.watch(model, optimizer, name="lora", dir=folder, config=config)
        losses = [each.loss for each in run.train(step, batches, steps=STEPS)]
    else:
        losses = [step(batch).item() for batch in batches]
    return {
        "losses": losses,
        "seconds": time.process_time() - started,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "trainable": 3 * sum(each.nbytes for each in trained),  # with Adam's two moments
        "base": sum(each.nbytes for each in model.parameters() if not each.requires_grad),
    }


def in_own_process(folder):
    output = subprocess.run([sys.executable, __file__, folder], check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def main():
    with tempfile.TemporaryDirectory() as folder:
        plain, guarded = in_own_process(""), in_own_process(folder)
        assert plain["losses"] == guarded["losses"]
        trainable, base, seen = plain["trainable"], plain["base"], set()
        print(f"Base {base / 1e6:.0f} MB; adapters and their moments {trainable / 1e6:.2f} MB")
        checkpoints = sorted(Path(folder).glob("lora/checkpoints/step-*"))
        for checkpoint in checkpoints:
            files = {file.stat().st_ino: file.stat().st_size for file in checkpoint.iterdir()}
            added = sum(size for inode, size in files.items() if inode not in seen)
            seen |= files.keys()
            print(
                f"  {checkpoint.name} adds {added / 1e6:7.2f} MB, {added / trainable:6.2f}x the trained state"
            )
    peaks = f"plain {plain['peak'] / 1e6:.0f} MB, guarded {guarded['peak'] / 1e6:.0f} MB"
    print(f"Peak memory: {peaks} ({guarded['peak'] / plain['peak']:.2f}x)")
    extra = (guarded["seconds"] - plain["seconds"]) / (STEPS // EVERY + 1)
    print(
        f"CPU time: {extra:.1f} s for each checkpoint, {extra * STEPS / plain['seconds']:.1f}x a plain step"
    )


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1]))) if sys.argv[1:] else main()
