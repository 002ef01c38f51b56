"""Follows the script's own learning rate, to tell when its schedule is the likely cause of a fault."""

from dataclasses import dataclass

_JUMP = 2.0
_LAG_STEPS = 20
_STEPS_TO_TRUST_A_RATE = 20


@dataclass
class RateJumps:
    """The names of its fields are those under which checkpoints hold them."""

    lr: float | None = None
    lr_jumped_at: int | None = None
    lr_peak: float = 0.0
    lr_peak_before_jump: float = 0.0
    lr_fell_back_at: int | None = None
    """The step at which the latest jump has ended, as abruptly as it began."""
    lr_fell_by: float = 1.0

    def observe(self, step: int, rate: float | None) -> None:
        if rate and self.lr and rate > _JUMP * self.lr > 0:
            if not self.jumped_near(step):
                self.lr_peak_before_jump = self.lr_peak if step >= _STEPS_TO_TRUST_A_RATE else 0.0
            self.lr_jumped_at = step
            self.lr_fell_back_at = None
        elif rate and self.lr and self.lr > _JUMP * self.lr_peak_before_jump >= _JUMP * rate > 0:
            self.lr_fell_back_at = step
            self.lr_fell_by = self.lr / rate
        self.lr = rate
        self.lr_peak = max(self.lr_peak, rate or 0.0)

    def jumped_near(self, onset: int) -> bool:
        """Tell whether the rate more than doubled in one step, shortly before this onset or since."""
        return self.lr_jumped_at is not None and self.lr_jumped_at >= onset - _LAG_STEPS

    def share_known_to_work(self, onset: int) -> float | None:
        """Return the highest rate that the run had before such a jump, as a share of the present one."""
        if not (self.jumped_near(onset) and self.lr and 0 < self.lr_peak_before_jump < self.lr):
            return None
        return self.lr_peak_before_jump / self.lr
