"""Chooses the part of a checkpoint that fits a model, or says why none does."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from guard.errors import CheckpointError
from guard_agents.loading.adapters import LiveAdapters
from guard_agents.loading.contents import CheckpointContents, preferred
from guard_agents.loading.findings import some
from guard_agents.loading.formats.source import Adapter, LazyTensor, OpenCheckpoint
from guard_agents.loading.keys import KeyMatch, match_keys, shifted_matches, skeleton
from guard_agents.loading.live_model import LiveModel
from guard_agents.loading.report import LoadReport
from guard_agents.loading.weight_forms import Weight, fold, shape_of
from guard_agents.tensors.names import join
from guard_agents.torch_internals.state_dicts import EXTRA_STATE


@dataclass
class Selection:
    """The part of a checkpoint that fits the model, with its keys matched."""

    part: str
    state: dict[str, Any]
    saved: dict[str, Weight]
    match: KeyMatch
    missing: list[str]
    unexpected: list[str]
    misshapen: int
    kept: set[str] = field(default_factory=set)
    """The model's weights that were left out of the checkpoint on purpose."""

    def keep(self, keys: Iterable[str]) -> None:
        self.kept.update(keys)
        self.missing = [key for key in self.missing if key not in self.kept]

    @property
    def name(self) -> str:
        return join(self.part, skeleton(self.match.removed).rstrip("."))

    @property
    def fits(self) -> bool:
        return not self.missing and not self.unexpected

    def source_of(self, key: str) -> Weight | None:
        return self.saved[self.match.pairs[key]] if key in self.match.pairs else None


def select(
    source: OpenCheckpoint,
    contents: CheckpointContents,
    target: LiveModel,
    part: str | None,
    report: LoadReport,
) -> Selection:
    adapters = LiveAdapters(target)
    if adapters and (source.adapters or part in adapters or _lacks_base(contents, adapters)):
        return _select_adapters(
            source.adapters or [_as_adapter(contents, part, adapters)], adapters, target, part, report
        )
    try:
        chosen = _select_weights(contents, target, part, report, may_lack_frozen=source.may_lack_frozen)
    except CheckpointError:
        if not source.adapters or source.adapters[0].weights is not source.tree["model"]:
            raise
        base = source.adapters[0].config.get("base_model_name_or_path") or "its base model"
        raise CheckpointError(
            f"it is a PEFT adapter, without the weights of {base}, and the model has no adapter: "
            "load into what `peft.get_peft_model` returns"
        ) from None
    if source.adapters and source.adapters[0].weights is not source.tree["model"]:
        report.warnings.append("the PEFT adapter beside the weights was not applied: the model has none")
    return chosen


def _lacks_base(contents: CheckpointContents, adapters: LiveAdapters) -> bool:
    """As what `get_peft_model_state_dict` gives, in a file of any format."""
    return bool(contents.models) and all(map(adapters.is_adapter_alone, contents.models.values()))


def _as_adapter(contents: CheckpointContents, part: str | None, adapters: LiveAdapters) -> Adapter:
    names = [name for name in contents.models if part is None or part in adapters or is_called(name, part)]
    if not names:
        raise CheckpointError(f"it has no part {part!r}; it holds {some(list(contents.models), 8)}")
    return Adapter("", False, {}, contents.models[preferred(names, "are all adapters")])


def _select_adapters(
    saved: list[Adapter], adapters: LiveAdapters, target: LiveModel, part: str | None, report: LoadReport
) -> Selection:
    state: dict[str, Any] = {}
    required: set[str] = set()
    destinations = adapters.destinations(saved, part if part in adapters else None)
    for name, adapter in destinations.items():
        adapters.require_unmerged(name)
        adapters.require_same_settings(name, adapter.config)
        report.warnings += adapters.doubts(name, adapter.config)
        state |= adapters.renamed(name, adapter.weights)
        required |= adapters.required(name)
    weights = fold(state)
    chosen = _assess("", state, weights, match_keys(weights, target.weights), target)
    chosen.keep(key for key in chosen.missing if key not in required)
    if not chosen.fits:
        raise CheckpointError(_explain(chosen))
    report.adapted.append(
        f"loaded the adapter {', '.join(destinations)}, and kept the model's own base weights"
    )
    used = list(map(id, destinations.values()))
    if part is None and (left := [each.folder for each in saved if id(each) not in used]):
        report.warnings.append(f"the model has no adapter for those saved in {some(left)}")
    return chosen


