"""The optimizer adapters that exist, and the choice among them."""

from typing import Any

import torch
from torch import optim
from torch.optim import Optimizer

from guard_agents.model.deepspeed_engine import EngineAdapter
from guard_agents.model.optimizer_adapter import OptimizerAdapter, grouped_weights, groups_with_a_rate

# Not among them: Rprop reads its rate only once, and Adafactor caps it.
KNOWN_TORCH_OPTIMIZERS = frozenset(
    {
        optim.ASGD,
        optim.Adadelta,
        optim.Adagrad,
        optim.Adam,
        optim.AdamW,
        optim.Adamax,
        optim.LBFGS,
        optim.NAdam,
        optim.RAdam,
        optim.RMSprop,
        optim.SGD,
        optim.SparseAdam,
    }
)


class TorchAdapter(OptimizerAdapter):
    """Serves torch's own optimizers, but not their subclasses."""

    is_known = True

    @classmethod
    def serves(cls, optimizer: Optimizer) -> bool:
        return type(optimizer) in KNOWN_TORCH_OPTIMIZERS

    def parts(self) -> list[Optimizer]:
        return [self.optimizer]

    def weights(self) -> list[torch.Tensor]:
        return grouped_weights(self.optimizer)

    def rate_groups(self, part: Optimizer) -> list[dict[str, Any]]:
        return groups_with_a_rate(part)


ADAPTERS: tuple[type[OptimizerAdapter], ...] = (TorchAdapter, EngineAdapter, OptimizerAdapter)
"""The first that serves an optimizer gets it."""


def adapter_for(optimizer: Optimizer) -> OptimizerAdapter:
    return next(kind for kind in ADAPTERS if kind.serves(optimizer))(optimizer)
