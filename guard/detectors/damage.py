"""Signs that training is damaging a model whose loss may still be falling. A sign only suspects."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from guard.detectors.history import SMALL_LOSS
from guard.detectors.horizons import EARLY_STEPS
from guard.detectors.robust import median, noise
from guard.detectors.state import Stateful

HARD_ATTENTION = "hard_attention"
DEAD_UNITS = "dead_units"
DEAD_MODEL = "dead_model"
EARLY_RISE = "early_rise"

_SPACINGS = ((20, 5), (150, 10), (500, 25), (2000, 100))
"""Up to each age, the steps between two samples."""
_WIDEST_SPACING = 500
_LOSSES_KEPT = 20
_AGES_OF_AN_EARLY_RISE = (10, 15)
_NEARLY_ALL = 0.9
LEARNT = 0.7
"""A model has learnt something once its loss is under this share of the first one."""


class _Limits(NamedTuple):
    """Where a reading becomes a sign."""

    early_entropy: float
    """As a share of that of uniform attention."""
    late_entropy: float
    """Healthy attention sharpens as a model learns."""
    share_of_first_entropy: float
    dead: float
    more_dead_than_at_first: float
    times_first_loss: float


_NEW = _Limits(0.25, 0.1, 0.5, 0.6, 0.25, 1.25)
_LASTING = _Limits(0.35, 0.15, 0.7, 0.45, 0.15, 1.1)
"""A sign that was seen has passed only once the reading is well back."""


class Gauge(NamedTuple):
    """One place at which the model is read."""

    sign: str
    """`HARD_ATTENTION` for an entropy, or `DEAD_UNITS` for the share of units that no row switches on."""
    call: int
    """A module may attend, or apply an activation, several times in a step."""
    layer: str

    def __str__(self) -> str:
        return f"{self.sign} {self.call} {self.layer}"

    @classmethod
    def parse(cls, name: str) -> "Gauge":
        sign, call, layer = name.split(" ", 2)
        return cls(sign, int(call), layer)


Readings = Mapping[str, float]
"""By the names of their gauges."""


class Sign(NamedTuple):
    """What one sample shows."""

    name: str
    """A key of `guard.policy.causes.CAUSES`."""
    text: str
    """It has a `{}` for the layer, if there is one."""
    layer: str | None = None


@dataclass
class DamageDetector(Stateful):
    """Compares rare samples of a model's layers with the first one, and its loss with the first loss."""

    age: int = 0
    """How many steps it has seen."""
    first_loss: float = 0.0
    _peak_loss: float = 0.0
    _losses: list[float] = field(default_factory=list)
    _gauges: list[str] = field(default_factory=list)
    _first_readings: list[float] = field(default_factory=list)
    _idle_gauges: list[str] = field(default_factory=list)
    """The model has learnt while these were dead, so it does not need them."""

    @property
    def is_due(self) -> bool:
        """Whether the next step is to be sampled. The very first is not, since it may compile the model."""
        spacing = next((spacing for age, spacing in _SPACINGS if self.age <= age), _WIDEST_SPACING)
        return self.age in (1, 2) or (self.age > 0 and self.age % spacing == 0)

    @property
    def has_learnt_nothing_since_a_blow_up(self) -> bool:
        """Whether the loss has shot up, and has come down again only to about the first one or above."""
        level = median(self._losses)
        has_come_down = self._peak_loss > 2 * level  # an objective that grows by design stays at its peak
        return self._has_blown_up and has_come_down and level > 0.85 * self.first_loss

    @property
    def share_of_first_loss(self) -> float | None:
        """The level of the latest losses, as a share of the untrained model's."""
        if not self._losses or self.first_loss <= 0:
            return None
        return median(self._losses) / self.first_loss

    @property
    def _has_blown_up(self) -> bool:
        return self.first_loss >= SMALL_LOSS and self._peak_loss > 2 * self.first_loss

    def with_only_its_start(self, age: int) -> "DamageDetector":
        """Return a detector of this age, which knows the first loss and readings and nothing since."""
        return DamageDetector(
            age, self.first_loss, _gauges=list(self._gauges), _first_readings=list(self._first_readings)
        )

    def note_loss(self, loss: float) -> None:
        if not self.age:
            self.first_loss = loss
        self.age += 1
        self._peak_loss = max(self._peak_loss, loss)
        self._losses.append(loss)
        del self._losses[:-_LOSSES_KEPT]

    def judge(self, readings: Readings, *, seen_at: int | None = None) -> Sign | None:
        """Return the gravest sign in a sample of the step whose loss has just been noted.

        `seen_at` is the age at which a sign was first seen, if the question is whether it has lasted.
        """
        limits = _NEW if seen_at is None else _LASTING
        is_early = (seen_at or self.age) <= EARLY_STEPS
        first = dict(zip(self._gauges, self._first_readings, strict=True))
        first = {**readings, **first}
        self._gauges = list(first)
        self._first_readings = list(first.values())
        dead = _of_sign(DEAD_UNITS, readings)
        entropies = _of_sign(HARD_ATTENTION, readings)
        self._note_idle_gauges(dead)
        needed = {name: share for name, share in dead.items() if name not in self._idle_gauges}
        return (
            self._dead_model(needed, first)
            or _dead_units(dead, first, limits)
            or _hard_attention(entropies, first, limits, is_early=is_early)
            or self._early_rise(limits)
        )

    def _note_idle_gauges(self, dead: Readings) -> None:
        if self._has_blown_up or median(self._losses) > LEARNT * self.first_loss:
            return
        for name, share in dead.items():
            if share >= _NEARLY_ALL and name not in self._idle_gauges:
                self._idle_gauges.append(name)

    def _dead_model(self, dead: Readings, first: Readings) -> Sign | None:
        """A sound model may have a dead branch too, and a loss that has settled."""
        name = max(dead, key=dead.__getitem__, default=None)
        if name is None or dead[name] < _NEARLY_ALL or len(self._losses) < _LOSSES_KEPT:
            return None
        half = _LOSSES_KEPT // 2
        before = median(self._losses[:half])
        level = median(self._losses[half:])
        has_died = dead[name] > first[name] + _NEW.more_dead_than_at_first
        is_wreck = self._has_blown_up and level > self.first_loss / 20
        if level < 0.95 * before or not (is_wreck or (has_died and level > LEARNT * self.first_loss)):
            return None
        text = f"{dead[name]:.0%} of the units of {{}} are dead, and the loss is stuck at {level:.3g}"
        return Sign(DEAD_MODEL, text, Gauge.parse(name).layer)

    def _early_rise(self, limits: _Limits) -> Sign | None:
        if self.first_loss < SMALL_LOSS or (
            limits != _LASTING and self.age - 1 not in _AGES_OF_AN_EARLY_RISE
        ):
            return None
        latest = self._losses[-8:]
        level = median(latest)
        # The first batch may have been an easy one.
        is_clear = limits == _LASTING or min(latest) - self.first_loss > 2 * noise(latest)
        if not (is_clear and level > limits.times_first_loss * self.first_loss):
            return None
        return Sign(
            EARLY_RISE, f"the first steps have raised the loss from {self.first_loss:.3g} to {level:.3g}"
        )


def _of_sign(sign: str, readings: Readings) -> dict[str, float]:
    return {name: value for name, value in readings.items() if Gauge.parse(name).sign == sign}


def _dead_units(dead: Readings, first: Readings, limits: _Limits) -> Sign | None:
    for name in sorted(dead, key=dead.__getitem__, reverse=True):
        if dead[name] > max(limits.dead, first[name] + limits.more_dead_than_at_first):
            text = f"{dead[name]:.0%} of the units of {{}} are dead, up from {first[name]:.0%} at first"
            return Sign(DEAD_UNITS, text, Gauge.parse(name).layer)
    return None


def _hard_attention(entropies: Readings, first: Readings, limits: _Limits, *, is_early: bool) -> Sign | None:
    lowest = limits.early_entropy if is_early else limits.late_entropy
    for name in sorted(entropies, key=entropies.__getitem__):
        if entropies[name] < min(lowest, limits.share_of_first_entropy * first[name]):
            text = (
                f"the attention of {{}} has collapsed: its entropy is {entropies[name]:.0%} of the "
                f"maximum, down from {first[name]:.0%} at first"
            )
            return Sign(HARD_ATTENTION, text, Gauge.parse(name).layer)
    return None
