"""A live model, as the loader and the exporter see it: by plain keys, whatever wraps it."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from guard.errors import UsageError
from guard_agents.loading.weight_forms import Form, Weight, fold
from guard_agents.tensors.names import join, plain_key, plain_modules
from guard_agents.torch_internals.state_dicts import is_unsaved_buffer, rnn_weight_names

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class LiveModel:
    """A model's modules and state, by the keys that it has without wrappers."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"expected a torch.nn.Module, not {type(model).__name__}")
        self.model = model
        self.modules = dict(plain_modules(model))
        live = model.state_dict(keep_vars=True)
        self.real_keys = {plain_key(model, key): key for key in live}
        self.state: dict[str, Any] = {plain: live[real] for plain, real in self.real_keys.items()}
        self.weights = fold(self.state)
        self._keys_of: dict[int, list[str]] = defaultdict(list)
        self.own_keys: dict[str, list[str]] = defaultdict(list)
        """The weights of each module, its children's aside."""
        for key, weight in self.weights.items():
            self.own_keys[key.rpartition(".")[0]].append(key)
            if isinstance(weight.main.value, torch.Tensor):
                self._keys_of[id(weight.main.value)].append(key)

    def owner(self, key: str) -> nn.Module | None:
        return self.modules.get(key.rpartition(".")[0])

    def tied_to(self, key: str) -> list[str]:
        """The other weights that share this one's tensor."""
        return [other for other in self._keys_of.get(id(self.weights[key].main.value), []) if other != key]

    def is_computed(self, weight: Weight) -> bool:
        """Whether the layer really derives a tensor from these entries, which might only be named alike."""
        owner, name = self.owner(weight.key), weight.key.rpartition(".")[2]
        if weight.form is Form.PLAIN or owner is None:
            return False
        return name in vars(owner) or hasattr(type(owner), name)

    def is_lookup_table(self, key: str) -> bool:
        """Whether ids in the data choose this weight's rows."""
        owner = self.owner(key)
        is_named_so = any(each.__name__ == "Embedding" for each in type(owner).__mro__)
        return is_named_so or hasattr(owner, "num_embeddings")

    def spectral_dim(self, key: str) -> int | None:
        owner = self.owner(key)
        if owner is None or not type(owner).__module__.startswith("torch."):
            return None
        return 1 if isinstance(owner, _TRANSPOSED) else 0

    def ignores(self, key: str) -> bool:
        """Whether the model says that it has no use for this saved key."""
        owner, name = self.owner(key), key.rpartition(".")[2]
        if owner is not None and is_unsaved_buffer(owner, name):
            return True
        patterns = getattr(self.modules[""], "_keys_to_ignore_on_load_unexpected", None) or ()
        return any(re.search(pattern, key) for pattern in patterns)

    def parameter_order(self, module_name: str) -> list[str]:
        """The weights of a module in the order in which it was built, before any pruning moved them."""
        module = self.modules.get(module_name)
        own = {key: self.weights[key] for key in self.own_keys[module_name]}
        if isinstance(module, nn.RNNBase):
            return [join(module_name, name) for name in rnn_weight_names(module)]
        if all(weight.form is Form.PLAIN for weight in own.values()):
            return list(own)
        return sorted(own, key=lambda key: "bias" in key.rpartition(".")[2])
