"""Works out, without touching the model, the value that each of its entries is to get."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from guard.errors import CheckpointError
from guard_agents.checkpoints.finiteness import count_non_finite
from guard_agents.loading.findings import Severity, some
from guard_agents.loading.formats.pickles import Opaque
from guard_agents.loading.formats.source import LazyTensor, children, realize
from guard_agents.loading.health import judge_values
from guard_agents.loading.live_model import LiveModel
from guard_agents.loading.report import LoadReport
from guard_agents.loading.selection import Selection
from guard_agents.loading.tensor_stats import stats_of
from guard_agents.loading.weight_forms import Form, Weight, as_matrix, norm_dim, shape_of
from guard_agents.tensors.shards import is_sharded
from guard_agents.tensors.subclasses import class_name, is_wrapper, leaves, with_inner
from guard_agents.torch_internals.state_dicts import EXTRA_STATE

_SPECTRAL_TOLERANCE = 0.1


class Conversion:
    """Making one reads and judges every tensor that the model needs, and raises CheckpointError to refuse."""

    def __init__(
        self, selection: Selection, target: LiveModel, own_masks: Mapping[str, LazyTensor], report: LoadReport
    ) -> None:
        self.values: dict[str, Any] = {}
        """By plain key of the model's state dict."""
        self.masks: dict[str, torch.Tensor] = {}
        """For plain parameters that were saved pruned."""
        self.hooked_masks: dict[str, torch.Tensor] = {}
        """For tied parameters that were pruned in one of their uses only."""
        self.origins: dict[str, str] = {}
        """The model's entry for each saved entry that was taken over as it is, and so keeps its moments."""
        self.kept: set[str] = set()
        """The entries that stay as they are, such as the base weights under an adapter."""
        self._target, self._report = target, report
        self._notes: dict[str, list[str]] = defaultdict(list)
        self._read: dict[LazyTensor, torch.Tensor] = {}
        sources = {key: selection.source_of(key) for key in target.weights}
        for key, weight in target.weights.items():
            if (source := sources[key] or self._stand_in(key, sources)) is None:
                own = {entry.key: entry.value for entry in weight.entries()}
                self.values |= own
                if key in selection.kept:
                    self.kept.update(own)
                elif not selection.kept:
                    self._notes["kept the model's own value, which was not saved, of"].append(key)
                continue
            if (mask := own_masks.get(source.key)) is not None:
                source = Weight(
                    source.key, Form.PRUNED, parts={"orig": source, "mask": Weight("", value=mask)}
                )
            self._assign(weight, self._loaded(source, weight))
        self._check_ties()
        report.adapted += [f"{note} {', '.join(keys)}" for note, keys in self._notes.items()]

    def _stand_in(self, key: str, sources: Mapping[str, Weight | None]) -> Weight | None:
        twin = next(filter(None, (sources[other] for other in self._target.tied_to(key))), None)
        if twin is None:
            return None
        self._notes["filled from the weight that it is tied to:"].append(key)
        return twin.main

    def _loaded(self, source: Weight, weight: Weight) -> Weight:
        if source.form is not Form.PLAIN:
            return dataclasses.replace(
                source, parts={r: self._loaded(p, weight) for r, p in source.parts.items()}
            )
        lazy = source.value
        if not isinstance(lazy, LazyTensor):
            return dataclasses.replace(source, value=_plain_value(source.key, lazy))
        if lazy not in self._read:
            try:
                self._read[lazy] = _quantized_like(weight.main.value, lazy) if lazy.inner else lazy.read()
            except CheckpointError as error:
                raise type(error)(f"{source.key}: {error}") from error
            for values in leaves(self._read[lazy]):
                self._judge(source.key, values, weight.main.value, lazy.may_be_non_finite)
        return dataclasses.replace(source, value=self._read[lazy])

    def _judge(self, key: str, value: torch.Tensor, live: Any, excused: bool) -> None:
        found = stats_of(LazyTensor.of(value))
        if found.non_finite and found.non_finite.could_be_mask and shape_of(live) == found.shape:
            excused |= not is_sharded(live) and torch.equal(live.isneginf().cpu(), value.isneginf())
        for finding in judge_values(
            key, found, excused=excused, trained=isinstance(live, torch.nn.Parameter)
        ):
            if finding.severity is Severity.ERROR:
                raise CheckpointError(str(finding))
            if finding.severity is Severity.WARNING:
                self._report.warnings.append(str(finding))

    def _assign(self, weight: Weight, source: Weight) -> None:
        if weight.form is Form.PLAIN and source.form is Form.PLAIN:
            self._set(weight, source.value)
            if source.key:
                self.origins[source.key] = weight.key
        elif weight.form is source.form and _same_scheme(weight, source):
            for role, part in weight.parts.items():
                self._assign(part, source.parts[role])
        elif weight.form is Form.PLAIN and source.form is Form.PRUNED:
            self._unprune(weight, source)
        else:
            self._convert(weight, source)
        if source.form is Form.PRUNED and not source.parts["mask"].compute().any():
            self._report.warnings.append(f"{weight.key} is pruned away: its mask is all zeros")

    def _unprune(self, weight: Weight, source: Weight) -> None:
        mask = source.parts["mask"].compute()
        is_tied = weight.key in self._target.weights and self._target.tied_to(weight.key)
        if is_tied and source.parts["mask"].key:  # the guard's own masks have no key, and cover every use
            self._assign(weight, source.parts["orig"])
            self.hooked_masks[weight.key] = mask
            self._notes[
                "attached torch.nn.utils.prune, as the mask covers one use of a tied weight, to"
            ].append(weight.key)
            return
        self._set(weight, source.compute())
        if source.parts["orig"].form is Form.PLAIN:
            self.origins[source.main.key] = weight.key
        self.masks[weight.key] = mask != 0
        self._notes["applied the pruning mask, which stays in force in training, of"].append(weight.key)

    def _convert(self, weight: Weight, source: Weight) -> None:
        dim = self._target.spectral_dim(weight.key)
        value = source.compute(dim)
        if not isinstance(value, torch.Tensor) or not (
            weight.form is Form.PLAIN or self._target.is_computed(weight)
        ):
            wanted = some([entry.key for entry in weight.entries()])
            raise CheckpointError(f"it does not match the model: {wanted} are missing from it")
        if bad := count_non_finite(value):
            raise CheckpointError(f"{source.key} is not finite: in its {source.form} form it comes to {bad}")
        self._notes[f"converted from {source.form} to {weight.form} form:"].append(weight.key)
        if weight.form is Form.PLAIN:
            self._set(weight, value)
            return
        if weight.form is Form.PRUNED:
            parts = {"orig": value, "mask": self._mask_for(weight, value)}
        elif weight.form is Form.WEIGHT_NORM:
            parts = _as_weight_norm(value, norm_dim(shape_of(weight.parts["g"].main.value)))
        else:
            parts = _as_spectral_norm(weight.key, value, dim or 0)
        keeps_moments = weight.form is Form.PRUNED and source.form is Form.PLAIN
        for role, part in parts.items():
            origin = source.key if keeps_moments and role == "orig" else ""
            self._assign(weight.parts[role], Weight(origin, value=part))

    def _mask_for(self, weight: Weight, value: torch.Tensor) -> torch.Tensor:
        """The saved zeros. The model's own mask would change what the checkpoint computes."""
        live: torch.Tensor = weight.parts["mask"].main.value.cpu()
        if live.shape == value.shape and not value.any():
            return live  # initialised to zero, not pruned
        if live.shape == value.shape and (revived := int(((live == 0) & (value != 0)).sum())):
            self._report.warnings.append(
                f"the mask of {weight.key} now follows the checkpoint's zeros, "
                f"which unmasks {revived} weights that the model had pruned"
            )
        return (value != 0).to(live.dtype)

    def _set(self, weight: Weight, value: Any) -> None:
        live = weight.value
        if isinstance(live, torch.Tensor) and not weight.key.endswith(EXTRA_STATE):
            if not isinstance(value, torch.Tensor):
                raise CheckpointError(
                    f"{weight.key} is a {type(value).__name__} in it, and a tensor in the model"
                )
            if live.is_meta:
                raise CheckpointError(f"{weight.key} is on the meta device: call model.to_empty() first")
            if value.dtype != live.dtype:
                value = self._cast(weight.key, value, live.dtype)
        self.values[weight.key] = value

    def _cast(self, key: str, value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        change = f"from {value.dtype} to {dtype}".replace("torch.", "")
        if value.is_quantized or (value.is_complex() and not dtype.is_complex):
            raise CheckpointError(f"{key} has another dtype than in the model, and cannot be cast {change}")
        cast = value.to(dtype)
        if dtype.is_floating_point and value.is_floating_point():
            if count_non_finite(cast) != count_non_finite(value) and "mask" not in key:
                raise CheckpointError(f"{key} would overflow, and not be finite, when cast {change}")
        elif not torch.equal(cast.to(value.dtype), value) or (
            dtype.is_floating_point and value.dtype is torch.int8
        ):
            raise CheckpointError(f"{key} has another dtype than in the model, and cannot be cast {change}")
        self._notes[f"cast {change}:"].append(key)
        return cast

    def _check_ties(self) -> None:
        first_key: dict[int, str] = {}
        for key, live in self._target.state.items():
            if isinstance(live, torch.Tensor):
                other = first_key.setdefault(id(live), key)
                if key in self.masks or other in self.masks:
                    continue
                if self.values[key] is not self.values[other] and not all(
                    map(torch.equal, leaves(self.values[key]), leaves(self.values[other]))
                ):
                    raise CheckpointError(
                        f"{other} and {key} are tied in the model, but differ in the checkpoint"
                    )


def _quantized_like(live: Any, lazy: LazyTensor) -> torch.Tensor:
    """The class and its settings come from the model, and only values from the file."""
    if (
        not lazy.inner
        or not is_wrapper(live)
        or (class_name(live), live.shape) != (lazy.subclass, lazy.shape)
    ):
        return lazy.read()

    def saved(name: str, now: torch.Tensor) -> torch.Tensor:
        then = lazy.inner.get(name)
        if then is None or (then.dtype, then.shape) != (now.dtype, now.shape):
            raise CheckpointError(f"it is quantized in another way than the model: their `{name}` differ")
        return _quantized_like(now, then)

    return with_inner(live, saved)


def _same_scheme(weight: Weight, source: Weight) -> bool:
    if weight.form is not Form.WEIGHT_NORM:
        return True
    ours, theirs = (shape_of(each.parts["g"].main.value) for each in (weight, source))
    return (len(ours), norm_dim(ours)) == (len(theirs), norm_dim(theirs))


def _plain_value(key: str, value: Any) -> Any:
    def require_data(node: Any) -> None:
        if isinstance(node, Opaque):
            raise CheckpointError(f"{key} holds a pickled {node.origin}, and loading that would run code")
        for _, child in children(node):
            require_data(child)

    require_data(value)
    return realize(value)


def _as_weight_norm(value: torch.Tensor, dim: int) -> dict[str, torch.Tensor]:
    gain = torch.norm_except_dim(value, 2, dim)
    return {"g": gain, "v": torch.where(gain == 0, 1, value)}  # a direction of length 0 would give NaN


def _as_spectral_norm(key: str, value: torch.Tensor, dim: int) -> dict[str, torch.Tensor]:
    left, singular, right = torch.linalg.svd(as_matrix(value, dim).float(), full_matrices=False)
    if abs(float(singular[0]) - 1) > _SPECTRAL_TOLERANCE:
        raise CheckpointError(
            f"the model's spectral norm would rescale {key}, whose saved norm is {float(singular[0]):.3g}: "
            "load it before applying spectral_norm"
        )
    return {"orig": value, "u": (left[:, 0] / singular[0]).to(value.dtype), "v": right[0].to(value.dtype)}
