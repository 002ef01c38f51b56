"""Turns `Settings` into their effect on the model and on one run of the step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim import Optimizer

from guard.config import GuardConfig, Precision
from guard.errors import UsageError
from guard.policy import remedies
from guard.policy.remedies.contract import UpdateRemedy
from guard.records import Action, Kind, Overrides, Settings
from guard_agents.model.optimizer_adapter import OptimizerAdapter
from guard_agents.model.user_masks import rebuild_masked_weights
from guard_agents.model.watched import Watched
from guard_agents.parallel.topology import Topology
from guard_agents.remedies import half_weights, master_weights, precision
from guard_agents.remedies.effects import Closure, Effects
from guard_agents.remedies.mask_repairs import MaskRepairs
from guard_agents.remedies.master_weights import MasterWeights
from guard_agents.remedies.pending_update import AdaptedUpdate
from guard_agents.remedies.pruner import Pruner
from guard_agents.remedies.step_precision import StepPrecision
from guard_agents.torch_internals.modules import forget_compiled_code


class SettingsApplier:
    """Puts remedies into effect: those that act on an update, and the precision, master weights and masks."""

    def __init__(
        self,
        watched: Watched,
        config: GuardConfig,
        topology: Topology,
        pruner: Pruner,
        masters: MasterWeights,
        step_precision: StepPrecision,
    ) -> None:
        self._watched = watched
        self._config = config
        self._topology = topology
        self._pruner = pruner
        self._masters = masters
        self._step_precision = step_precision
        if topology.owns_weights and (config.precision or config.pruning):
            raise UsageError(
                "the training engine owns the weights, so `precision` and `pruning` cannot be configured"
            )
        self.may_change_precision = not topology.owns_weights
        models = watched.models.values() if self.may_change_precision else ()
        self.has_half_weights = any(map(half_weights.has_half_weights, models))
        self.effects = Effects(watched)
        self._repairs = MaskRepairs(watched)
        self._weights_as: tuple[Precision | None, bool] | None = None
        self._has_cast = False
        self._own_moments: dict[str, set[str]] = {}
        """By optimizer, those whose type it had chosen itself before the first cast."""
        self._last_precision: Precision | None = None
        self._last_repairs: tuple[bool, tuple[str, ...]] = (False, ())
        self._precision_was_asked_for = config.precision is not None
        self._last_settings: Settings | None = None
        self._update_remedies: list[tuple[UpdateRemedy, Any]] = []
        self._until_update_ends = ExitStack()
        self._until_masters_leave = ExitStack()
        self._has_changed_update = False

    def precisions(self) -> tuple[Precision, ...]:
        """Return the precisions in which a step can be run."""
        return precision.available_precisions(self._watched.device) if self.may_change_precision else ()

    def precision(self, settings: Settings) -> Precision | None:
        return (settings.precision or self._config.precision) if self.may_change_precision else None

    def uses_masters(self, settings: Settings) -> bool:
        """Weights that were cast from fp16 to bf16 lose bits, and small updates would round away."""
        return settings.master_weights or (self.has_half_weights and settings.precision == "bf16")

    @property
    def needs_new_wrapper(self) -> bool:
        """A wider precision means casting weights that a live wrapper holds. A plain loop keeps its own."""
        is_held = self.has_half_weights and self._topology.holds_weights
        return is_held and not self._step_precision.holds_loop_body

    def may_write(self, overrides: Overrides) -> bool:
        """Return whether `arrive_at` may change weights or optimizer state."""
        return bool(overrides.remedies or self._config.pruning or self._config.precision)

    def arrive_at(self, step: int, overrides: Overrides) -> Settings:
        """Make the lasting changes that are due before this step."""
        settings = overrides.settings_at(step)
        self.cast_weights(settings)
        self._pruner.update(step, settings)
        for revision, remedy in enumerate(overrides.remedies, 1):
            if remedy.reset and remedy.from_step == step and not overrides.abandons(step + 1, revision):
                self.reset_optimizers(self._watched.keys_at(remedy.reset))
            if remedy.kind is Kind.COMMAND and Action.CHANGE_PRECISION in remedy.actions:
                self._precision_was_asked_for = True
        return settings

    def note_own_moments(self) -> None:
        """Call this before a restore, which may go back to when the optimizers had no state."""
        if self.has_half_weights and not self._has_cast:
            for key, optimizer in self._watched.optimizers.items():
                self._own_moments.setdefault(key, set()).update(master_weights.moments_of_own_type(optimizer))

    def cast_weights(self, settings: Settings, *, again: bool = False) -> None:
        wanted = name, with_masters = self.precision(settings), self.uses_masters(settings)
        if any(wanted):
            self.note_own_moments()
        self._has_cast |= any(wanted)  # a restore point from a trial holds types that no settings tell of
        if not self.has_half_weights or (wanted == self._weights_as and not (again and self._has_cast)):
            return
        self._weights_as = wanted
        dtype = name and precision.DTYPES[name]
        changed = [half_weights.cast_half_weights(model, dtype) for model in self._watched.models.values()]
        if any(changed):
            rebuild_masked_weights(self._watched)
            self._topology.weights_were_cast()
        for key, optimizer in self._watched.optimizers.items() if any(changed) or self._has_cast else ():
            master_weights.cast_optimizer_state(optimizer, with_masters, self._own_moments.get(key, ()))
        if not with_masters:
            self._masters.copies.clear()

    def acts_on_updates(self, settings: Settings) -> bool:
        """Return whether anything is done at an update, which then has to wait for its verdict."""
        return bool(self._on_updates(settings)) or self.uses_masters(settings) or self.sparsity is not None

    def tames_spikes(self, settings: Settings) -> bool:
        """Return whether a remedy is in force under which no finite gradient is to be vetoed."""
        return any(remedy.tames_spikes for remedy, _ in self._on_updates(settings))

    def on_gradients(self, settings: Settings, adapter: OptimizerAdapter, norm: float | None) -> None:
        """Apply the remedies that act on an update, once its gradients are there and have this norm."""
        for remedy, value in self._on_updates(settings):
            self._has_changed_update = True
            remedy.before_update(AdaptedUpdate(adapter, norm, self._until_update_ends), value)

    def on_admission(self, settings: Settings, adapter: OptimizerAdapter) -> None:
        """Call this when an update that has no closure is sure to land."""
        if self.uses_masters(settings):
            self._has_changed_update = True
            for part in adapter.parts():
                self._masters.swap_in(part, self._watched.key_of)
                self._until_masters_leave.callback(self._masters.swap_out, part)

    def measure_effects(
        self, adapter: OptimizerAdapter, stepped: list[Optimizer], settings: Settings, closure: Closure | None
    ) -> None:
        """Call this after a real update, as `Effects.measure` asks."""
        self._until_update_ends.close()  # the update without the remedy is the control
        self.effects.measure(adapter, stepped, settings, closure)

    def end_update(self) -> None:
        """Take back what was changed for one update. Call it however that has ended."""
        if self._has_changed_update:
            self._until_masters_leave.close()
            self._until_update_ends.close()
            self._has_changed_update = False

    def _on_updates(self, settings: Settings) -> list[tuple[UpdateRemedy, Any]]:
        if settings is not self._last_settings:  # every step asks
            in_force = remedies.in_force(settings)
            self._update_remedies = [(one, value) for one, value in in_force if isinstance(one, UpdateRemedy)]
            self._last_settings = settings
        return self._update_remedies

    def apply_masks(self) -> None:
        self._pruner.apply()

    def revert_pruning(self) -> None:
        """Take back the mask update of this step, if it had one."""
        self._pruner.revert()

    def take_back_mask_repairs(self) -> None:
        """Give the user's own masks back as they were made. A remedy in force repairs them again."""
        self._repairs.take_back()

    @property
    def pruned_at(self) -> int | None:
        return self._pruner.pruned_at

    @property
    def sparsity(self) -> float | None:
        return self._pruner.sparsity

    def reset_optimizers(self, keys: list[str]) -> None:
        for adapter in self._watched.adapters:
            adapter.reset_state(self._watched.parameters[key] for key in keys)

    @contextmanager
    def during_step(self, settings: Settings) -> Iterator[None]:
        name = self.precision(settings)
        repairs = (settings.live_channels, settings.dense)
        if (name, repairs) != (self._last_precision, self._last_repairs):
            forget_compiled_code()  # a compiled graph has its autocast regions and masks baked in
        if name != self._last_precision:
            self._topology.set_precision(name and precision.DTYPES[name])
        self._last_precision, self._last_repairs = name, repairs
        with ExitStack() as stack:
            if settings.live_channels or settings.dense:
                stack.enter_context(self._repairs.in_effect(settings))
            if name is not None:
                in_precision = self._step_precision.in_effect(
                    name,
                    imposes_autocast=self._precision_was_asked_for,
                    has_half_weights=self.has_half_weights,
                )
                stack.enter_context(in_precision)
            yield
