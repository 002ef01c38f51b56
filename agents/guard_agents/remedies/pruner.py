"""Gradual magnitude pruning from config. Masks are applied in place, so the model keeps its form."""

from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from guard.config import PruningConfig
from guard.errors import ConfigError
from guard.records import Settings
from guard_agents.model.watched import Watched
from guard_agents.remedies import masks
from guard_agents.tensors.shards import Shard, is_sharded, local


class _Before(NamedTuple):
    """What the latest mask update replaced, kept until the run has left its step."""

    step: int
    masks: dict[str, torch.Tensor]
    weights: dict[str, torch.Tensor]
    summary: dict[str, Any]


class Masks(NamedTuple):
    """The masks at some time, with what is known of them."""

    removed: dict[str, torch.Tensor]
    summary: dict[str, Any]


class Pruner:
    """Makes and applies the masks that the `pruning` config asks for."""

    def __init__(self, watched: Watched, configured: PruningConfig | None) -> None:
        self._watched = watched
        self._configured = configured
        self._removed: dict[str, torch.Tensor] = {}
        """This rank's part of each mask, True where a weight is removed."""
        self._summary: dict[str, Any] = {
            "recipe": None,
            "pruned_at": None,
            "sparsity": None,
            "emptied": [],
            "gone": [],
        }
        self._before: _Before | None = None
        self._returning: Masks | None = None
        self.keeps_previous_masks = False
        """For a trial. The latest mask update is taken back if it can be, and no other is made."""
        if configured is not None:
            self._targets(configured, ())

    @property
    def pruned_at(self) -> int | None:
        step: int | None = self._summary["pruned_at"]
        return step

    @property
    def sparsity(self) -> float | None:
        share: float | None = self._summary["sparsity"]
        return share

    @property
    def emptied(self) -> list[str]:
        """The parameters that have a channel with no weight left."""
        return list(self._summary["emptied"])

    @property
    def emptied_layers(self) -> list[str]:
        return list(self._summary["gone"])

    @property
    def pruned(self) -> list[str]:
        return list(self._removed)

    def update(self, step: int, settings: Settings) -> None:
        """Make the masks those of this step. Called again for the same step, it starts from before them."""
        schedule = settings.pruning or self._configured
        if self._before is not None and self._before.step != step:
            self._before = None
        if self._returning is not None:
            self._put_in_place(step, self._returning)
            self._returning = None
        if self.keeps_previous_masks:
            self.revert()
        if schedule is None or self.keeps_previous_masks:
            return
        sparsity = masks.scheduled_sparsity(schedule, step)
        form = [schedule.scope, schedule.structure, list(schedule.include), list(schedule.exclude)]
        recipe = [sparsity, *form, settings.live_channels, list(settings.dense)] if sparsity else None
        if recipe == self._summary["recipe"]:
            return
        self.revert()
        if recipe != self._summary["recipe"]:
            self._prune(step, schedule, settings, sparsity)
            self._summary["recipe"] = recipe

    def present_masks(self) -> Masks:
        return Masks(self._removed, self._summary)

    def return_to(self, earlier: Masks) -> None:
        """Have the next `update` begin with these masks. Ranking anew would only find the present zeros."""
        self._returning = earlier

    def _put_in_place(self, step: int, earlier: Masks) -> None:
        if earlier.removed is not self._removed:
            self._remember(step, {key: self._watched.parameters[key] for key in earlier.removed})
            self._removed = earlier.removed
            self._summary = {**earlier.summary, "pruned_at": step}
            self.apply()

    def _remember(self, step: int, targets: dict[str, torch.Tensor]) -> None:
        weights = {key: local(weight).detach().to("cpu", copy=True) for key, weight in targets.items()}
        self._before = _Before(step, self._removed, weights, self._summary)

    def keep_way_back(self, step: int) -> None:
        """Let this step still take back the latest mask update, since no update has landed after that."""
        if self._before is not None:
            self._before = self._before._replace(step=step)

    def can_revert_at(self, step: int) -> bool:
        return self._before is not None and self._before.step == step

    @torch.no_grad()
    def revert(self) -> bool:
        """Take back this step's mask update, if it had one."""
        before, self._before = self._before, None
        if before is None:
            return False
        self._removed, self._summary = before.masks, before.summary
        for key, weight in before.weights.items():
            local(self._watched.parameters[key]).copy_(weight)
        return True

    def apply(self) -> None:
        if not self._removed:
            return
        with torch.no_grad():
            for key, removed in self._removed.items():
                local(self._watched.parameters[key]).masked_fill_(removed, 0)

    @torch.no_grad()
    def _prune(self, step: int, schedule: PruningConfig, settings: Settings, sparsity: float) -> None:
        targets = self._targets(schedule, settings.dense)
        self._remember(step, targets)

        def scores_of(weight: Any) -> torch.Tensor:
            whole = weight.full_tensor() if is_sharded(weight) else weight
            return masks.scores(
                whole, schedule.structure, settings.live_channels, lamp=schedule.scope == "lamp"
            )

        threshold = None
        if schedule.scope != "layer":
            threshold = masks.global_threshold(lambda: map(scores_of, targets.values()), sparsity)
        self._removed, emptied, gone, zeros = {}, [], [], 0
        for key, weight in targets.items():
            scores = scores_of(weight)
            count = (
                round(sparsity * scores.numel()) if threshold is None else int((scores <= threshold).sum())
            )
            mask = masks.mask_without(count, scores, weight)
            emptied += [key] if masks.empty_channels(mask) else []
            gone += [] if mask.any() else [key]
            zeros += int((~mask).sum())
            self._removed[key] = ~_own_part(mask, weight)
        reached = zeros / max(1, sum(weight.numel() for weight in targets.values()))
        self._summary = {
            "recipe": None,
            "pruned_at": step,
            "sparsity": reached,
            "emptied": emptied,
            "gone": gone,
        }
        self.apply()

    def _targets(self, schedule: PruningConfig, dense: tuple[str, ...]) -> dict[str, torch.Tensor]:
        watched = self._watched
        names = {key: name for key in watched.parameters if (name := watched.where(key))}
        for pattern in (*schedule.include, *schedule.exclude):
            if not any(_matches(name, (pattern,)) for name in names.values()):
                some = ", ".join(list(names.values())[:4])
                raise ConfigError(
                    f"the pruning pattern {pattern!r} matches no module or parameter ({some}, ...)"
                )
        targets = {}
        for key, name in names.items():
            weight = watched.parameters[key]
            asked_by_name = name in schedule.include
            wanted = not schedule.include or _matches(name, schedule.include)
            if not (asked_by_name or (wanted and self._is_a_weight_matrix(key))):
                continue
            fits = schedule.structure != "2:4" or weight.numel() // len(weight) % 4 == 0
            if fits and name not in dense and not _matches(name, schedule.exclude):
                targets[key] = weight
        if not targets and not dense:
            raise ConfigError("the pruning config leaves no weight to prune")
        return targets

    def _is_a_weight_matrix(self, key: str) -> bool:
        is_norm = "norm" in type(self._watched.owner(key)).__name__.lower()
        weight, name = self._watched.parameters[key], key.replace("/", ".").rpartition(".")[2]
        if weight.dim() < 2 or not weight.requires_grad or "bias" in name or is_norm:
            return False
        # A gain is a vector that is shaped to broadcast, as in weight normalisation.
        return name == "weight" or weight.numel() > max(weight.shape)

    def masks(self) -> dict[str, torch.Tensor | Shard]:
        """True where a weight stays."""
        kept: dict[str, torch.Tensor | Shard] = {}
        for key, removed in self._removed.items():
            weight = self._watched.parameters[key]
            place = Shard.of(weight) if is_sharded(weight) else None
            kept[key] = Shard(~removed, place.offset, place.full_shape) if place else ~removed
        return kept

    def summary(self) -> dict[str, Any]:
        return dict(self._summary)

    def restore_summary(self, summary: dict[str, Any]) -> None:
        self._summary = dict(summary)

    def restore_masks(self, kept: dict[str, torch.Tensor | Shard]) -> None:
        self._before = None
        self._removed = {
            key: ~(mask.values if isinstance(mask, Shard) else mask).to(self._watched.parameters[key].device)
            for key, mask in kept.items()
        }


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    """A pattern for a module covers all that is inside it."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def _own_part(mask: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if not is_sharded(weight):
        return mask
    part = Shard.of(weight)
    return mask[
        tuple(slice(start, start + size) for start, size in zip(part.offset, part.values.shape, strict=True))
    ]
