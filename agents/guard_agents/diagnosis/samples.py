"""Finds the rows of a failed batch that are at fault, and names them where their indices are proven."""

from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import cycle, islice
from numbers import Integral
from typing import Any

import torch

from guard.records import Incident
from guard_agents.comm.collectives import Collectives
from guard_agents.data.batch import Batch, Part
from guard_agents.diagnosis.origin import Origin
from guard_agents.tensors.trees import cloned, copy_tree, same, tensors_in

_MOST_TRIES = 24
MOST_SAMPLES = 64
_SHOWN = 5

Search = Generator[Any, bool, list[int]]
"""Yields a micro-batch to try, is sent whether it passed, and returns what it found."""


def non_finite_samples(batch: Batch, origin: Origin | None) -> list[int]:
    """Only in the field that the origin names, since NaN in another may stand for a missing target."""
    if origin is None:
        return []
    named = dict(tensors_in(batch.pristine, "batch")).get(origin.input_path or "")
    fields = [(part, field) for part in _indexed(batch) for field in _fields(part.value, len(part.indices))]
    paths = {path for _, (path, tensor, _) in fields if tensor is named}
    is_bad, found = torch.isnan if origin.value == "NaN" else torch.isinf, []
    for part, (path, tensor, place) in fields:
        if path in paths and tensor.is_floating_point():
            rows = is_bad(tensor).reshape(len(tensor) if place is None else 1, -1).any(1).nonzero().flatten()
            found += [int(part.indices[row if place is None else place]) for row in rows.tolist()]
    return found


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
    samples = sorted(set(samples))[:MOST_SAMPLES]
    if not samples:
        return incident
    more = " and more" * (len(samples) > _SHOWN)
    text = f"sample{'s' * (len(samples) > 1)} {', '.join(map(str, samples[:_SHOWN]))}{more} of the dataset"
    before = (each.step for each in earlier if each.step < incident.step and {*each.samples} & {*samples})
    if (step := next(before, None)) is not None:
        text += f", as in the incident at step {step}"
    return incident.adding(where=text).replace(samples=tuple(samples))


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
    count = len(part.indices)
    order = list(islice(cycle(rows), count))

    def select(tensor: torch.Tensor) -> torch.Tensor:
        chosen = tensor.detach()[order] if _has_rows(tensor, count) else cloned(tensor)
        return chosen.requires_grad_(tensor.requires_grad)

    def arranged(value: Any, is_nested: bool) -> Any:
        if _is_list_of_samples(value, count, is_nested):
            return type(value)(copy_tree(value[row], cloned, same) for row in order)
        if type(value) in (list, tuple):
            return type(value)(arranged(each, True) for each in value)
        if type(value) is dict:
            return {key: arranged(each, True) for key, each in value.items()}
        return copy_tree(value, select, same)

    return arranged(part.value, False)


def _fields(value: Any, count: int, path: str = "") -> Iterator[tuple[str, torch.Tensor, int | None]]:
    """Each tensor with a row for each sample, and each that is one sample's, with that sample's place."""
    if _is_list_of_samples(value, count, bool(path)):
        for place, sample in enumerate(value):
            yield from ((at, each, place) for at, each in tensors_in(sample, path) if _is_plain(each))
    elif type(value) in (list, tuple, dict):
        for key, each in value.items() if type(value) is dict else enumerate(value):
            yield from _fields(each, count, f"{path}[{key!r}]")
    else:
        yield from ((at, each, None) for at, each in tensors_in(value, path) if _has_rows(each, count))


def _is_list_of_samples(value: Any, count: int, is_nested: bool) -> bool:
    """As `tuple(zip(*samples))` makes them. The default collation makes no tuples."""
    if type(value) not in (list, tuple) or len(value) != count:
        return False
    kinds = {(type(each), getattr(each, "ndim", None), getattr(each, "dtype", None)) for each in value}
    have_rows = [_has_rows(each, count) for _, each in tensors_in(value)]
    return len(kinds) == 1 and ((is_nested and type(value) is tuple) or not (have_rows and all(have_rows)))


def _indexed(batch: Batch) -> list[Part]:
    return [
        part
        for part in batch.parts
        if part.indices
        and all(isinstance(index, Integral) and abs(int(index)) < 2**63 for index in part.indices)
        and any(_fields(part.value, len(part.indices)))
    ]


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and tensor.numel() > 0


def _has_rows(tensor: torch.Tensor, count: int) -> bool:
    return _is_plain(tensor) and tensor.dim() > 0 and len(tensor) == count
