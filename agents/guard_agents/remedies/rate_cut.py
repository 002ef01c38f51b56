"""Applies a lowered learning rate to one call of `optimizer.step`."""

from typing import Any

from torch.optim import Optimizer

from guard_agents.model.optimizer_adapter import OptimizerAdapter


class RateCut:
    """Scales each rate only while its own optimizer steps, so no schedule can overwrite or compound it."""

    def __init__(self, adapter: OptimizerAdapter, factor: float) -> None:
        self._adapter = adapter
        self._factor = factor
        self._replaced: list[list[tuple[dict[str, Any], Any]]] = []
        """For each call that is running, outermost first: the groups that it scaled, with their rates."""
        self._scaled_rates: list[Any] = []
        self.entered: list[Optimizer] = []
        """The optimizers that have stepped, outermost first."""

    def enter(self, part: Optimizer) -> None:
        """Call this when the optimizer's `step` begins, and when that of one inside it does."""
        self.entered.append(part)
        replaced = []
        for group in self._adapter.rate_groups(part) if self._factor != 1 else ():
            rate = group["lr"]
            # A wrapper may share its groups with the optimizer inside, or hand its rate down.
            if not any(rate is scaled for scaled in self._scaled_rates):
                replaced.append((group, rate))
                group["lr"] = rate * self._factor
                self._scaled_rates.append(group["lr"])
        self._replaced.append(replaced)

    def leave(self) -> None:
        """Give back the rates of the innermost call."""
        for group, rate in self._replaced.pop():
            group["lr"] = rate

    def leave_all(self) -> None:
        while self._replaced:
            self.leave()

    @property
    def is_nested(self) -> bool:
        """Whether an inner call has begun and was not seen to end."""
        return len(self._replaced) > 1
