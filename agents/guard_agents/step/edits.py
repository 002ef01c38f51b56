"""Notices when the script itself writes to weights or optimizer state, also through `.data`."""

from collections import deque
from typing import NamedTuple

import torch

from guard_agents.comm.waits import Waiter
from guard_agents.model.watched import Watched
from guard_agents.step.freezes import Freezes
from guard_agents.step.marks import Gap, Mark, Place, StateSampler
from guard_agents.tensors.terms import Term

_TIMES_AN_UPDATE = 4
"""A write that moves no weight further than this many updates do is as harmless to cross as they are."""
_UPDATES_REMEMBERED = 16
_REPLACED = 0.5
"""A value is replaced if it moves by this share of its size, and a tensor if this share of its values is."""
_FEWEST_SPOTS_TO_TELL = 16
_PRUNED_AT_ONCE = 0.1
"""No update sets this share of the weights to exactly 0."""
_STEPS_TO_A_HABIT = 3
_STEPS_OF_SUSPICION = 16
"""For this long after a write, samples are also taken at the step's ends, to tell where the script writes."""
_LONGEST_PERIOD = 64
"""An average or a target network that is written this often soon makes up for a write that is taken back."""


class Writes(NamedTuple):
    """What the script has written since the step before."""

    is_edit: bool = False
    """It has put other values in place, as a reset or a load does, or frozen some. No rollback crosses it."""
    is_new_start: bool = False
    """The edit is to what the optimizers train, and not only to a teacher, so the loss starts anew."""
    in_body: bool = False
    """Some write, however small, was made outside the step function."""
    in_step: bool = False
    """The step function has made one itself, also if it has failed."""


