"""What changed between two checkpoints, and what never moved."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from guard.errors import CheckpointError
from guard_agents.checkpoints.storage import Folder
from guard_agents.loading.contents import CheckpointContents
from guard_agents.loading.findings import Finding, info, warning
from guard_agents.loading.formats.detect import open_checkpoint
from guard_agents.loading.formats.files import parsing
from guard_agents.loading.formats.source import stored_tensors
from guard_agents.loading.plain import main_model, plain_weights
from guard_agents.loading.weight_forms import Weight
from guard_agents.tensors.names import join

_ELEMENTS_AT_ONCE = 1 << 20


def compare(path: Folder, other: Folder) -> list[Finding]:
    """Wrappers and reparametrizations are looked through, so the two may be of different formats."""
    try:
        with open_checkpoint(path) as ours, open_checkpoint(other) as theirs, parsing(other.name):
            ours.require_loadable()
            theirs.require_loadable()
            pairs = _paired_models(CheckpointContents.of(ours.tree), CheckpointContents.of(theirs.tree))
            findings = [finding for part, new, old in pairs for finding in _compare_models(part, new, old)]
    except CheckpointError as error:
        raise type(error)(f"cannot compare {path} with {other}: {error}") from error.__cause__
    changed, unchanged = (sum(f.code == code for f in findings) for code in ("changed", "unchanged"))
    summary = f"against {other}: {changed} tensors changed and {unchanged} never moved"
    return [info("comparison", summary), *findings]


def _paired_models(
    ours: CheckpointContents, theirs: CheckpointContents
) -> list[tuple[str, dict[str, Any], dict[str, Any]]]:
    shared = [name for name in ours.models if name in theirs.models]
    if len(shared) > 1:
        return [(name, ours.models[name], theirs.models[name]) for name in shared]
    return [(*main_model(ours), main_model(theirs)[1])]


def _compare_models(part: str, state: dict[str, Any], other: dict[str, Any]) -> Iterator[Finding]:
    new, old = (plain_weights(stored_tensors(each)) for each in (state, other))
    for key, weight in new.items():
        if key in old:
            yield _compare_weights(join(part, key), weight, old[key])
        else:
            yield warning("added", "is not in the other checkpoint", join(part, key))
    for key in old:
        if key not in new:
            yield warning("removed", "is only in the other checkpoint", join(part, key))


def _compare_weights(name: str, new: Weight, old: Weight) -> Finding:
    if new.main.value.shape != old.main.value.shape:
        return warning(
            "reshaped", f"changed shape from {old.main.value.shape} to {new.main.value.shape}", name
        )
    differing, distance, length = 0, 0.0, 0.0
    for ours, theirs in zip(_blocks(new), _blocks(old), strict=True):
        moved = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
        differing += int(moved.sum())
        distance += float((ours - theirs)[moved].abs().square().sum())
        length += float(theirs[theirs.isfinite()].abs().square().sum())
    if not differing:
        report = warning if new.main.value.dtype.is_floating_point else info
        return report("unchanged", "never moved: it is identical in both", name)
    size = (
        f"{math.sqrt(distance / length):.3g} of its norm"
        if length
        else f"{math.sqrt(distance):.3g} from zero"
    )
    return info(
        "changed", f"changed by {size}, in {differing / new.main.value.numel:.1%} of its values", name
    )


def _blocks(weight: Weight) -> Iterator[torch.Tensor]:
    tensor = weight.compute()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    for block in tensor.reshape(-1).split(_ELEMENTS_AT_ONCE):
        yield block if block.is_complex() else block.double()
