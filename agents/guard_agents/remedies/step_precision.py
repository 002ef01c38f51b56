"""Holds one run of the step to the precision that a remedy, an operator or the config has chosen."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from guard.config import Precision
from guard_agents.model.watched import Watched
from guard_agents.parallel.topology import Topology
from guard_agents.remedies import precision
from guard_agents.tensors.names import unwrap
from guard_agents.torch_internals.interception import switch_mode


class StepPrecision:
    """Overrides the script's autocast regions and casts while a step runs.

    Where the script owns its loop, a step holds the loop's whole body, and the last one all that follows
    the training. So there the casts of code that does not train, such as an export, are left alone.
    """

    def __init__(self, watched: Watched, topology: Topology, *, holds_loop_body: bool) -> None:
        self._watched = watched
        self._topology = topology
        self.holds_loop_body = holds_loop_body
        self._casts_needed: dict[Precision, bool] = {}
        self._in_effect = ExitStack()

    @contextmanager
    def in_effect(self, name: Precision, *, imposes_autocast: bool, has_half_weights: bool) -> Iterator[None]:
        """With `imposes_autocast`, a model that the script runs in fp32 is narrowed too."""
        dtype = precision.DTYPES[name]
        casts = None
        with self._in_effect as stack:
            stack.enter_context(precision.overridden_autocast(dtype))
            if imposes_autocast and name != "fp32" and not has_half_weights:
                for model in self._watched.models.values():
                    imposed = precision.imposed_autocast(
                        unwrap(model), dtype, self._watched.device, may_hook_model=not self.holds_loop_body
                    )
                    stack.enter_context(imposed)
            # It costs time on every operation, so it is dropped once a whole step has not needed it.
            if self._casts_needed.get(name, not self._topology.casts_inputs):
                casts = precision.OverriddenCasts(dtype, only_in_training=self.holds_loop_body)
                switch_mode(casts, on=True)
                stack.callback(switch_mode, casts, on=False)
            yield
        self._casts_needed[name] = casts is not None and (casts.was_needed or has_half_weights)

    def lift(self) -> None:
        """End the overrides for the rest of this step, since the script has turned to another training."""
        self._in_effect.close()