class ScriptWrites:
    """Compares samples of the state from just after one update and just before the next.

    Masks, clamps and averages are written on every step, and move a weight about as far as an update does.
    They are part of training, and so is an average that catches up every few steps. Any other write is an
    edit. Nothing here waits for a rank. Samples are judged on the host, once the step's read has ended.
    """

    def __init__(self, watched: Watched, waiter: Waiter, *, has_body: bool) -> None:
        """`has_body` says that the script runs code of its own between the session's steps."""
        self._watched = watched
        self._has_body = has_body
        self._sampler = StateSampler(watched, waiter)
        self._freezes = Freezes(watched)
        self._followers_move = 0.0
        self._steps_since_followers_moved = _LONGEST_PERIOD + 1
        self.step_writes_weights = False
        """The step function has been seen to, so a vetoed run of it may leave a trace."""
        self._last: Mark | None = None
        self._place = Place.BODY
        self._gaps: list[Gap] = []
        self._updates: deque[Gap] = deque(maxlen=_UPDATES_REMEMBERED)
        self._habit: deque[float] = deque(maxlen=_STEPS_TO_A_HABIT)
        self._steps_of_suspicion = _STEPS_OF_SUSPICION
        self._has_seen_an_update = False
        self._has_updated_in_step = False
        self._counts = True
        self._expects_unmeasured = True
        """The step before had such a write, or there was none before, so it may well be one of every step."""
        self._expects_replacement = False
        """The step before had a write that replaced a tensor, so it may well be one of every step."""
        self._written_tensors: set[int] = set()
        """The places of the trained tensors of which an earlier write has changed most values."""
        self._may_begin_a_habit = False
        """The last step had a first write to optimizer state alone. It is an edit unless this one has too."""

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
            self._freezes.before_update()
            self._mark(Place.UPDATE)

    def after_update(self) -> None:
        if self._counts:
            self._mark(Place.STEP if self._marks_both_ends else Place.BODY)

    def in_place_of_update(self) -> None:
        """The step may be run again with its update, so what it writes from here on must be taken back."""
        if self._counts and self._has_body:
            self._mark(Place.STEP)

    def end_step(self) -> None:
        is_in_step = self._marks_both_ends or self._place is Place.STEP
        if self._counts and (is_in_step or not self._has_updated_in_step):
            self._mark(Place.BODY)

    def doubts(self) -> list[Term]:
        """Return terms that are all zero unless `take` may report a write. The host does not wait."""
        gaps = (gap for gap in self._gaps if gap.place is not Place.UPDATE)
        return [self._may_begin_a_habit, *(gap.doubt() for gap in gaps)]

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
        self._may_begin_a_habit = False

    def has_written_since_step(self) -> bool:
        """Whether any weight has changed since the last step. It waits for the device."""
        return self._write_since_step() is not None

    def has_edited_since_step(self) -> bool:
        """Whether `take` is going to report an edit after the next step. It waits for the device."""
        write = self._write_since_step()
        return write is not None and self._is_edit(write)

    def _write_since_step(self) -> Gap | None:
        if self._last is None:
            return None
        gap = Gap(self._last, self._sampler.mark(), Place.BODY)
        return gap if gap.has_write and not gap.changes_form else None

    def take(self, *, has_failed: bool) -> Writes:
        """Judge what was written since the last call. A step that `has_failed` has its own writes undone."""
        gaps = self._gaps
        self._gaps = []
        writes: list[Gap] = []
        edits: list[Gap] = []
        in_step = False
        prunes_by_hand = False
        for gap in gaps:
            if gap.place is Place.UPDATE:
                self._updates.append(gap)
                prunes_by_hand |= not self._has_seen_an_update and _zeroes_many(gap)
                continue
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
        has_unmeasured = any(gap.has_unmeasured_write for gap in writes)
        is_undecided = self._may_begin_a_habit and not has_unmeasured
        was_no_habit = is_undecided and not has_failed  # no snapshot holds that write yet
        is_first = has_unmeasured and not (edits or self._expects_unmeasured)
        self._may_begin_a_habit = is_first or (is_undecided and has_failed)
        self._expects_unmeasured = is_first_step or has_unmeasured
        if edits or self._expects_replacement:
            self._expects_replacement = any(map(self._replaces_a_tensor, writes))
        for write in writes:
            if write.longest_moves.trained:
                self._written_tensors |= _tensors_with_most(write.moves > 0, write)
        self._habit.append(max((gap.furthest for gap in writes), default=0.0))
        self._steps_of_suspicion = _STEPS_OF_SUSPICION if writes else self._steps_of_suspicion - 1
        has_frozen = self._freezes.take()
        has_pruned = prunes_by_hand and not has_failed
        return Writes(
            is_edit=bool(edits) or was_no_habit or has_frozen or has_pruned,
            is_new_start=was_no_habit or has_pruned or any(map(self._touches_trained_state, edits)),
            in_body=any(gap.place is Place.BODY for gap in writes),
            in_step=in_step,
        )

    @property
    def _marks_both_ends(self) -> bool:
        return self._has_body and (self._steps_of_suspicion > 0 or not self._has_seen_an_update)

    def _is_edit(self, write: Gap) -> bool:
        if write.spares_the_weights and not self._has_body:  # a replay needs a snapshot right after it
            return False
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
        return self._prunes(write) or (not self._expects_replacement and self._replaces_a_tensor(write))

    def _replaces_a_tensor(self, write: Gap) -> bool:
        """Whether one trained tensor gets new values, although the updates move others as far."""
        if write.changes_form or not write.longest_moves.trained:
            return False
        size = torch.maximum(write.before.weights.abs(), write.after.weights.abs())
        replaced = write.moves > _REPLACED * size
        # At a high rate the updates go as far as a new start. So they only excuse what the script did before.
        if _tensors_with_most(replaced, write, _FEWEST_SPOTS_TO_TELL) - self._written_tensors:
            return True
        for update in self._latest_updates(write):
            replaced &= write.moves > _TIMES_AN_UPDATE * update.moves
        return bool(_tensors_with_most(replaced, write))

    def _prunes(self, write: Gap) -> bool:
        """Whether it sets weights to zero that the updates had not just moved away from zero."""
        zeroed = (write.after.weights == 0) & (write.moves > 0)
        for update in self._latest_updates(write):
            zeroed &= (update.before.weights != 0) & (write.moves > update.moves)
        return bool(zeroed.any())

    def _touches_trained_state(self, write: Gap) -> bool:
        if write.changes_form or write.has_unmeasured_write:
            return True
        updates = self._latest_updates(write)
        return not updates or any(bool((write.moves * update.moves).any()) for update in updates)

    def _latest_updates(self, write: Gap) -> list[Gap]:
        """Return one for each optimizer, as far as their samples can be compared with this write's."""
        latest = list(self._updates)[-max(len(self._watched.optimizers), 1) :]
        return [each for each in latest if not Gap(each.before, write.after, write.place).changes_form]

    def _mark(self, next_place: Place) -> None:
        mark = self._sampler.mark()
        if self._last is not None:
            self._gaps.append(Gap(self._last, mark, self._place))
        self._last = mark
        self._place = next_place


def _tensors_with_most(is_marked: torch.Tensor, write: Gap, fewest_spots: int = 1) -> set[int]:
    """Return the places of the trained tensors in which most sampled values are marked."""
    spots = write.after.tensors.trained_spots
    owners = torch.bucketize(is_marked.nonzero().flatten(), spots.cumsum(0), right=True)
    counts = owners.bincount(minlength=len(spots))[: len(spots)]
    return set(((counts > _REPLACED * spots) & (spots >= fewest_spots)).nonzero().flatten().tolist())


def _zeroes_many(update: Gap) -> bool:
    """Tell whether a step that updates by hand, so that its writes cannot be told apart, has also pruned."""
    if update.changes_form or not update.after.weight_spots:
        return False
    zeroed = (update.after.weights == 0) & (update.before.weights != 0)
    return bool(zeroed.float().mean() > _PRUNED_AT_ONCE)
