"""The loss of the latest batches on other weights, computed from recordings of their steps."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch

from guard_agents.comm.collectives import Collectives
from guard_agents.diagnosis.earlier_weights import EarlierWeights
from guard_agents.diagnosis.obstacles import Inconclusive, attempt, give_up_on, heed_sigterm
from guard_agents.diagnosis.recording import BlackBox, Recording, Slot
from guard_agents.diagnosis.sandbox import Sandbox
from guard_agents.diagnosis.stopped_gradients import StoppedGradients
from guard_agents.model.watched import Watched
from guard_agents.parallel.topology import Topology
from guard_agents.tensors.rng import RngState, preserved_rng
from guard_agents.tensors.shards import is_sharded
from guard_agents.tensors.trees import copy_tree, same
from guard_agents.torch_internals.compiler import has_compiled_code
from guard_agents.torch_internals.gradient_hooks import has_gradient_hooks
from guard_agents.torch_internals.interception import has_cuda_graphs

_NUDGE = 0.05
"""The share of the way over which a slope is taken, where no backward pass can give it."""


class RecordedStep(NamedTuple):
    recording: Recording
    loss: float
    """This rank's, as the run logged it."""
    rng: RngState

    @property
    def factor(self) -> float:
        """What `backward` got may be scaled, for a GradScaler or for a short last step."""
        recorded = self.recording.loss
        return abs(self.loss / recorded) if recorded else 1.0


@contextmanager
def recorded_losses(
    steps: Sequence[RecordedStep],
    weights: EarlierWeights,
    topology: Topology,
    watched: Watched,
    ranks: Collectives,
) -> Iterator["RecordedLosses"]:
    """Every rank enters this. The live model is touched only if a recording has a black box."""
    boxes = [box for step in steps for box in step.recording.black_boxes]
    sharded = [sum(box.is_sharded for box in step.recording.black_boxes) for step in steps]
    if any(theirs != sharded for theirs in ranks.gather(sharded)):
        raise Inconclusive("the ranks call the model in different ways")
    if not ranks.any(bool(boxes)):
        with preserved_rng(watched.device):
            yield RecordedLosses(steps, weights, None, watched, ranks)
        return
    if ranks.any(has_cuda_graphs()):
        raise Inconclusive("another run of a CUDA graph would overwrite outputs that the script may hold")
    # Compiling takes minutes, and uses up the recompilations that the real steps are allowed.
    no_compiling = torch.compiler.set_stance("fail_on_recompile") if has_compiled_code() else nullcontext()
    tensors = [*watched.parameters.values(), *watched.buffers().values()]
    with no_compiling, Sandbox(watched, ranks, tensors) as sandbox, topology.evaluating():
        yield RecordedLosses(steps, weights, sandbox, watched, ranks)


