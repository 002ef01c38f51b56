"""The adapter for torch's own optimizers, and the choice among all adapters."""

from typing import Any

import torch
from torch import optim
from torch.optim import Optimizer

from guard_agents.libraries import adapters_of
from guard_agents.model.optimizer_adapter import OptimizerAdapter, grouped_weights, groups_with_a_rate
from guard_agents.model.stand_in import StandInAdapter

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


def has_line_search(optimizer: Optimizer) -> bool:
    """Tell whether its `step` calls the closure at trial points, and backs off from those that overflow."""
    return isinstance(optimizer, optim.LBFGS) and optimizer.param_groups[0]["line_search_fn"] is not None


def adapter_for(optimizer: Optimizer) -> OptimizerAdapter:
    """Return the first adapter that serves it: a built-in one, a library's, or the one for any optimizer."""
    if TorchAdapter.serves(optimizer):
        return TorchAdapter(optimizer)
    if StandInAdapter.serves(optimizer):
        return StandInAdapter(optimizer)
    serving = (kind for kind in adapters_of(OptimizerAdapter) if kind.serves(optimizer))
    return next(serving, OptimizerAdapter)(optimizer)
