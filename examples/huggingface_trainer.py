"""Fine-tunes a language model on Python's help texts with the Hugging Face Trainer, through two faults.

Run: python examples/huggingface_trainer.py [--poison] [--diverge] [--unguarded]
With `--model distilbert/distilgpt2` a pretrained model takes the place of the tiny one.
"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers

import guard

CONTEXT, BATCH, DIVERGE_AT = 32, 4, 40


def load_model(name: str | None) -> tuple[transformers.PreTrainedModel, list[int]]:
    text = "".join(topics.values())[:200_000]
    if name is not None:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
        return transformers.AutoModelForCausalLM.from_pretrained(name), tokens
    shape = {"n_positions": CONTEXT, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=128, bos_token_id=0, eos_token_id=0, **shape)
    return transformers.GPT2LMHeadModel(config), list(text.encode("ascii", "ignore"))


class WeightedTrainer(transformers.Trainer):
    """Weighs each sample's loss, so one weight that is NaN poisons every gradient."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(input_ids=inputs["input_ids"])
        guesses, targets = outputs.logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:]
        losses = torch.nn.functional.cross_entropy(guesses, targets.flatten(), reduction="none")
        loss = (losses.view_as(targets).mean(1) * inputs["weight"]).mean()
        return (loss, outputs) if return_outputs else loss


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--poison", action="store_true", help="give one sample a weight of NaN")
    parser.add_argument("--diverge", action="store_true", help="raise the learning rate too far")
    parser.add_argument("--unguarded", action="store_true")
    options = parser.parse_args(arguments)

    transformers.set_seed(0)
    model, tokens = load_model(options.model)
    rows = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)[: options.steps * BATCH + 8]
    samples = [{"input_ids": row, "labels": row, "weight": 1.0} for row in rows]
    if options.poison:
        samples[20]["weight"] = float("nan")

    rate, too_high = (0.002, 0.02) if options.model else (0.1, 2.0)
    late_rate = too_high if options.diverge else rate
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: rate if step < DIVERGE_AT else late_rate
    )
    settings = transformers.TrainingArguments(
        "outputs/huggingface",
        max_steps=options.steps,
        per_device_train_batch_size=BATCH,
        max_grad_norm=0.0,
        logging_steps=10,
        save_steps=DIVERGE_AT,
        save_total_limit=1,
        remove_unused_columns=False,
        label_names=["labels"],
        prediction_loss_only=True,
        use_cpu=not torch.accelerator.is_available(),
        disable_tqdm=True,
    )
    trainer = WeightedTrainer(
        model,
        settings,
        train_dataset=samples[8:],
        eval_dataset=samples[:8],
        optimizers=(optimizer, scheduler),
    )

    if not options.unguarded:
        guard.attach(trainer)
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    trainer.accelerator.print(f"validation loss: {loss:.3f}")
    trainer.accelerator.end_training()  # gloo can abort a process that exits right after a collective


if __name__ == "__main__":
    main()
