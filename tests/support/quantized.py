"""Small jobs that train with bitsandbytes and torchao."""

import functools

import pytest
import torch
from torch import nn

from tests.support.training import Job, adam, layers, whole


@pytest.fixture
def eager():
    """torchao's optimizers would compile their step."""
    with torch.compiler.set_stance("force_eager"):
        yield


def network(base=None):
    return layers(
        first=nn.Linear(6, 128), base=base or nn.Linear(128, 128), act=nn.Tanh(), head=nn.Linear(128, 1)
    )


def nf4(**options):
    import bitsandbytes

    base = bitsandbytes.nn.Linear4bit(128, 128, quant_type="nf4", compute_dtype=torch.float32, **options)
    return network(base.to("cpu"))


def llm_int8():
    import bitsandbytes

    return network(bitsandbytes.nn.Linear8bitLt(128, 128, has_fp16_weights=False).to("cpu"))


def frozen_nf4():
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    model = network()
    model.base.weight = nn.Parameter(to_nf4(model.base.weight.detach(), 64, 16), requires_grad=False)
    return model


def quantized(config):
    from torchao import quantization
    from torchao.prototype import quantized_training

    model = network()
    make = getattr(quantization, config, None) or getattr(quantized_training, config)
    quantization.quantize_(model, make(), lambda _, name: name == "base")
    return model


def torchao_optimizer(name):
    def make(parameters):
        from torchao import optim

        return getattr(optim, name)(parameters, lr=1e-3)

    return make


def bitsandbytes_adam(parameters):
    import bitsandbytes

    return bitsandbytes.optim.Adam8bit(parameters, lr=1e-3)


JOBS = {
    "QLoRA": (nf4, adam),
    "QLoRA packed in bfloat16": (functools.partial(nf4, quant_storage=torch.bfloat16), adam),
    "LLM.int8": (llm_int8, adam),
    "bitsandbytes moments": (network, bitsandbytes_adam),
    "8-bit moments": (network, torchao_optimizer("AdamW8bit")),
    "4-bit moments": (network, torchao_optimizer("AdamW4bit")),
    "float8 moments": (network, torchao_optimizer("AdamWFp8")),
    "frozen nf4": (frozen_nf4, adam),
    "frozen int8": (lambda: quantized("Int8WeightOnlyConfig"), adam),
    "frozen float8": (lambda: quantized("Float8WeightOnlyConfig"), adam),
    "trained int8": (lambda: quantized("int8_weight_only_quantized_training"), torchao_optimizer("_AdamW")),
}


def raw(value):
    """Tensors as bytes, and wrappers as the tensors among their attributes."""
    if isinstance(value, dict):
        return {key: raw(item) for key, item in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    if hasattr(value, "__tensor_flatten__"):
        inner = {name: item for name, item in vars(value).items() if isinstance(item, torch.Tensor)}
        return raw(inner or {"local": value._local_tensor})
    return value.detach().reshape(-1).view(torch.uint8).clone()


class QuantizedJob(Job):
    def bits(self):
        states = [self.bare.state_dict(), self.optimizer.state_dict()["state"]]
        return [*map(raw, states), whole(self.scheduler.get_last_lr()), torch.get_rng_state()]


def quantized_job(kind, **options):
    return QuantizedJob(*JOBS[kind], **options)
