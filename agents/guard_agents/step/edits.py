"""Notices when the script itself writes to weights or optimizer state, also through `.data`."""

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import torch

from guard_agents.model.user_masks import user_masks
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.tensors.shards import local
from guard_agents.tensors.spot_samples import SPOTS, spot_count, spot_sample
from guard_agents.torch_internals.modules import own_buffers
from guard_agents.torch_internals.tensors import versions

_TIMES_AN_UPDATE = 4
"""A write that moves no weight further than this many updates do is as harmless to cross as they are."""
_UPDATES_REMEMBERED = 16
_STEPS_TO_A_HABIT = 3
_STEPS_OF_SUSPICION = 16
"""For this long after a write, samples are also taken at the step's ends, to tell where the script writes."""
_LONGEST_PERIOD = 64
"""An average or a target network that is written this often soon makes up for a write that is taken back."""
_STATE_TENSORS_SAMPLED = 4


class Place(Enum):
    """Where in the loop something changed the state."""

    UPDATE = auto()
    STEP = auto()
    """In the step function, so a replay makes the write again."""
    BODY = auto()
    """In the body of the loop, or perhaps there, so no replay makes it again."""


class Writes(NamedTuple):
    """What the script has written since the step before."""

    is_edit: bool = False
    """It has put other values in place, as a reset, a load or pruning does. No rollback may cross that."""
    is_new_start: bool = False
    """The edit is to what the optimizers train, and not only to a teacher, so the loss starts anew."""
    in_body: bool = False
    """Some write, however small, was made outside the step function."""
    in_step: bool = False
    """The step function has made one itself, also if it has failed."""


class _Mark(NamedTuple):
    """The state at one moment. Its samples stay on the device."""

    parameters: dict[str, torch.Tensor]
    """The watched objects' index, which is another dict once the model has changed its form."""
    weights: torch.Tensor
    followers: int
    """So many of the last samples are of weights that no optimizer trains."""
    trained_tensors: int
    weight_versions: list[int]
    moments: torch.Tensor
    moment_versions: list[int]


class _Moves(NamedTuple):
    """The longest way that any sampled weight has gone."""

    trained: float
    followers: float


@dataclass
class _Gap:
    """The time between two marks."""

    before: _Mark
    after: _Mark
    place: Place
    is_known_still: bool = False
    """The step's read from the device has shown the samples to be equal, so they need not be read."""

    @property
    def changes_form(self) -> bool:
        before, after = self.before, self.after
        return before.parameters is not after.parameters or len(before.weights) != len(after.weights)

    @cached_property
    def moves(self) -> torch.Tensor:
        """How far each sampled weight has moved. NaN and inf are faults, so they count as no move."""
        return (self.after.weights - self.before.weights).abs().nan_to_num(0.0, 0.0, 0.0)

    @cached_property
    def longest_moves(self) -> _Moves:
        if self.changes_form or self.is_known_still or _same_bits(self.before.weights, self.after.weights):
            return _Moves(0.0, 0.0)
        border = len(self.moves) - self.after.followers
        parts = self.moves.tensor_split([border])
        longest = [part.max() if len(part) else part.new_zeros(()) for part in parts]
        return _Moves(*torch.stack(longest).tolist())

    @property
    def furthest(self) -> float:
        return max(self.longest_moves)

    def differs(self) -> torch.Tensor:
        """Return on the device whether any sampled element has changed."""
        before, after = (
            torch.cat([each for each in (mark.weights, mark.moments) if each.device == mark.weights.device])
            for mark in (self.before, self.after)
        )
        if before.shape != after.shape:
            return after.new_ones(())
        return (before.view(torch.int32) != after.view(torch.int32)).any().float()

    @property
    def has_write(self) -> bool:
        return self.changes_form or self.furthest > 0 or self.has_unmeasured_write

    @cached_property
    def has_unmeasured_write(self) -> bool:
        """Whether optimizer state has changed, or a few weights that lie between the sampled ones."""
        before, after = self.before, self.after
        if self.changes_form:
            return False
        if before.moment_versions != after.moment_versions:
            return True
        if not (self.is_known_still or _same_bits(before.moments, after.moments)):
            return True
        if before.weight_versions == after.weight_versions or self.furthest:
            return False
        pairs = zip(after.parameters.values(), before.weight_versions, after.weight_versions, strict=True)
        written = [weight for weight, old, new in pairs if old != new]
        # A script that swaps an average in for an evaluation, and out again, writes to all its weights.
        is_swap = len(written) >= after.trained_tensors
        return not is_swap and any(local(weight).numel() > SPOTS for weight in written)


