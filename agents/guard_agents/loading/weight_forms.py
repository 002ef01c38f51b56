"""The forms in which a state dict can hold one weight: plain, pruned, weight-normed or spectral-normed."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import torch

from guard_agents.loading.formats.source import realize
from guard_agents.torch_internals.state_dicts import SPECTRAL_NORM_KEYS, weight_norm


class Form(StrEnum):
    PLAIN = "plain"
    PRUNED = "pruned"
    WEIGHT_NORM = "weight norm"
    SPECTRAL_NORM = "spectral norm"


_HOOKED = "{module}{name}_"
_PARAMETRIZED = "{module}parametrizations.{name}."
_SCHEMES: list[tuple[Form, str, dict[str, str]]] = [
    (Form.PRUNED, _HOOKED, {"orig": "orig", "mask": "mask"}),
    (Form.SPECTRAL_NORM, _HOOKED, {"orig": "orig", "u": "u", "v": "v"}),
    (Form.WEIGHT_NORM, _HOOKED, {"g": "g", "v": "v"}),
    (Form.PRUNED, _PARAMETRIZED, {"orig": "original", "mask": "0.mask"}),
    (Form.SPECTRAL_NORM, _PARAMETRIZED, SPECTRAL_NORM_KEYS),
    (Form.WEIGHT_NORM, _PARAMETRIZED, {"g": "original0", "v": "original1"}),
]
_STEMS = {
    _HOOKED: re.compile(r"(?P<module>(.*\.)?)(?P<name>[^.]+)_(orig|g)"),
    _PARAMETRIZED: re.compile(r"(?P<module>(.*\.)?)parametrizations\.(?P<name>[^.]+)\.original0?"),
}
_TRAINED_ROLES = {Form.PRUNED: ("orig",), Form.SPECTRAL_NORM: ("orig",), Form.WEIGHT_NORM: ("g", "v")}


@dataclass(eq=False)
class Weight:
    """One entry of a state dict, or several that together make a tensor. Forms can nest."""

    key: str
    form: Form = Form.PLAIN
    value: Any = None
    parts: dict[str, "Weight"] = field(default_factory=dict)

    @property
    def main(self) -> "Weight":
        """The entry that has the shape of the whole."""
        if self.form is Form.PLAIN:
            return self
        return self.parts["v" if self.form is Form.WEIGHT_NORM else "orig"].main

    def entries(self) -> Iterator["Weight"]:
        if self.form is Form.PLAIN:
            yield self
        for part in self.parts.values():
            yield from part.entries()

    def trained_entries(self) -> Iterator["Weight"]:
        if self.form is Form.PLAIN:
            yield self
        for role in _TRAINED_ROLES.get(self.form, ()):
            yield from self.parts[role].trained_entries()

    def compute(self, spectral_dim: int | None = None) -> Any:
        """The tensor that the layer would use in evaluation."""
        if self.form is Form.PLAIN:
            return realize(self.value)
        parts = {role: part.compute() for role, part in self.parts.items()}
        if self.form is Form.PRUNED:
            return parts["orig"] * parts["mask"].to(parts["orig"].dtype)
        if self.form is Form.WEIGHT_NORM:
            return weight_norm(parts["v"], parts["g"], norm_dim(parts["g"].shape))
        return parts["orig"] / _sigma(parts["orig"], parts["u"], parts["v"], spectral_dim)


def fold(state: Mapping[str, Any]) -> dict[str, Weight]:
    """Group a state dict's entries by the weight that they make, under that weight's plain key."""
    weights = {key: Weight(key, value=value) for key, value in state.items()}
    while any([_fold_at(key, weights) for key in list(weights) if key in weights]):  # noqa: C419
        pass
    return weights


def _fold_at(key: str, weights: dict[str, Weight]) -> bool:
    for form, template, suffixes in _SCHEMES:
        if (stem := _STEMS[template].fullmatch(key)) is None:
            continue
        name = stem["module"] + stem["name"]
        keys = {role: template.format(**stem.groupdict()) + suffix for role, suffix in suffixes.items()}
        if name in weights or not all(part in weights for part in keys.values()):
            continue
        parts = {role: weights[part] for role, part in keys.items()}
        shapes = {role: shape_of(part.main.value) for role, part in parts.items()}
        if None not in shapes.values() and _fits(form, shapes):
            weights[name] = Weight(name, form, parts=parts)
            for part in keys.values():
                del weights[part]
            return True
    return False


def shape_of(value: Any) -> Any:
    """None for what is not a tensor, or has no shape yet."""
    if torch.nn.parameter.is_lazy(value) or not isinstance(getattr(value, "dtype", None), torch.dtype):
        return None
    return tuple(value.shape)


def _fits(form: Form, shapes: dict[str, tuple[int, ...]]) -> bool:
    """Whether the shapes bear out what the names suggest."""
    if form is Form.PRUNED:
        return shapes["orig"] == shapes["mask"]
    if form is Form.SPECTRAL_NORM:
        matrix = torch.Size(shapes["u"] + shapes["v"])
        return len(matrix) == 2 and matrix.numel() == torch.Size(shapes["orig"]).numel()
    g, v = shapes["g"], shapes["v"]
    dim = norm_dim(g)
    return not g or g == tuple(size if axis == dim else 1 for axis, size in enumerate(v))


def norm_dim(g_shape: tuple[int, ...]) -> int:
    """The `dim` of a weight norm, read from the shape of its gain; -1 stands for the whole tensor."""
    return next((axis for axis, size in enumerate(g_shape) if size != 1), -1)


def as_matrix(weight: torch.Tensor, dim: int) -> torch.Tensor:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def _sigma(weight: torch.Tensor, u: torch.Tensor, v: torch.Tensor, dim: int | None) -> torch.Tensor:
    dims = [axis for axis, size in enumerate(weight.shape) if size == len(u)]
    if dim in dims:
        dims = [dim]
    # Only the layer knows its `dim`. But u and v are singular vectors, so the right one gives the most.
    dims = dims[: 1 if weight.ndim == 2 else 2]
    return max((torch.dot(u, torch.mv(as_matrix(weight, axis), v)) for axis in dims), key=float)
