"""An encoder that gives every input the same embedding, which many losses reward."""

from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.nn.functional as F

from guard.records import Incident, Kind
from guard.text.messages import compose
from guard_agents.audits.audit import Audit
from guard_agents.audits.finding import warning
from guard_agents.audits.taps import Taps
from guard_agents.model.watched import Watched
from guard_agents.step.runner import StepResult
from guard_agents.tensors.trees import tensors_in

_FEWEST_ROWS, _MOST_ROWS, _FEWEST_COLUMNS, _MOST_COLUMNS = 8, 256, 5, 2**16
"""Quaternions, with four columns, are normalised too and may all be near the identity."""
_COLLAPSED = 2e-3
"""1 less the mean cosine of the rows."""
_SAMPLES = 4
"""More than a window has: a healthy encoder may start like this, and spread out."""
# What the functions of `F` call, and not those: a module that holds one could not be pickled meanwhile.
_COMPARISONS: tuple[tuple[Any, str], ...] = (
    (F, "cosine_similarity"),
    (F, "pairwise_distance"),
    (torch, "cosine_embedding_loss"),
    (torch, "triplet_margin_loss"),
)
_DIFFERENCES = ((torch, "broadcast_tensors"), (torch.Tensor, "__sub__"))


class CollapsedEmbeddings(Audit):
    """Logits and predictions may well be alike, so only what the step uses as an embedding counts.

    That is a matrix which is normalised, compared by cosine or distance, or subtracted from another output.
    """

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._outputs: WeakSet[Any] = WeakSet()
        self._spreads: list[torch.Tensor] = []
        self._history: list[float] = []

    def listen(self, taps: Taps) -> None:
        self._outputs, self._spreads = WeakSet(), []
        taps.on_models(partial(self.safely, self._note_output))
        taps.on_function(torch.Tensor, "norm", partial(self.safely, self._note_norm))
        for owner, name in _COMPARISONS:
            taps.on_function(owner, name, lambda args, *_: self.safely(self._note, next(iter(args), None)))
        for owner, name in _DIFFERENCES:
            taps.on_function(owner, name, partial(self.safely, self._note_difference))

    def after_step(self, result: StepResult) -> list[Incident]:
        spreads, self._spreads = [float(each) for each in self._spreads], []
        if not spreads:
            return []
        history = self._history = [*self._history[1 - _SAMPLES :], max(spreads)]
        is_spreading = history[-1] > 2 * min(history[:-1], default=0) + 1e-4
        if len(history) < _SAMPLES or is_spreading or not all(each < _COLLAPSED for each in history):
            return []
        text = compose(
            "the embeddings have collapsed: different inputs get the same embedding",
            evidence=f"their mean cosine similarity is {1 - history[-1]:.4f}",
        )
        advice = (
            "Push samples apart with negatives or a variance term, or stop the gradient in one branch and "
            "add a predictor"
        )
        return [warning(result.context.index, Kind.COLLAPSED_EMBEDDINGS, text, advice)]

    def _note_output(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        for output in filter(_is_matrix, (each for _, each in tensors_in(result))):
            self._outputs.add(output.untyped_storage())
            rows = output[:_MOST_ROWS].float()
            is_signed = bool((rows < 0).any())  # else they may be sure probabilities
            if is_signed and bool(((rows.norm(dim=1) - 1).abs() < 1e-2).all()):
                self._note(output)

    def _note_norm(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """As `F.normalize` takes it: one for each row, to divide by."""
        if _is_matrix(args[0]) and result.shape == (len(args[0]), 1):
            self._note(args[0])

    def _note_difference(self, args: tuple[Any, ...], *_: Any) -> None:
        pair = [each for each in args[:2] if _is_matrix(each) and each.untyped_storage() in self._outputs]
        if len(pair) == 2 and pair[0].data_ptr() != pair[1].data_ptr():
            self._note(pair[0])

    def _note(self, embeddings: Any) -> None:
        if _is_matrix(embeddings) and embeddings.requires_grad and not embeddings.is_leaf:
            rows = embeddings[:_MOST_ROWS].float()
            directions = rows / rows.norm(dim=1, keepdim=True).clamp(min=1e-30)
            self._spreads.append(directions.var(0, correction=0).sum())


def _is_matrix(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.dim() == 2
        and value.layout is torch.strided
        and not value.is_nested
        and value.is_floating_point()
        and len(value) >= _FEWEST_ROWS
        and _FEWEST_COLUMNS <= value.shape[1] <= _MOST_COLUMNS
    )
