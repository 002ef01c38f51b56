"""Tells which of a script's calls of `train` a resumed run has behind it."""

from typing import Any, NamedTuple


class Limits(NamedTuple):
    """The arguments that end a call."""

    steps: int | None
    epochs: int | None

    def are_spent(self, index: int, epoch: int) -> bool:
        """Return whether a run at this position has gone beyond them."""
        past_steps = self.steps is not None and index > self.steps
        past_epochs = self.epochs is not None and epoch >= self.epochs
        return past_steps or past_epochs


class Finished(NamedTuple):
    """A stage that the script has left for another."""

    number: int
    ended_at: int | None
    """None if an earlier release trained it."""


class Stages:
    """A stage is a call of `train`, and those that take up where it was left. They are numbered from 1."""

    def __init__(self) -> None:
        self.number = 0
        self.last_epoch: int | None = None
        """Before which the stage ends, if the user gave no limit."""
        self._limits: Limits | None = None
        self._finished: list[list[Any]] = []
        """For each earlier stage: its number, the step at which it ended, and its limits."""

    def state_dict(self) -> dict[str, Any]:
        return {
            "number": self.number,
            "epochs": self.last_epoch,
            "limits": list(self._limits or ()),
            "finished": list(self._finished),
        }

    def begin(self, limits: Limits, index: int, *, takes_up_last: bool) -> None:
        """Note a call, which the script makes with the run at step `index`."""
        self.last_epoch = None
        if takes_up_last and limits == self._limits:
            return
        if self._limits is not None:
            self._finished.append([self.number, index, *self._limits])
        self.number += 1
        self._limits = limits

    def as_finished(self, saved: dict[str, Any], index: int, epoch: int) -> Finished | None:
        """Return the present call as a stage that the saved run had left, or None if it had not.

        The limits come before the number, since a script may leave out finished calls by itself.
        """
        limits = self._limits
        assert limits is not None
        if self.number >= saved["number"]:
            return None
        ends = {}
        for number, ended_at, *then in saved.get("finished", ()):
            if number >= self.number and Limits(*then) == limits:
                self.number = number
                return Finished(number, ended_at)
            ends[number] = ended_at
        if limits == Limits(*saved.get("limits") or (0, 0)):
            return None
        if limits == (None, None) or limits.steps == index or limits.are_spent(index, epoch):
            return Finished(self.number, ends.get(self.number))
        return None

    def resume(self, saved: dict[str, Any], index: int) -> None:
        """Make the present call the saved stage, or the one after it."""
        if "finished" in saved:
            self._finished = [list(each) for each in saved["finished"]]
        else:
            self._finished = [[number, None, *limits] for number, _, *limits in self._finished]
        if self.number > saved["number"] and saved.get("limits"):
            self._finished.append([saved["number"], index, *saved["limits"]])
        self.number = max(self.number, saved["number"])
