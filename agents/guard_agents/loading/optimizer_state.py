"""Builds the state dict that the live optimizer is to load. What cannot be placed for certain is left out."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from guard.errors import CheckpointError
from guard_agents.loading.apply import laid_out_like
from guard_agents.loading.contents import SavedOptimizer
from guard_agents.loading.findings import Severity, some
from guard_agents.loading.formats.pickles import Opaque
from guard_agents.loading.formats.source import LazyTensor, realize
from guard_agents.loading.health import judge_optimizer
from guard_agents.loading.optimizer_matching import Assignment, OptimizerMatcher
from guard_agents.loading.report import LoadReport
from guard_agents.loading.tensor_stats import stats_of

_TELL_ALGORITHMS_APART = {
    *("betas", "amsgrad", "momentum", "dampening", "alpha", "rho", "lr_decay", "etas", "lambd"),
    *("momentum_decay", "beta2_decay", "ns_steps", "max_iter"),
}
_BELONG_TO_THE_LIVE_OPTIMIZER = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


def plan_optimizer_state(
    candidates: Mapping[str, SavedOptimizer],
    matcher: OptimizerMatcher,
    parameters: Mapping[str, torch.Tensor],
    names: Mapping[int, str],
    optimizer: torch.optim.Optimizer,
    report: LoadReport,
) -> dict[str, Any] | None:
    """`parameters` has the live tensor for each saved entry whose moments still apply; `names` are by id."""
    trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    parameters = {key: parameter for key, parameter in parameters.items() if id(parameter) in trained}
    alike = {name: saved for name, saved in candidates.items() if _same_algorithm(saved, optimizer)}
    readings = {name: matcher.assignments(saved) for name, saved in alike.items()}
    fitting = [name for name, found in readings.items() if found and parameters.keys() & found[0].values()]
    if len(fitting) != 1:
        report.warnings.append(f"the optimizer was left as it is: {_why_none(candidates, alike, fitting)}")
        return None
    name = fitting[0]
    saved = _read_and_judge(name, alike[name], report)
    certain = _agreed(readings[name], report)
    ids = {id(parameters[key]): identifier for identifier, key in certain.items() if key in parameters}
    return _state_dict(saved, ids, names, optimizer, report)


def _same_algorithm(saved: SavedOptimizer, optimizer: torch.optim.Optimizer) -> bool:
    live = _TELL_ALGORITHMS_APART & optimizer.param_groups[0].keys()
    return bool(saved.groups) and _TELL_ALGORITHMS_APART & saved.groups[0].keys() == live


def _why_none(candidates: Mapping[str, Any], alike: Mapping[str, Any], fitting: list[str]) -> str:
    if not candidates:
        return "optimizer state is missing from the checkpoint, so the loss may jump after the resume"
    if not alike:
        return "the saved optimizer state is of another algorithm"
    if fitting:
        return f"the optimizer state is ambiguous, since {some(fitting)} all fit"
    return "the saved optimizer state does not match its parameters or their groups"


def _read_and_judge(name: str, saved: SavedOptimizer, report: LoadReport) -> SavedOptimizer:
    read = functools.cache(lambda lazy: lazy.read())
    for finding in judge_optimizer(name, saved, lambda _, lazy: stats_of(LazyTensor.of(read(lazy)))):
        if finding.severity is Severity.ERROR:
            raise CheckpointError(f"{finding}. Without the optimizer, the weights alone may load")
        report.warnings.append(str(finding))
    state = {
        identifier: {slot: read(v) if isinstance(v, LazyTensor) else realize(v) for slot, v in slots.items()}
        for identifier, slots in saved.state.items()
        if not any(isinstance(value, LazyTensor) and value.inner for value in slots.values())
    }
    if quantized := [identifier for identifier in saved.state if identifier not in state]:
        report.warnings.append(
            f"optimizer state in a tensor subclass starts afresh: that of {some(quantized)}"
        )
    return SavedOptimizer(state, realize(saved.groups))


def _agreed(readings: list[Assignment], report: LoadReport) -> Assignment:
    first = readings[0]
    certain = {i: key for i, key in first.items() if all(reading.get(i) == key for reading in readings)}
    if doubtful := [key for identifier, key in first.items() if identifier not in certain]:
        report.warnings.append(
            f"the optimizer state of {some(doubtful)} is ambiguous: pruning reorders them, "
            "and their shapes are alike"
        )
    return certain


def _state_dict(
    saved: SavedOptimizer,
    ids: Mapping[int, str],
    names: Mapping[int, str],
    optimizer: torch.optim.Optimizer,
    report: LoadReport,
) -> dict[str, Any]:
    saved_group = {identifier: n for n, group in enumerate(saved.groups) for identifier in group["params"]}
    place = {identifier: n for n, identifier in enumerate(saved_group)}
    state, groups, fresh, moved = {}, [], [], []
    count = 0
    for number, group in enumerate(optimizer.param_groups):
        for index, parameter in enumerate(group["params"], count):
            name, identifier = names.get(id(parameter), f"parameter {index}"), ids.get(id(parameter))
            if identifier is None:
                fresh.append(name)
            elif identifier in saved.state:
                state[index] = {slot: _own(v, parameter) for slot, v in saved.state[identifier].items()}
                moved += [name] if place[identifier] != index else []
        origins = {saved_group[ids[id(p)]] for p in group["params"] if id(p) in ids}
        settings = {}
        if len(origins) == 1:
            settings = _settings(saved.groups[origins.pop()])
        elif origins:
            report.warnings.append(
                f"optimizer group {number} keeps its own settings: it was several when saved"
            )
        groups.append({**group, **settings, "params": list(range(count, count + len(group["params"])))})
        count += len(group["params"])
    if fresh:
        report.warnings.append(f"optimizer state is missing, and starts afresh, for {some(fresh)}")
    if moved:
        report.adapted.append(f"matched the optimizer state of reordered parameters: {', '.join(moved)}")
    return {"state": state, "param_groups": groups}


def _own(value: Any, parameter: torch.Tensor) -> Any:
    """Slots must not share memory, as those saved from one tensor would."""
    return laid_out_like(value.clone(), parameter) if isinstance(value, torch.Tensor) else value


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    usable = {key: value for key, value in group.items() if not isinstance(value, Opaque | type)}
    return {key: value for key, value in usable.items() if key not in _BELONG_TO_THE_LIVE_OPTIMIZER}
