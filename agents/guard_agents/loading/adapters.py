"""Fits a PEFT adapter to a model. PEFT leaves out the base weights, and the adapter's name in its keys."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from guard.errors import CheckpointError
from guard_agents.loading.findings import some
from guard_agents.loading.formats.source import Adapter
from guard_agents.loading.keys import skeleton
from guard_agents.loading.live_model import LiveModel
from guard_agents.loading.weight_forms import shape_of

_PREFIX = "base_model.model."
_DEFAULT = "default"
_NEVER_SAVED = ("ranknum",)
_SHAPES_THE_OUTPUT = ("peft_type", "r", "use_rslora", "use_dora", "alpha_pattern", "rank_pattern", "scaling")
_REWRITES_THE_BASE = ("pissa", "olora", "corda", "loftq")


class LiveAdapters:
    """The adapters of a model, found without importing PEFT. It is false if the model has none."""

    def __init__(self, target: LiveModel) -> None:
        self._target = target
        hosts = (
            (name, configs)
            for name, module in target.modules.items()
            if isinstance(configs := getattr(module, "peft_config", None), Mapping)
        )
        self._host, self._configs = next(hosts, ("", {}))
        self._owners = {key: owner for key in target.state if (owner := self._owner_of(key))}
        """The adapter that each key belongs to, and the key as PEFT saves it."""

    def __bool__(self) -> bool:
        return bool(self._configs)

    def __contains__(self, name: object) -> bool:
        return name in self._configs

    def owns(self, key: str) -> bool:
        return key in self._owners

    def is_adapter_alone(self, saved: Mapping[str, Any]) -> bool:
        """Whether it has weights of an adapter, and of the base's matrices at most the embeddings."""
        state = self._target.state
        tables = {shape_of(state[key]) for key in state if self._target.is_lookup_table(key)}
        for name in self._configs:
            keys = self.renamed(name, saved).keys() & state.keys()
            base = {shape_of(state[key]) for key in keys if not self.owns(key)} - tables
            if any(map(self.owns, keys)) and all(len(shape or ()) < 2 for shape in base):
                return True
        return False

    def destinations(self, saved: list[Adapter], chosen: str | None) -> dict[str, Adapter]:
        """The saved adapter for each of the model's that is to get one."""
        if chosen is not None:
            if same := [each for each in saved if each.folder == chosen]:
                return {chosen: same[0]}
            if saved[0].is_named and len(saved) > 1:
                raise CheckpointError(
                    f"it has the adapters {some([e.folder for e in saved])}, but no {chosen}"
                )
            return {chosen: saved[0]}
        found = {each.folder: each for each in saved if each.folder in self._configs}
        if not any(each is saved[0] for each in found.values()) and not (found and saved[0].is_named):
            free = [name for name in self._configs if name not in found]
            if _DEFAULT in free or len(free) == 1:
                found[_DEFAULT if _DEFAULT in free else free[0]] = saved[0]
        if not found:
            raise CheckpointError(
                f"it is ambiguous: the model has the adapters {', '.join(self._configs)}. Choose with `part`"
            )
        return found

    def renamed(self, name: str, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Under the model's keys. An adapter may bring biases and embeddings of the base along."""
        keys = {self._short(key): key for key in self._target.state}
        for key, (owner, plain) in self._owners.items():
            if owner == name:
                keys |= dict.fromkeys(_spellings(self._short(plain)), key)
        return {keys.get(self._short(key), key): value for key, value in saved.items()}

    def required(self, name: str) -> set[str]:
        return {
            key
            for key, (owner, plain) in self._owners.items()
            if owner == name
            and isinstance(self._target.state[key], nn.Parameter)
            and not plain.endswith(_NEVER_SAVED)
        }

    def require_unmerged(self, name: str) -> None:
        if any(name in getattr(module, "merged_adapters", ()) for module in self._target.modules.values()):
            raise CheckpointError(
                f"the model's adapter {name} is merged into its base weights: call `unmerge_adapter` first"
            )

    def require_same_settings(self, name: str, saved: Mapping[str, Any]) -> None:
        """With another scale, the same tensors would load without complaint and compute something else."""
        live = vars(self._configs[name])
        for key in saved:
            matters = key in _SHAPES_THE_OUTPUT or key.endswith("alpha")
            if matters and key in live and (saved[key] or None) != (live[key] or None):
                raise CheckpointError(
                    f"the adapter was saved with {key}={saved[key]!r:.100}, "
                    f"and the model's has {key}={getattr(live[key], 'value', live[key])!r}"
                )

    def doubts(self, name: str, saved: Mapping[str, Any]) -> Iterator[str]:
        live = vars(self._configs[name])
        then, now = (str(each.get("base_model_name_or_path") or "").rstrip("/") for each in (saved, live))
        if then and now and then.rpartition("/")[2] != now.rpartition("/")[2]:
            yield f"the adapter was trained on the base model {then}, and this one is {now}"
        then, now = (str(each.get("init_lora_weights")) for each in (saved, live))
        if saved and then != now and any(each.startswith(_REWRITES_THE_BASE) for each in (then, now)):
            yield f"the adapter had init_lora_weights={then} and the model has {now}, so their bases differ"

    def _short(self, key: str) -> str:
        """PEFT's own wrapper is missing where an adapter was injected into the model."""
        key = skeleton(key)
        return key.removeprefix(f"{self._host}.").removeprefix(_PREFIX)

    def _owner_of(self, key: str) -> tuple[str, str] | None:
        parts = key.split(".")
        for place, part in enumerate(parts):
            # A layer keeps its adapters in dicts, by name. A module of the base may have that name too.
            if part in self._configs and hasattr(self._target.modules.get(".".join(parts[:place])), "keys"):
                start = place - 1 if parts[place - 1] == "modules_to_save" else place
                return part, ".".join(parts[:start] + parts[place + 1 :])
        return None


def _spellings(key: str) -> Iterator[str]:
    yield key
    if key.endswith("lora_magnitude_vector.weight"):
        yield key.removesuffix(".weight")
    if key == "prompt_encoder.embedding.weight":
        yield "prompt_embeddings"