def _select_weights(
    contents: CheckpointContents,
    target: LiveModel,
    part: str | None,
    report: LoadReport,
    *,
    may_lack_frozen: bool,
) -> Selection:
    parts = contents.models | contents.extras
    if not parts:
        raise CheckpointError("it is empty: it holds no model weights")
    tried = [option for name, state in parts.items() for option in _options(name, state, target, part)]
    if part is not None:
        tried = [option for option in tried if is_called(option.name, part)]
        if not tried:
            raise CheckpointError(
                f"it has no part {part!r} that fits; it holds {some(list(contents.models), 8)}"
            )
    for option in tried if may_lack_frozen else ():
        option.keep(key for key in option.missing if _is_frozen(target.weights[key].main.value))
    fitting = [option for option in tried if option.fits]
    if not fitting:
        raise CheckpointError(
            _explain(min(tried, key=lambda option: len(option.missing + option.unexpected)))
        )
    fewest = min(option.misshapen for option in fitting)
    by_name = {option.name: option for option in reversed(fitting) if option.misshapen == fewest}
    chosen = by_name.pop(preferred(sorted(by_name), "all fit the model"))
    if by_name:
        report.warnings.append(
            f"loaded {chosen.name or 'the top level'}, but {some(sorted(by_name))} would fit too"
        )
    _describe(chosen, report)
    return chosen


def _is_frozen(value: Any) -> bool:
    return isinstance(value, nn.Parameter) and not value.requires_grad


def is_called(name: str, part: str) -> bool:
    return name == part or name.endswith(f".{part}")


def _options(name: str, state: dict[str, Any], target: LiveModel, part: str | None) -> Iterator[Selection]:
    state = _with_tied_originals(state, target)
    saved = fold(state)
    direct = _assess(name, state, saved, match_keys(saved, target.weights), target)
    yield direct
    if direct.fits:
        return
    for match in shifted_matches(saved, target.weights):
        # If the model's keys are all there as they are, a copy of them under a prefix is not the model.
        if direct.missing or part is not None or not skeleton(match.removed + match.added):
            yield _assess(name, state, saved, match, target)


def _with_tied_originals(state: dict[str, Any], target: LiveModel) -> dict[str, Any]:
    """`save_pretrained` drops a tied `weight_orig` as a duplicate, and leaves its mask behind."""
    orphans = [key for key in state if key.endswith("_mask") and f"{key[:-5]}_orig" not in state]
    if not orphans:
        return state
    saved = fold(state)
    pairs = match_keys(saved, target.weights).pairs
    restored = dict(state)
    for key, source in match_keys(
        [key.removesuffix("_mask") for key in orphans], target.weights
    ).pairs.items():
        twin = next((pairs[other] for other in target.tied_to(key) if other in pairs), None)
        if twin is not None and key not in pairs:
            restored[f"{source}_orig"] = saved[twin].main.value
    return restored


def _assess(
    part: str, state: dict[str, Any], saved: dict[str, Weight], match: KeyMatch, target: LiveModel
) -> Selection:
    def is_needed(key: str) -> bool:
        stored_under_other_name = any(other in match.pairs for other in target.tied_to(key))
        return not stored_under_other_name and not key.endswith("num_batches_tracked")

    def is_surplus(key: str) -> bool:
        as_in_model = skeleton(match.added + key.removeprefix(match.removed))
        holds_state = isinstance(saved[key].main.value, LazyTensor) or key.endswith(EXTRA_STATE)
        return holds_state and not target.ignores(as_in_model)

    missing = [key for key in target.weights if key not in match.pairs and is_needed(key)]
    misshapen = sum(
        shape_of(target.weights[key].main.value) != shape_of(saved[source].main.value)
        for key, source in match.pairs.items()
    )
    return Selection(
        part, state, saved, match, missing, list(filter(is_surplus, match.unexpected)), misshapen
    )


def _explain(closest: Selection) -> str:
    problems = []
    if closest.missing:
        problems.append(f"keys of the model are missing from it: {some(closest.missing)}")
    if closest.unexpected:
        problems.append(f"it has unexpected keys that the model lacks: {some(closest.unexpected)}")
    return f"it does not match the model: {'; '.join(problems)}"


def _describe(chosen: Selection, report: LoadReport) -> None:
    match = chosen.match
    if chosen.part:
        report.adapted.append(f"took the weights from {chosen.part!r}")
    if renamed := [f"{source} -> {key}" for key, source in match.pairs.items() if source != key]:
        report.adapted.append(f"matched keys across wrappers and prefixes: {some(renamed, 3)}")
    if match.unexpected:
        report.adapted.append(f"ignored entries that the model has no use for: {some(match.unexpected)}")
    if chosen.kept:
        report.warnings.append(
            f"it was saved without frozen weights, so the model keeps {some(sorted(chosen.kept))}"
        )
    if match.outside:
        report.warnings.append(f"ignored the keys outside {match.removed!r}: {some(match.outside)}")
