"""Judges the values of a model and of an optimizer. `load`, `export` and `check` all ask here."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from guard_agents.loading.contents import SavedOptimizer
from guard_agents.loading.findings import Finding, error, info, some, warning
from guard_agents.loading.formats.source import LazyTensor, stored_tensors
from guard_agents.loading.tensor_stats import TensorStats
from guard_agents.loading.weight_forms import Form, Weight, fold
from guard_agents.tensors.names import join

StatsReader = Callable[[str, LazyTensor], TensorStats | None]
"""Gives None for a tensor that could not be read."""

SECOND_MOMENTS = ("exp_avg_sq", "max_exp_avg_sq", "square_avg")
_LEARNED = re.compile(r"weight|bias|^running_|^original\d?$|embed|kernel|^(gamma|beta)$")
_OBSERVER = re.compile(r"(min|max)_vals?$")
_LEAST_REPORTED_SPARSITY = 0.01
_HUGE = 1e12


def judge_model(part: str, state: Mapping[str, Any], surveyor: StatsReader) -> Iterator[Finding]:
    tensors = stored_tensors(dict(state))
    surveys = {key: found for key, value in tensors.items() if (found := surveyor(join(part, key), value))}
    for key, found in surveys.items():
        yield from judge_values(join(part, key), found, excused=tensors[key].may_be_non_finite)
    weights = [weight for weight in fold(tensors).values() if all(e.key in surveys for e in weight.entries())]
    for weight in weights:
        yield from _judge_zeros(join(part, weight.key), weight, surveys)
    matrices = [surveys[weight.main.key] for weight in weights if _is_matrix(weight, surveys)]
    if len(matrices) > 1 and not any(matrix.nonzero for matrix in matrices):
        yield error("all_zero", "every weight matrix is all zeros", part or None)


def judge_values(
    name: str, found: TensorStats, *, excused: bool = False, trained: bool = False
) -> Iterator[Finding]:
    """`trained` says that the tensor is a parameter; without a model, only its name can tell."""
    leaf, bad = name.rpartition(".")[2], found.non_finite
    learned = trained or _LEARNED.search(leaf) is not None
    only_zeros_besides = found.lowest == found.highest == 0 and len(found.shape) > 1
    only_low = found.highest <= 0  # a mask filled with the lowest float
    if not bad:
        if leaf == "running_var" and found.lowest < 0:
            yield error("negative_variance", "holds a negative variance, which gives NaN outputs", name)
        elif learned and "mask" not in leaf and max(found.highest, -found.lowest) > _HUGE and not only_low:
            largest = max(found.highest, -found.lowest)
            yield warning("huge_values", f"holds values up to {largest:.3g}, as after a divergence", name)
    elif bad.could_be_mask and (not learned or "mask" in leaf or only_zeros_besides):
        yield info("mask", f"holds {bad}, as a mask does", name)
    elif excused or (not bad.nan and _OBSERVER.search(leaf)):
        yield info("observer", f"holds {bad}, as a mask or an observer that has seen no data does", name)
    elif not bad.nan and not learned and found.lowest > found.highest:
        yield warning("infinite", f"holds {bad} and nothing else, like a bound that was never updated", name)
    else:
        yield error("non_finite", f"is not finite: it holds {bad} among {found.numel} values", name)


def _is_matrix(weight: Weight, surveys: Mapping[str, TensorStats]) -> bool:
    return len(surveys[weight.main.key].shape) > 1 and "weight" in weight.key.rpartition(".")[2]


def _judge_zeros(name: str, weight: Weight, surveys: Mapping[str, TensorStats]) -> Iterator[Finding]:
    found = surveys[weight.main.key]
    if found.numel == 0:
        if weight.key.rpartition(".")[2] == "weight":
            yield error("empty", "is empty, as when a sharded model is saved without gathering it", name)
        else:
            yield info("empty", "is empty", name)
    elif weight.form is Form.PRUNED:
        mask = surveys[weight.parts["mask"].main.key]
        if mask.nonzero:
            yield info("sparsity", f"{mask.sparsity:.1%} sparse, by its pruning mask", name)
        else:
            yield error("pruned_away", "is pruned away: its mask is all zeros", name)
    elif _is_matrix(weight, surveys) and not found.nonzero:
        yield warning("all_zero", "is all zeros: damaged or pruned away, unless it was initialised so", name)
    elif _is_matrix(weight, surveys) and found.sparsity >= _LEAST_REPORTED_SPARSITY:
        yield info("sparsity", f"{found.sparsity:.1%} sparse", name)
    elif not found.nonzero and found.dtype.is_floating_point and weight.key.rpartition(".")[2] == "weight":
        yield info("all_zero", "is all zeros", name)


def judge_optimizer(part: str, optimizer: SavedOptimizer, surveyor: StatsReader) -> Iterator[Finding]:
    if not optimizer.state and any(group.get("betas") or group.get("momentum") for group in optimizer.groups):
        yield warning(
            "optimizer_empty", "the optimizer has no state: it was saved before its first step", part
        )
    for group in optimizer.groups:
        if isinstance(rate := group.get("lr"), float) and not 0 <= rate < float("inf"):
            yield warning("optimizer_lr", f"the optimizer's learning rate is {rate}", part)
    underflowed: dict[str, torch.dtype] = {}
    for parameter in optimizer.state:
        lazy = optimizer.tensors_of(parameter)
        names = {slot: join(part, f"state.{parameter}.{slot}") for slot in lazy}
        surveys = {slot: found for slot, value in lazy.items() if (found := surveyor(names[slot], value))}
        for slot, found in surveys.items():
            if found.non_finite:
                yield error(
                    "non_finite", f"optimizer state is not finite: it holds {found.non_finite}", names[slot]
                )
            elif slot in SECOND_MOMENTS and found.lowest < 0:
                yield error("negative_variance", "a second moment of the optimizer is negative", names[slot])
        first, second = surveys.get("exp_avg"), surveys.get("exp_avg_sq") or surveys.get("square_avg")
        if second and _has_underflowed(first, second):
            underflowed[parameter] = second.dtype
    if underflowed:
        dtype = str(next(iter(underflowed.values()))).removeprefix("torch.")
        yield warning(
            "optimizer_underflow",
            f"the optimizer's second moments ({dtype}) have underflowed to zero for parameters "
            f"{some(list(underflowed))}, so the first steps after a resume can be huge",
            part or None,
        )


def _has_underflowed(first: TensorStats | None, second: TensorStats) -> bool:
    """A first moment decays faster than the second, so it should never outlive it."""
    if first is not None and first.shape == second.shape and second.nonzero < first.nonzero:
        return True
    return second.dtype is torch.float16 and second.nonzero < second.numel