class RecordedLosses:
    """`Losses` that need no further run of the step. With no `sandbox` it computes on copies."""

    def __init__(
        self,
        steps: Sequence[RecordedStep],
        weights: EarlierWeights,
        sandbox: Sandbox | None,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        self._steps = steps
        self._weights = weights
        self._sandbox = sandbox
        self._watched = watched
        self._ranks = ranks
        self._live = watched.parameters | watched.buffers()
        self.step = weights.step
        self.logged = ranks.sum([fmean(step.loss for step in steps)])[0] / ranks.size
        self.may_stop_gradient = ranks.any(any(step.recording.may_stop_gradient for step in steps))

    def present(self) -> float:
        return self._mean(partial(self._loss, share=1.0))

    def earlier(self, share: float = 0.0) -> float:
        return self._mean(partial(self._loss, share=share))

    def all_earlier(self) -> float:
        return self._mean(partial(self._loss, share=0.0, everything=True))

    def slope(self, share: float) -> float:
        if not any(box.is_sharded for step in self._steps for box in step.recording.black_boxes):
            return self._mean(partial(self._slope_by_backward, share=share))
        if not self._ranks.any(has_compiled_code()):
            return self._mean(partial(self._slope_by_nudging, share=share))
        weights = [self._live[key] for key in self._weights.trained]
        if self._ranks.any(any(map(has_gradient_hooks, weights)) or not any(map(is_sharded, weights))):
            raise Inconclusive("the model is compiled, and an extra backward pass could change the run")
        return self._mean(partial(self._slope_by_accumulating, share=share))

    def _mean(self, measure: Callable[[RecordedStep], float]) -> float:
        values = []
        for step in self._steps:
            heed_sigterm(self._ranks)
            values.append(step.factor * attempt(partial(measure, step), self._ranks))
        total = self._ranks.sum([sum(values) / len(values)])[0]
        return total / self._ranks.size if math.isfinite(total) else math.inf

    def _loss(
        self,
        step: RecordedStep,
        share: float,
        *,
        everything: bool = False,
        stopped: dict[Slot, torch.Tensor] | None = None,
        in_boxes: StoppedGradients | None = None,
    ) -> float:
        tensors = self._tensors_at(share, everything=everything)
        step.rng.restore(self._watched.device)
        call_box = partial(self._call_box, stopped=in_boxes)
        terms = step.recording.replay(tensors.__getitem__, call_box, stopped)
        return sum(float(term.detach()) for term in terms)

    def _slope_by_nudging(self, step: RecordedStep, share: float) -> float:
        """The targets stay where they are, as they do for the gradient."""
        stopped: dict[Slot, torch.Tensor] = {}
        in_boxes = StoppedGradients()
        here = self._loss(step, share, stopped=stopped, in_boxes=in_boxes)
        in_boxes.start_again()
        there = self._loss(step, share + _NUDGE, stopped=stopped, in_boxes=in_boxes)
        return (there - here) / _NUDGE

    def _slope_by_backward(self, step: RecordedStep, share: float) -> float:
        tensors = self._tensors_at(share)
        step.rng.restore(self._watched.device)
        keys = [key for key in sorted(self._weights.trained) if tensors[key].requires_grad]
        slope = 0.0
        for term in step.recording.replay(tensors.__getitem__, self._call_box):
            if not (keys and term.requires_grad):
                continue
            keeps_graph = not step.recording.black_boxes  # compiled code may refuse to
            inputs = [tensors[key] for key in keys]
            gradients = torch.autograd.grad(term, inputs, retain_graph=keeps_graph, allow_unused=True)
            for key, gradient in zip(keys, gradients, strict=True):
                if gradient is not None:
                    slope += self._weights.slope(key, gradient, self._present_value(key))
        return slope

    def _slope_by_accumulating(self, step: RecordedStep, share: float) -> float:
        """Compiled code hides what it detaches, and FSDP2 gives gradients only in `.grad`."""
        tensors = self._tensors_at(share)
        step.rng.restore(self._watched.device)
        for weight in self._watched.parameters.values():
            weight.grad = None  # the sandbox has the script's
        backward = inspect.unwrap(torch.autograd.backward)  # so that it does not pass for the script's call
        for term in step.recording.replay(tensors.__getitem__, self._call_whole):
            give_up_on(None, self._ranks)
            if term.requires_grad:
                backward(term)
        self._watched.reshard()
        gradients = {key: tensors[key].grad for key in sorted(self._weights.trained)}
        return sum(
            self._weights.slope(key, gradient, self._present_value(key))
            for key, gradient in gradients.items()
            if gradient is not None
        )

    def _present_value(self, key: str) -> torch.Tensor:
        return self._live[key] if self._sandbox is None else self._sandbox.kept_value(self._live[key])

    def _tensors_at(self, share: float, *, everything: bool = False) -> dict[str, torch.Tensor]:
        if self._sandbox is not None:
            self._sandbox.reset()
            if share < 1:
                self._weights.put_in(share, everything=everything)
            return self._live
        tensors = {}
        for key, live in self._live.items():
            value = None
            if share < 1 and (everything or key in self._weights.trained):
                value = self._weights.value(key, live, share)
            if value is None:
                value = live.detach()
                # A forward pass may write to a norm's statistics, or to an embedding that has a `max_norm`.
                if key in self._weights.trained or key not in self._watched.parameters:
                    value = value.clone()
            tensors[key] = value.requires_grad_(live.requires_grad)
        return tensors

    def _call_whole(self, box: BlackBox, args: Any, kwargs: Any) -> Any:
        give_up_on(None, self._ranks)
        return box(*args, **kwargs)

    def _call_box(
        self, box: BlackBox, args: Any, kwargs: Any, stopped: StoppedGradients | None = None
    ) -> Any:
        if not box.is_sharded:
            return box(*args, **kwargs)
        give_up_on(None, self._ranks)  # a rank that has failed since the last box would never join this one
        is_trained_through = torch.is_grad_enabled()
        # Compiled code has been compiled for the step's own grad mode.
        with torch.set_grad_enabled(is_trained_through and has_compiled_code()):
            result = box(*args, **kwargs) if stopped is None else stopped.call(box, args, kwargs)

        def as_leaf(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().requires_grad_(is_trained_through and tensor.is_floating_point()).clone()

        return copy_tree(result, as_leaf, same)
