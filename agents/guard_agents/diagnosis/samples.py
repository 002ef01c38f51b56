"""Finds the rows of a failed batch that are at fault, and names them by their indices in the dataset."""

from collections.abc import Callable, Generator, Sequence
from itertools import cycle, islice
from numbers import Integral
from typing import Any

import torch

from guard.records import Incident
from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.data.batch import Batch, Part
from guard_agents.tensors.trees import cloned, copy_tree, same, tensors_in

_MOST_TRIES = 24
_MOST_SAMPLES = 64
_SHOWN = 5

Search = Generator[Any, bool, list[int]]
"""Yields a micro-batch to try, is sent whether it passed, and returns what it found."""


def non_finite_samples(batch: Batch) -> list[int]:
    """NaN counts before inf, which may be a mask's."""
    for is_bad in (torch.isnan, torch.isinf):
        found = [
            int(part.indices[row])
            for part in _indexed(batch)
            for _, tensor in tensors_in(part.value)
            if tensor.is_floating_point() and _has_rows(tensor, part)
            for row in is_bad(tensor).reshape(len(tensor), -1).any(1).nonzero().flatten().tolist()
        ]
        if found:
            return found
    return []


@collective
def samples_by_halving(
    batch: Batch, is_at_fault: bool, passes: Callable[[Any], bool | None], ranks: Collectives
) -> list[int]:
    """For a batch that looks sound. `passes` runs the step; ranks that are not at fault give it their own."""
    search, passed = _search(_indexed(batch) if is_at_fault else []), None
    found: list[int] | None = None
    for _ in range(_MOST_TRIES):
        try:
            argument = batch.copy() if found is not None else batch.made_of(search.send(passed))  # type: ignore[arg-type]
        except StopIteration as end:
            found, argument = end.value, batch.copy()
        if not ranks.any(found is None) or (passed := passes(argument)) is None:
            break
    return found or []


def with_samples(incident: Incident, samples: Sequence[int], earlier: Sequence[Incident]) -> Incident:
    samples = sorted(set(samples))[:_MOST_SAMPLES]
    if not samples:
        return incident
    more = " and more" * (len(samples) > _SHOWN)
    text = f"sample{'s' * (len(samples) > 1)} {', '.join(map(str, samples[:_SHOWN]))}{more} of the dataset"
    before = (each.step for each in earlier if each.step < incident.step and {*each.samples} & {*samples})
    if (step := next(before, None)) is not None:
        text += f", as at step {step}"
    return incident.replace(samples=tuple(samples), message=f"{incident.message}; the fault is in {text}")


def _search(parts: list[Part]) -> Search:
    found = []
    for part in parts:
        if len(parts) == 1 or not (yield part.value):
            found += yield from _halve(part)
    return found


def _halve(part: Part) -> Search:
    """Rows are replaced by sound ones and never dropped, so that every try has the batch's own shape."""
    sound: list[int] = []
    guilty: list[int] = []
    failing = [list(range(len(part.indices)))]
    while failing:
        if len(rows := failing.pop()) == 1:
            guilty += rows
            continue
        first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        first_passes = yield _of_rows(part, first + sound)
        (sound.extend if first_passes else failing.append)(first)
        is_implied = first_passes and len(second) > 1
        second_passes = not is_implied and (yield _of_rows(part, second + sound))
        (sound.extend if second_passes else failing.append)(second)
    # With no sound row, the fault may well be in something that is not laid out in rows.
    return [int(part.indices[row]) for row in guilty] if sound or len(guilty) == 1 else []


def _of_rows(part: Part, rows: list[int]) -> Any:
    order = list(islice(cycle(rows), len(part.indices)))

    def select(tensor: torch.Tensor) -> torch.Tensor:
        chosen = tensor.detach()[order] if _has_rows(tensor, part) else cloned(tensor)
        return chosen.requires_grad_(tensor.requires_grad)

    return copy_tree(part.value, select, same)


def _indexed(batch: Batch) -> list[Part]:
    return [
        part
        for part in batch.parts
        if part.indices
        and all(isinstance(index, Integral) and abs(int(index)) < 2**63 for index in part.indices)
        and any(_has_rows(tensor, part) for _, tensor in tensors_in(part.value))
    ]


def _has_rows(tensor: torch.Tensor, part: Part) -> bool:
    is_plain = tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and tensor.dim() > 0 and tensor.numel() > 0 and len(tensor) == len(part.indices)
