"""How ranks and the stores that outlive them name a copy of the training state."""

from typing import NamedTuple


class Moment(NamedTuple):
    """A point between two steps, which all ranks of one start pass through together."""

    step: int
    revision: int
    serial: int
    """Tells apart the moments before one step, as at the end of an epoch and after it."""
    start: str
    """Of the workers. Two starts may train the same step to other bits."""
    run_id: str
    world_size: int


class Label(NamedTuple):
    """What one copy holds."""

    moment: Moment
    rank: int
    slot: str
    """A rank's next copy in the same slot replaces this one."""
    replica: str
    """Equal on the ranks that hold the same weights and optimizer state."""
    has_model: bool = False
    """It holds those too, and not only what is the rank's own: generators, buffers and place in the data."""

    @classmethod
    def from_json(cls, fields: list[object]) -> "Label":
        """Read a label. A rescue file of an earlier release has one more field, which is left out."""
        return cls(Moment(*fields[0]), *fields[1:5])  # type: ignore[misc, arg-type]

    @property
    def place(self) -> tuple[str, int, str]:
        return self.moment.start, self.rank, self.slot
