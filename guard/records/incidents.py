"""What went wrong, where, and what was done about it."""

from enum import StrEnum
from time import time as now

from pydantic import Field, field_serializer

from guard.records.base import Record, new_id
from guard.text.display import printable


class Phase(StrEnum):
    """The part of a step in which a bad value first appeared."""

    STATE = "state"
    INPUT = "input"
    FORWARD = "forward"
    LOSS = "loss"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    BUFFER = "buffer"


class Action(StrEnum):
    """Something that the guard did about an incident."""

    RETRY = "retry"
    SKIP = "skip"
    ROLLBACK = "rollback"
    LOWER_LR = "lower_lr"
    CHANGE_PRECISION = "change_precision"
    ADJUST_PRUNING = "adjust_pruning"
    RESET_OPTIMIZER = "reset_optimizer"
    CLIP_GRADIENTS = "clip_gradients"
    RESTART = "restart"
    HALT = "halt"


class Kind(StrEnum):
    """What sort of thing an incident is."""

    # One step failed.
    NON_FINITE = "non_finite"
    STEP_ERROR = "step_error"
    GRADIENT_SPIKE = "gradient_spike"
    # The series of steps went wrong.
    LOSS_SPIKE = "loss_spike"
    DIVERGENCE = "divergence"
    DEAD_RUN = "dead_run"
    DAMAGE = "damage"
    BAD_STRETCH = "bad_stretch"
    SCALE_COLLAPSE = "scale_collapse"
    BAD_METRIC = "bad_metric"
    METRIC_COLLAPSE = "metric_collapse"
    ENTROPY_COLLAPSE = "entropy_collapse"
    MISSING_METRIC = "missing_metric"
    # An audit found a silent fault.
    NOT_OPTIMIZED = "not_optimized"
    STALE_OPTIMIZER = "stale_optimizer"
    NO_GRADIENT = "no_gradient"
    ZERO_GRADIENT = "zero_gradient"
    UNCLEARED_GRADIENTS = "uncleared_gradients"
    SCALED_CLIPPING = "scaled_clipping"
    EVAL_MODE = "eval_mode"
    DUPLICATE_DATA = "duplicate_data"
    COLLAPSED_EMBEDDINGS = "collapsed_embeddings"
    ATTENTION_GROWTH = "attention_growth"
    UNWATCHED_STATE = "unwatched_state"
    LOST_UPDATES = "lost_updates"
    LOSS_INPUT = "loss_input"
    BROADCAST = "broadcast"
    BATCH_AXIS = "batch_axis"
    IDLE_CLIPPING = "idle_clipping"
    COLLIDING_POSITIONS = "colliding_positions"
    SHARED_STATE = "shared_state"
    SAME_ORDER = "same_order"
    LEARNING_RATE = "learning_rate"
    MOMENT_OVERFLOW = "moment_overflow"
    EMPTY_LAYER = "empty_layer"
    STALE_MASK = "stale_mask"
    REGROWN_WEIGHTS = "regrown_weights"
    REPLICA_MISMATCH = "replica_mismatch"
    NOT_REPEATABLE = "not_repeatable"
    # A part of the guard itself failed, and was switched off.
    GUARD_FAILURE = "guard_failure"
    # Storage.
    CHECKPOINT_DAMAGED = "checkpoint_damaged"
    CHECKPOINT_FAILED = "checkpoint_failed"
    # The cluster.
    WORKER_LOST = "worker_lost"
    HANG = "hang"
    STRAGGLER = "straggler"
    FAULTY_HOST = "faulty_host"
    PREEMPTED = "preempted"
    RESIZED = "resized"
    # A restore was not exact.
    DATA_CHANGED = "data_changed"
    INEXACT_RESUME = "inexact_resume"
    # A change that no fault caused.
    COMMAND = "command"
    NEW_START = "new_start"
    SETTING_CHANGED = "setting_changed"
    QUIET_STRETCH = "quiet_stretch"
    NO_EFFECT = "no_effect"


class Incident(Record):
    """One thing that went wrong in a run, and what was done about it."""

    step: int
    kind: Kind
    message: str
    rank: int | None = None
    """Where the fault arose; None when it belongs to no one rank."""
    phase: Phase | None = None
    where: str | None = None
    """The module or tensor, as the unwrapped model names it."""
    actions: tuple[Action, ...] = ()
    """What was done. Empty for a warning."""
    operation: str | None = None
    source: str | None = None
    """The user's `file:line`."""
    host: str | None = None
    count: int = 1
    """How often a warning was seen. A repeat keeps the first one's id."""
    id: str = Field(default_factory=new_id)
    time: float = Field(default_factory=now)
    samples: tuple[int, ...] = ()
    """The dataset indices of the rows at fault, where the data has indices."""

    @field_serializer("message", "where", "operation", "source", "host", when_used="json-unless-none")
    def _as_utf8(self, text: str) -> str:
        """A file name that is not UTF-8 brings lone surrogates, which could be neither sent nor stored."""
        return text.encode(errors="backslashreplace").decode()

    def __str__(self) -> str:
        rank = "" if self.rank is None else f", rank {self.rank}"
        return f"step {self.step}{rank}: {printable(self.message)}"
