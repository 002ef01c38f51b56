"""Has DeepSpeed itself write checkpoints, and notes beside each what it holds."""

import os

import torch
from torch import nn

from tests.support.ranks import on_ranks
from tests.support.training import layers

STEPS = 3
BF16 = {"bf16": {"enabled": True}}
VARIANTS = {
    "zero0": ({"stage": 0}, {}),
    "zero1": ({"stage": 1}, {}),
    "zero2": ({"stage": 2, "round_robin_gradients": True}, {}),
    "zero3": ({"stage": 3, "sub_group_size": 5}, {}),
    "zero0-bf16": ({"stage": 0}, BF16),
    "zero1-bf16": ({"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "zero2-bf16": ({"stage": 2}, BF16),
    "zero3-bf16": ({"stage": 3}, BF16),
    "zero2-elastic": ({"stage": 2, "elastic_checkpoint": True}, {}),
    "zero2-without-frozen": ({"stage": 2}, {}),
    "zero3-without-frozen": ({"stage": 3}, {}),
    "zero3-lora": ({"stage": 3}, {}),
}


def network(seed, lora=False):
    """With a tie, buffers, a frozen layer, and sizes that no number of ranks divides."""
    torch.manual_seed(seed)
    model = layers(
        embed=nn.Embedding(11, 7),
        frozen=nn.Linear(7, 5),
        norm=nn.BatchNorm1d(5),
        mix=nn.Linear(5, 7),
        head=nn.Linear(7, 11),
    )
    model.head.weight = model.embed.weight
    model.frozen.requires_grad_(False)
    if lora:
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["mix"]))
    return model


def two_group_adam(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": trained[::2], "weight_decay": 0.1}, {"params": trained[1::2], "lr": 0.02}]
    return torch.optim.AdamW(groups, lr=0.01)


def loss_of(model, step):
    """The same on every rank, so that a plain run makes the same steps."""
    tokens = torch.randint(11, (8,), generator=torch.Generator().manual_seed(step))
    return nn.functional.cross_entropy(model(tokens).float(), tokens.roll(1))


def write_folders(folder, names, ranks=3):
    on_ranks(ranks, _write, folder, list(names), timeout=500)


def _write(rank, folder, names):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(rank), RANK=str(rank))
    import deepspeed
    from deepspeed.ops import __compatible_ops__
    from deepspeed.utils import safe_get_full_fp32_param

    __compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled on first use
    for name in names:
        zero, rest = VARIANTS[name]
        model = network(0, "lora" in name).to(torch.bfloat16 if "bf16" in name else torch.float32)
        truth = {key: value.clone() for key, value in model.state_dict().items()}
        buckets = {
            "reduce_bucket_size": 500,
            "allgather_bucket_size": 500,
            "stage3_prefetch_bucket_size": 500,
        }
        config = {
            "train_micro_batch_size_per_gpu": 8,
            "gradient_clipping": 0,
            "zero_optimization": zero | buckets,
            **rest,
        }
        engine, *_ = deepspeed.initialize(model=model, optimizer=two_group_adam(model), config=config)
        for step in range(STEPS):
            engine.backward(loss_of(engine, step))
            engine.step()
        engine.save_checkpoint(folder / name, exclude_frozen_parameters="without" in name or "lora" in name)
        truth |= dict(model.named_buffers())
        for key, parameter in model.named_parameters(remove_duplicate=False):
            if not parameter.requires_grad:
                truth[key] = truth[key].to(parameter.dtype)
            elif zero["stage"]:
                truth[key] = safe_get_full_fp32_param(parameter)
            else:
                truth[key] = parameter.detach()
        if rank == 0:
            torch.save(truth, folder / f"{name}.truth")
