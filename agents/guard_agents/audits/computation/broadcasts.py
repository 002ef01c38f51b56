"""Rules for a prediction and its target whose shapes differ by one dimension, so that they broadcast.

Pairwise losses do this on purpose. They then weigh, mask or rank the pairs, and do not just average them all.
"""

from collections.abc import Iterator

import torch

from guard.records import Kind
from guard_agents.audits.computation.graph import Graph, Mistake, forms_of, origin
from guard_agents.torch_internals.graphs import Value

_CORNER = 8
_ADVICE = "Give both the same shape, for example with `squeeze(1)` on the one with the extra dimension"


def every_prediction_against_every_target(graph: Graph) -> Iterator[Mistake]:
    """Find a squared or absolute error over all pairs of a batch, whose best answer is a constant."""
    if any(_pairs_a_value_with_itself(value) for value in graph.made_by("Sub")):
        return  # an energy distance, where a second term pushes the predictions apart
    for value in graph.terms("Pow", "Abs"):
        difference = value.inputs[0]
        if difference is None or difference.operation != "Sub":
            continue
        if (shape := _narrow_side(difference.shape, difference.inputs)) and _is_outer(value.saved("self")):
            yield _mistake(difference, shape, difference.shape)
    for value in graph.terms("MseLoss", "SmoothL1Loss", "HuberLoss"):
        sides = [value.saved("self"), value.saved("target")]
        if sides[0] is None or sides[1] is None or not (shape := _narrow_side(sides[0].shape, value.inputs)):
            continue
        if _is_outer(_corner(sides[0]) - _corner(sides[1])):
            yield _mistake(value, shape, tuple(sides[0].shape))


def every_term_times_every_weight(graph: Graph) -> Iterator[Mistake]:
    """Find a sum over all products of a batch's terms and their weights, such as advantages."""
    for value in graph.terms("Mul"):
        if not (shape := _narrow_side(value.shape, value.inputs)):
            continue
        shapes = {each.shape for each in value.inputs if each is not None}
        shapes |= {tuple(each.shape) for each in map(value.saved, ("self", "other")) if each is not None}
        if shapes == set(_narrow_shapes(value.shape)):
            text = (
                f"a factor of shape {shape} broadcasts to {value.shape} in the loss, so each sample's term "
                "is multiplied by the weights or targets of all samples, and not by its own"
            )
            yield Mistake(Kind.BROADCAST, text, _ADVICE, value)
        elif None in value.inputs and _is_a_broadcast_advantage(value):
            text = (
                f"terms of shape {shape} are multiplied by differences of shape {value.shape}, in which a "
                "column was broadcast against a row. So each sample is weighed by those of all samples"
            )
            yield Mistake(Kind.BROADCAST, text, _ADVICE, value)


def _is_a_broadcast_advantage(product: Value) -> bool:
    """Tell `returns - values` from the differences among the returns, which a baseline takes on purpose."""
    weights = product.saved("self" if product.inputs[0] is None else "other")
    if weights is None or tuple(weights.shape) != product.shape or not _is_outer(weights):
        return False
    corner = _corner(weights)
    is_a_table = (corner != corner[:1]).any() & (corner != corner[:, :1]).any()
    return bool(is_a_table & (corner.diagonal() != corner[0, 0]).any())


def _mistake(at: Value, narrow: tuple[int, ...], wide: tuple[int, ...]) -> Mistake:
    text = (
        f"a prediction of shape {narrow} and its target broadcast to {wide}, so the loss compares every "
        "prediction with every target, and the model learns only their average"
    )
    return Mistake(Kind.BROADCAST, text, _ADVICE, at)


def _narrow_shapes(wide: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return `(N, 1, ...)` and `(N, ...)` for `(N, N, ...)`, and nothing for any other shape."""
    if len(wide) < 2 or wide[0] != wide[1] or wide[0] < 2:
        return []
    return [(wide[0], 1, *wide[2:]), (wide[0], *wide[2:])]


def _narrow_side(wide: tuple[int, ...], sides: list[Value | None]) -> tuple[int, ...] | None:
    """Return the shape of the trained side, if all trained sides were widened, and none by request."""
    shapes = []
    for side in filter(None, sides):
        given = side.inputs[0] if side.operation == "Expand" else side
        if given is None or given.shape not in _narrow_shapes(tuple(wide)):
            return None
        if any(each.operation == "Unsqueeze" for each in forms_of(given)):
            return None
        shapes.append(given.shape)
    return shapes[0] if shapes else None


def _pairs_a_value_with_itself(difference: Value) -> bool:
    left, right = difference.inputs
    if left is None or right is None:
        return False
    return bool(_narrow_shapes(difference.shape)) and origin(left) == origin(right)


def _corner(pairs: torch.Tensor) -> torch.Tensor:
    """Return the first few rows and columns, for one element in the middle of any further dimensions."""
    corner = pairs[:_CORNER, :_CORNER]
    while corner.dim() > 2:
        corner = corner.select(2, corner.shape[2] // 2)
    return corner.real.float()


def _is_outer(differences: torch.Tensor | None) -> bool:
    """Tell `a[i] - b[j]` from a row of N targets for each of N samples, which has the same shape."""
    if differences is None or not differences.numel():
        return False
    corner = _corner(differences)
    rest = corner - corner[:1] - corner[:, :1] + corner[0, 0]
    varies = (corner != corner[:1]).any() | (corner != corner[:, :1]).any()
    return bool(varies & (rest.abs().max() <= 0.02 * corner.abs().max()))
