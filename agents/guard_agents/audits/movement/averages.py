"""Rules for copies of the weights that follow them, such as an EMA."""

import weakref
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

from guard.records import Incident, Kind
from guard_agents.audits.finding import warning
from guard_agents.audits.movement.track import Track, look_at
from guard_agents.model.copies import Copy, find_copies
from guard_agents.model.heap import alive
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.tensors.norms import HALF_TYPES
from guard_agents.tensors.shards import local
from guard_agents.tensors.spot_samples import spot_sample
from guard_agents.tensors.trees import tensors_in

_SEARCH_FROM = 100
"""Steps. An average has hardly fallen behind before, and a short run is spared the search."""
_MATRICES = 4
_LAG = 4
"""In units of the last place. An average that is closer to the weights than this has lost nothing."""
_FEWEST_LAGGING = 16
_LAST_LOOK = 1024


class HalfAverages:
    """Finds an average in half precision that is being updated, and yet stays behind the weights.

    A reference model is never written to, and a target network or a copy for inference is overwritten whole.
    """

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._pairs: list[tuple[str, weakref.ref[torch.Tensor], weakref.ref[torch.Tensor]]] | None = None
        self._tracks: list[tuple[str, Track, weakref.ref[torch.Tensor]]] = []

    def open(self, steps_seen: int) -> None:
        if self._pairs is None and steps_seen >= _SEARCH_FROM:
            copies = self._watched_copies()
            if any(tensor.dtype in HALF_TYPES for tensor in alive(torch.Tensor)):  # the cheaper search
                copies += find_copies(self._watched, in_containers=True)
            self._pairs = [
                (copy.label, weakref.ref(tensor), weakref.ref(original))
                for copy in copies
                for tensor, original in self._half_matrices(copy)
            ]
        self._tracks = [
            (label, Track(tensor), original)
            for label, reference, original in self._pairs or ()
            if (tensor := reference()) is not None
        ]

    def look(self) -> None:
        look_at([track for _, track, _ in self._tracks])

    def left_behind(self, step: int) -> list[Incident]:
        for label, track, reference in self._tracks:
            original = reference()
            if original is None or not track.is_complete or not _is_being_written(track):
                continue
            average, weights = track.samples[-1], spot_sample([original]).cpu()
            if average.shape != weights.shape:
                continue
            lagging = (weights - average).abs() > _LAG * torch.finfo(track.dtype).eps * average.abs()
            count, stuck = int(lagging.sum()), int((lagging & ~track.moved).sum())
            if count >= _FEWEST_LAGGING and 2 * stuck > count:
                text = (
                    f"the updates of an average of the weights ({label}) round away in "
                    f"{str(track.dtype).removeprefix('torch.')}: of {count} sampled elements that lag behind "
                    f"the model's, {stuck} did not move at all"
                )
                return [warning(step, Kind.LOST_UPDATES, text, "Keep the average in float32")]
        return []

    def _watched_copies(self) -> list[Copy]:
        """Return the watched modules that no optimizer trains, and that are shaped like a trained one."""
        watched = self._watched
        held = (each for optimizer in watched.optimizers.values() for each in parameters_of(optimizer))
        trained = {id(each) for each in held if each.requires_grad}
        if all(id(each) in trained or each.dtype not in HALF_TYPES for each in watched.parameters.values()):
            return []
        originals: dict[tuple[torch.Size, ...], list[torch.Tensor]] = {}
        others: dict[str, list[torch.Tensor]] = {}
        for key, module in watched.modules.items():
            weights: list[Any] = list(module.parameters())
            if not trained.isdisjoint(map(id, weights)):
                originals.setdefault(tuple(each.shape for each in weights), weights)
            elif weights and not any(key.startswith(outer) for outer in others):
                others[key if key.endswith("/") else f"{key}."] = weights
        return [
            Copy(f"`{key.rstrip('/.').replace('/', '.')}`", weights.copy, sources)
            for key, weights in others.items()
            if (sources := originals.get(tuple(each.shape for each in weights)))
        ]

    def _half_matrices(self, copy: Copy) -> list[tuple[torch.Tensor, torch.Tensor]]:
        pairs = [
            (tensor, original)
            for tensor, original in zip(copy.tensors(), copy.originals, strict=False)
            if tensor.dtype in HALF_TYPES and original.requires_grad and tensor.dim() > 1
            if tensor.stride() == original.stride()  # else their samples are of different elements
        ]
        return pairs[:: max(1, len(pairs) // _MATRICES)]


class UnwatchedCopies:
    """Finds an average that the guard was not given, and so could not take back.

    It looks only after the first skip and the first rollback: until then no harm is done.
    """

    def __init__(self, watched: Watched, saved_state: Callable[[], Any]) -> None:
        self._watched = watched
        self._saved_state = saved_state
        self._jumps_seen: set[bool] = set()
        self._copies: list[Copy] = []
        self._steps = 0

    def after_step(self, step: int, jump: int) -> list[Incident]:
        """`jump` is how far the step lies from the one that was to come next."""
        if jump and (jump < 0) not in self._jumps_seen:
            self._jumps_seen.add(jump < 0)
            self._copies = find_copies(self._watched)
            self._steps = 0
        elif self._copies:
            self._steps += 1
            if self._steps.bit_count() == 1:  # an average may be updated only now and then
                return self._look(step)
        return []

    def _look(self, step: int) -> list[Incident]:
        moving = [each for each in self._copies if each.tensors() and each.has_moved]
        saved = [local(tensor) for _, tensor in tensors_in(self._saved_state())] if moving else []
        lost = next((each for each in moving if not _is_among(local(each.tensors()[0]), saved)), None)
        if lost or self._steps >= _LAST_LOOK:
            self._copies = []
        if lost is None:
            return []
        kind = f"`{lost.label.removeprefix('a ')}`"
        text = (
            f"a copy of the weights that keeps changing, as an EMA does, is not watched ({kind}), so no "
            "skip, rollback or resume restores it"
        )
        advice = "Pass it to `guard.watch`; under a trainer, make it part of the model"
        return [warning(step, Kind.UNWATCHED_STATE, text, advice)]


def _is_among(tensor: torch.Tensor, saved: list[torch.Tensor]) -> bool:
    alike = (each for each in saved if each.shape == tensor.shape and each.dtype is tensor.dtype)
    return any(torch.equal(each.to(tensor.device), tensor) for each in alike)


def _is_being_written(track: Track) -> bool:
    """Tell whether it was written to between every two looks. A write through `.data` counts no version."""
    return track.keeps_moving or all(old != new for old, new in pairwise(track.versions))
