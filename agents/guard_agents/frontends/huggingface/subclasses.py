"""What subclasses of the trainer add to it. TRL's conventions are known here, and TRL is never imported."""

import math
from statistics import fmean
from typing import Any

import transformers

from guard_agents.frontends.huggingface.state import KEPT_ATTRIBUTES
from guard_agents.restore.subclass_state import SubclassState

_VLLM_SYNCED_AT = "_last_loaded_step"
_SET_BY_EACH_UPDATE = ("control", "current_gradient_accumulation_steps")


def subclass_state(trainer: Any) -> SubclassState | None:
    if type(trainer) is transformers.Trainer:
        return None
    args = trainer.args
    accumulate = args.gradient_accumulation_steps
    per_rollout = (getattr(args, "steps_per_generation", 1) or 1) * getattr(args, "num_iterations", 1)
    batching = [args.world_size, args.per_device_train_batch_size, accumulate, per_rollout]
    ignored = {*KEPT_ATTRIBUTES, *_SET_BY_EACH_UPDATE, _VLLM_SYNCED_AT}
    return SubclassState(trainer, ignored, batching, stride=math.ceil(per_rollout / accumulate))


def trains_policy(trainer: Any) -> bool:
    """As GRPO and RLOO do."""
    return hasattr(trainer, "reward_funcs")


def forget_weights_sent(trainer: Any) -> None:
    """TRL sends its weights to vLLM once for each step number, which a restore gives to other weights."""
    if hasattr(trainer, _VLLM_SYNCED_AT):
        setattr(trainer, _VLLM_SYNCED_AT, -1)


class MetricLists:
    """The lists in which TRL's trainers collect metrics until they log, however seldom that is."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._lengths: dict[str, int] = {}

    def mark(self) -> None:
        self._lengths = {name: len(values) for name, values in self._lists().items()}

    def means_since_mark(self) -> dict[str, float]:
        added = {name: values[self._lengths.get(name, 0) :] for name, values in self._lists().items()}
        return {
            name: fmean(finite)
            for name, values in added.items()
            if (finite := [each for each in values if isinstance(each, float) and math.isfinite(each)])
        }

    def has(self, name: str) -> bool:
        """While the trainer logs, which it does before it empties the lists."""
        return name in self._lists()

    def _lists(self) -> dict[str, list[Any]]:
        metrics = getattr(self._trainer, "_metrics", None)
        lists = metrics.get("train") if isinstance(metrics, dict) else None
        return {k: v for k, v in lists.items() if isinstance(v, list)} if isinstance(lists, dict) else {}