class ScriptWrites:
    """Compares samples of the state from just after one update and just before the next.

    Masks, clamps and averages are written on every step, and move a weight about as far as an update does.
    They are part of training, and so is an average that catches up every few steps. Any other write is an
    edit. Nothing here waits for a rank, and only the judging of a write waits for the device.
    """

    def __init__(self, watched: Watched, *, has_body: bool) -> None:
        """`has_body` says that the script runs code of its own between the session's steps."""
        self._watched = watched
        self._has_body = has_body
        self._indexed: dict[str, torch.Tensor] | None = None
        self._masked: list[tuple[torch.nn.Module, str]] = []
        self._trained: list[torch.Tensor] = []
        self._followers: list[torch.Tensor] = []
        self._follower_spots = 0
        self._followers_move = 0.0
        self._steps_since_followers_moved = _LONGEST_PERIOD + 1
        self.step_writes_weights = False
        """The step function has been seen to, so a vetoed run of it may leave a trace."""
        self._last: _Mark | None = None
        self._place = Place.BODY
        self._gaps: list[_Gap] = []
        self._updates: deque[_Gap] = deque(maxlen=_UPDATES_REMEMBERED)
        self._habit: deque[float] = deque(maxlen=_STEPS_TO_A_HABIT)
        self._steps_of_suspicion = _STEPS_OF_SUSPICION
        self._has_seen_an_update = False
        self._has_updated_in_step = False
        self._counts = True
        self._expects_unmeasured = True
        """The step before had such a write, or there was none before, so it may well be one of every step."""

    def begin_step(self, *, counts: bool) -> None:
        """Nothing is sampled in a run of the step that does not count, such as a replay."""
        self._counts = counts
        self._has_updated_in_step = False
        if not counts:
            self.pause()
        elif self._last is None or self._marks_both_ends:
            # Until an optimizer is seen to update, the step may be updating the weights by hand.
            is_by_hand = self._has_body and not self._has_seen_an_update
            self._mark(Place.UPDATE if is_by_hand else Place.STEP)

    def before_update(self) -> None:
        if self._counts:
            self._has_seen_an_update = True
            self._has_updated_in_step = True
            self._mark(Place.UPDATE)

    def after_update(self) -> None:
        if self._counts:
            self._mark(Place.STEP if self._marks_both_ends else Place.BODY)

    def end_step(self) -> torch.Tensor | None:
        """Return a flag for the step's one read from an accelerator: whether the script has written."""
        if not self._counts:
            return None
        if self._marks_both_ends or not self._has_updated_in_step:
            self._mark(Place.BODY)
        if self._watched.device.type == "cpu":
            return None
        flags = [gap.differs() for gap in self._gaps if gap.place is not Place.UPDATE]
        return torch.stack(flags).sum() if flags else None

    def pause(self) -> None:
        """The guard is about to write to the state itself, or to run steps that do not count."""
        if self._last is not None:
            self._mark(Place.BODY)
            self._last = None

    def go_on(self) -> None:
        """End a `pause` before the script's code runs again. The state as it is now is taken for granted."""
        if self._last is None:
            self._mark(Place.BODY)

    def forget(self) -> None:
        """A rollback has taken back whatever was written."""
        self._gaps = []
        self._last = None

    def has_written_since_step(self) -> bool:
        """Whether any weight has changed since the last step. It waits for the device."""
        return self._write_since_step() is not None

    def has_edited_since_step(self) -> bool:
        """Whether `take` is going to report an edit after the next step. It waits for the device."""
        write = self._write_since_step()
        return write is not None and self._is_edit(write)

    def _write_since_step(self) -> _Gap | None:
        if self._last is None:
            return None
        gap = _Gap(self._last, self._sample(), Place.BODY)
        return gap if gap.has_write and not gap.changes_form else None

    def take(self, *, has_failed: bool, is_known_still: bool = False) -> Writes:
        """Judge what was written since the last call. A step that `has_failed` has its own writes undone.

        `is_known_still` says that the flag of `end_step` was read, and was zero.
        """
        gaps = self._gaps
        self._gaps = []
        writes: list[_Gap] = []
        edits: list[_Gap] = []
        in_step = False
        for gap in gaps:
            if gap.place is Place.UPDATE:
                self._updates.append(gap)
                continue
            gap.is_known_still = is_known_still
            if not gap.has_write:
                continue
            in_step |= gap.place is Place.STEP and self._has_body
            if not (gap.place is Place.STEP and has_failed and self._has_body):
                writes.append(gap)
                if self._is_edit(gap):
                    edits.append(gap)

        self.step_writes_weights |= in_step
        self._steps_since_followers_moved += 1
        if followers_move := max((gap.longest_moves.followers for gap in writes), default=0.0):
            self._followers_move = followers_move
            self._steps_since_followers_moved = 1
        is_first_step = not self._habit
        self._expects_unmeasured = is_first_step or any(gap.has_unmeasured_write for gap in writes)
        self._habit.append(max((gap.furthest for gap in writes), default=0.0))
        self._steps_of_suspicion = _STEPS_OF_SUSPICION if writes else self._steps_of_suspicion - 1
        return Writes(
            is_edit=bool(edits),
            is_new_start=any(map(self._touches_trained_state, edits)),
            in_body=any(gap.place is Place.BODY for gap in writes),
            in_step=in_step,
        )

    @property
    def _marks_both_ends(self) -> bool:
        return self._has_body and (self._steps_of_suspicion > 0 or not self._has_seen_an_update)

    def _is_edit(self, write: _Gap) -> bool:
        if write.changes_form or (write.has_unmeasured_write and not self._expects_unmeasured):
            return True
        usual = max((update.furthest for update in self._updates), default=0.0)
        if len(self._habit) == _STEPS_TO_A_HABIT:
            usual = max(usual, min(self._habit))
        followers_usual = usual
        if self._steps_since_followers_moved <= _LONGEST_PERIOD:
            followers_usual = max(usual * self._steps_since_followers_moved, self._followers_move)
        moves = write.longest_moves
        if moves.trained > _TIMES_AN_UPDATE * usual or moves.followers > _TIMES_AN_UPDATE * followers_usual:
            return True
        return self._prunes(write)

    def _prunes(self, write: _Gap) -> bool:
        """Whether it sets weights to zero that the updates had not just moved away from zero."""
        zeroed = (write.after.weights == 0) & (write.moves > 0)
        for update in self._latest_updates(write):
            zeroed &= (update.before.weights != 0) & (write.moves > update.moves)
        return bool(zeroed.any())

    def _touches_trained_state(self, write: _Gap) -> bool:
        if write.changes_form or write.has_unmeasured_write:
            return True
        updates = self._latest_updates(write)
        return not updates or any(bool((write.moves * update.moves).any()) for update in updates)

    def _latest_updates(self, write: _Gap) -> list[_Gap]:
        """Return one for each optimizer, as far as their samples can be compared with this write's."""
        latest = list(self._updates)[-max(len(self._watched.optimizers), 1) :]
        return [each for each in latest if not _Gap(each.before, write.after, write.place).changes_form]

    def _mark(self, next_place: Place) -> None:
        mark = self._sample()
        if self._last is not None:
            self._gaps.append(_Gap(self._last, mark, self._place))
        self._last = mark
        self._place = next_place

    def _sample(self) -> _Mark:
        watched = self._watched
        if self._indexed is not watched.parameters:
            self._index()
        slots = (own_buffers(module).get(name) for module, name in self._masked)
        masks = [mask for mask in slots if mask is not None]
        moments = [
            value
            for optimizer in watched.optimizers.values()
            for state in optimizer.state.values()
            for value in state.values()
            if isinstance(value, torch.Tensor)
        ]
        sampled_weights = spot_sample([*self._trained, *masks, *self._followers])
        sampled_moments = spot_sample([each for each in moments[:_STATE_TENSORS_SAMPLED] if each.dim()])
        return _Mark(
            watched.parameters,
            sampled_weights,
            self._follower_spots,
            len(self._trained),
            versions(list(watched.parameters.values())),
            sampled_moments,
            versions(moments),
        )

    def _index(self) -> None:
        watched = self._watched
        self._indexed = watched.parameters
        self._masked = [(found.module, f"{found.name}_mask") for found in user_masks(watched)]
        optimized = {id(weight) for each in watched.optimizers.values() for weight in parameters_of(each)}
        self._trained = []
        self._followers = []
        for weight in watched.parameters.values():
            is_trained = weight.requires_grad and (id(weight) in optimized or not optimized)
            (self._trained if is_trained else self._followers).append(weight)
        self._follower_spots = spot_count(self._followers)


def _same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    return torch.equal(left.view(torch.int32), right.view(torch.int32))
