"""What went wrong, where, and what was done about it."""

from enum import StrEnum
from time import time as now
from typing import Self, Unpack

from pydantic import Field, field_serializer

from guard.records.base import Record, new_id
from guard.text.display import printable
from guard.text.messages import Lines, compose, parse


class Phase(StrEnum):
    """The part of a step in which a bad value first appeared."""

    STATE = "state"
    """It was in a weight or a buffer before the step began."""
    INPUT = "input"
    """It was in the batch, or was made from the batch on the way to the model."""
    FORWARD = "forward"
    """It was made in a module, or in computing a weight."""
    LOSS = "loss"
    """It was made in the loss function, even one that is inside the model."""
    BACKWARD = "backward"
    """It was made by a derivative. The loss is finite, and `source` is the line of the forward operation."""
    OPTIMIZER = "optimizer"
    """It was made by the update, or by your own code that edits gradients or weights."""
    BUFFER = "buffer"
    """It is in a buffer, and no operation could be blamed."""


class Action(StrEnum):
    """Something that the guard did about an incident."""

    RETRY = "retry"
    """The step was run again on the same batch."""
    SKIP = "skip"
    """The batch was left out, and no update was made."""
    ROLLBACK = "rollback"
    """The state went back to a snapshot or a checkpoint from before the fault began."""
    LOWER_LR = "lower_lr"
    """The learning rate is multiplied by a lower factor from now on."""
    CHANGE_PRECISION = "change_precision"
    """The step runs in another precision, or with fp32 master weights."""
    ADJUST_PRUNING = "adjust_pruning"
    """The pruning masks or their schedule were changed."""
    RESET_OPTIMIZER = "reset_optimizer"
    """The optimizer's state was cleared, for some parameters or for all."""
    CLIP_GRADIENTS = "clip_gradients"
    """Gradients are clipped from now on. Records of the first release list this as `reset_optimizer`."""
    RESTART = "restart"
    """The workers were started again."""
    HALT = "halt"
    """Training was ended, with the last healthy state in the model."""


class Kind(StrEnum):
    """What sort of thing an incident is."""

    # One step failed.
    NON_FINITE = "non_finite"
    """The loss, a gradient, a weight, a buffer or optimizer state is NaN or inf. The guard finds the cause
    and applies a remedy. If it recurs, fix the sample or the line that the incident names."""
    STEP_ERROR = "step_error"
    """The step raised an exception on one batch, or because of a bad value. It is diagnosed like a NaN. Check
    the quoted error and the samples."""
    GRADIENT_SPIKE = "gradient_spike"
    """The gradient norm is finite, but far above the usual. The guard skips the batch if others pass, clips
    if that recurs, and otherwise warns. Check that batch."""
    # The series of steps went wrong.
    LOSS_SPIKE = "loss_spike"
    """The loss shot up and came back. It is only recorded, unless it follows a blow-up in the first steps.
    Many of them suggest too high a learning rate."""
    DIVERGENCE = "divergence"
    """The loss rose and stayed up. If earlier weights do better, the guard rolls back and lowers the learning
    rate, or eases pruning. Carry that setting over to your next run."""
    DEAD_RUN = "dead_run"
    """The loss and the gradients are stuck at exactly zero. It is treated like a divergence. Check that the
    labels are not all masked."""
    DAMAGE = "damage"
    """The run is losing quality with no NaN: dead units, collapsed attention, an early rise of the loss,
    underflow or harsh pruning. The guard keeps another setting if it does better in a trial run, or warns
    where none can run. Carry that setting over to your next run."""
    BAD_STRETCH = "bad_stretch"
    """A stretch of garbage data, or of one repeated batch, has harmed the model. The guard rolls back and
    drops it. Fix the shard or the reader."""
    SCALE_COLLAPSE = "scale_collapse"
    """A `GradScaler` overflows on most steps. The guard looks for a setting that cures it, and never just
    skips. Prefer bf16 where you can."""
    BAD_METRIC = "bad_metric"
    """A validation result is not finite, so recent checkpoints do not count as healthy. Check the
    evaluation."""
    METRIC_COLLAPSE = "metric_collapse"
    """The monitored metric, or TRL's reward, got far worse and stayed so. With `monitor` set, the guard rolls
    back and lowers the learning rate. Without it, this is a warning."""
    ENTROPY_COLLAPSE = "entropy_collapse"
    """A policy under TRL has lost its entropy, and hardly explores. Check its samples and the learning
    rate."""
    MISSING_METRIC = "missing_metric"
    """The metric in `monitor` has not appeared, so the loss is judged instead. Use one of the names that the
    incident lists."""
    # A check found a silent mistake or fault.
    NOT_OPTIMIZED = "not_optimized"
    """Some parameters are in no optimizer, and never change. Register them in the model, or freeze them."""
    STALE_OPTIMIZER = "stale_optimizer"
    """The optimizer holds parameters that the model no longer uses. Build it after you replace layers."""
    NO_GRADIENT = "no_gradient"
    """A layer is cut off from the loss, and gets no gradient. Look for a `detach` or a
    `torch.tensor(...)`."""
    ZERO_GRADIENT = "zero_gradient"
    """A layer's gradients are zero, or nearly so. Look for dead ReLUs, `argmax`, `round` or zero
    initialisation."""
    UNCLEARED_GRADIENTS = "uncleared_gradients"
    """Gradients pile up from one update to the next. Call `zero_grad`."""
    SCALED_CLIPPING = "scaled_clipping"
    """Gradients are clipped while they still carry the loss scale. Call `scaler.unscale_` first."""
    EVAL_MODE = "eval_mode"
    """The model trains in eval mode. Call `model.train()` after validation."""
    DUPLICATE_DATA = "duplicate_data"
    """All data-parallel ranks get the same batches. Use a `DistributedSampler`, or a seed for each rank."""
    COLLAPSED_EMBEDDINGS = "collapsed_embeddings"
    """All embeddings of a batch point the same way. Check the stop-gradient, the negatives or the teacher."""
    ATTENTION_GROWTH = "attention_growth"
    """Attention logits keep growing, which often ends in a divergence. Normalise queries and keys, or lower
    the learning rate."""
    UNWATCHED_STATE = "unwatched_state"
    """A copy of the model, such as an EMA, is not restored by a skip or a rollback. Pass it to
    `guard.watch`."""
    LOST_UPDATES = "lost_updates"
    """Updates do not reach the weights or their average, as when half precision rounds them away. Keep those
    tensors in fp32."""
    LOSS_INPUT = "loss_input"
    """A loss gets the wrong kind of input, such as probabilities in place of logits. Fix the named line."""
    BROADCAST = "broadcast"
    """Shapes such as `(N, 1)` and `(N,)` are broadcast to `(N, N)` in the loss. Make them match."""
    BATCH_AXIS = "batch_axis"
    """A sequence layer takes the batch axis for the time axis. Pass `batch_first=True`."""
    IDLE_CLIPPING = "idle_clipping"
    """Gradient clipping has no effect where it is called. Move it between `backward` and `step`."""
    COLLIDING_POSITIONS = "colliding_positions"
    """Different positions round to the same half-precision value. Compute them in fp32."""
    SHARED_STATE = "shared_state"
    """A remembered `state_dict` shares memory with the live model, and changes with it. Deep-copy it."""
    SAME_ORDER = "same_order"
    """Every epoch has the same order of batches. Call `sampler.set_epoch`, and set the seed only once."""
    LEARNING_RATE = "learning_rate"
    """The learning rate is negative, or has stayed near zero. Check the schedule, and how often it is
    stepped."""
    MOMENT_OVERFLOW = "moment_overflow"
    """The optimizer's moments are infinite, so those parameters no longer move. The guard resets their state.
    If it recurs, clip the gradients."""
    EMPTY_LAYER = "empty_layer"
    """Your pruning has removed every weight of a layer. Leave that layer out, or prune less."""
    STALE_MASK = "stale_mask"
    """A hook of `torch.nn.utils.prune` never runs, so its mask is not applied. Use the `pruning` config."""
    REGROWN_WEIGHTS = "regrown_weights"
    """Pruned weights are growing back, as after `prune.remove`. Keep the mask until training ends."""
    REPLICA_MISMATCH = "replica_mismatch"
    """Ranks hold weights that differ by more than rounding. The guard rolls back once, and then halts. Look
    for code or hardware that differs between ranks, or set `check_replicas: false` if it is intended."""
    NOT_REPEATABLE = "not_repeatable"
    """Two runs of one step gave different results, so the check for silent data corruption is off. Watch the
    step's own generators to get it back."""
    # A part of the guard itself failed, and was switched off.
    GUARD_FAILURE = "guard_failure"
    """A part of the guard raised an error and was switched off. Training goes on without it. Report the
    bug."""
    # Storage.
    CHECKPOINT_DAMAGED = "checkpoint_damaged"
    """A checkpoint is corrupt or not finite, and is not resumed from. Check the storage."""
    CHECKPOINT_FAILED = "checkpoint_failed"
    """A checkpoint could not be written or kept. Training goes on. Free some space, or fix the
    credentials."""
    # The cluster.
    WORKER_LOST = "worker_lost"
    """A worker died. Under `guard run` all ranks restart. If it recurs, look for the OOM killer or a bad
    host."""
    HANG = "hang"
    """The job has made no progress for `hang_timeout`. Under `guard run` all ranks restart. Elsewhere, end
    the job yourself and resume it."""
    STRAGGLER = "straggler"
    """One rank is steadily slower than the others. Check its host, its GPU and its share of the data."""
    FAULTY_HOST = "faulty_host"
    """A host computes wrongly (silent data corruption), or keeps failing. For the former the guard rolls back
    and leaves the host, and for the latter it warns. Take the host out of service."""
    PREEMPTED = "preempted"
    """A worker got SIGTERM. The incident says whether the step was saved. Start the same command again."""
    RESIZED = "resized"
    """The run resumed on another number of workers. Rescale the learning rate if the global batch has
    changed."""
    # A restore was not exact.
    DATA_CHANGED = "data_changed"
    """After a resume, a rollback or a replay, the data did not come back the same. Give the sampler or the
    stream a generator of its own, or a `state_dict`."""
    INEXACT_RESUME = "inexact_resume"
    """The state after a resume is not the one that was saved, as when an unedited script loads only some
    weights or restarts its schedule. Check the script's loading code."""
    # A change that no fault caused.
    COMMAND = "command"
    """An operator or the script asked for a change, as with `guard set`. It is only a record."""
    NEW_START = "new_start"
    """An unedited script has started again under the same name. It is only a record."""
    SETTING_CHANGED = "setting_changed"
    """The script's learning rate or another setting differs from the checkpoint's. Read which one is used."""
    QUIET_STRETCH = "quiet_stretch"
    """A cut of the learning rate was taken back, after `lr_recovery_steps` with no fault, because the jump
    in the schedule has ended, or after a new start at a lower rate. It is only a record."""
    NO_EFFECT = "no_effect"
    """A lower learning rate or clipping did not change this optimizer's update. That remedy is removed from
    the earlier incidents, and is not tried again. Change the setting in your script."""


class Incident(Record):
    """One thing that went wrong in a run, and what was done about it."""

    step: int
    """The position in the data at which the fault was seen. Under a trainer it is `global_step`."""
    kind: Kind
    """What was seen."""
    message: str
    """A headline, then labelled lines: where, the evidence, what the guard did, and what to do next."""
    """The text for people."""
    rank: int | None = None
    """Where the fault arose; None when it belongs to no one rank."""
    phase: Phase | None = None
    """The part of the step in which the bad value first appeared."""
    where: str | None = None
    """The module or tensor, as the unwrapped model names it. It is empty for the model's own `forward`, and
    None outside the model."""
    actions: tuple[Action, ...] = ()
    """What was done. Empty for a warning."""
    operation: str | None = None
    """The operation that made the bad value."""
    source: str | None = None
    """The innermost `file:line` outside PyTorch that called the operation."""
    host: str | None = None
    """The host of that rank."""
    count: int = 1
    """How often a warning was seen. A repeat keeps the first one's id."""
    id: str = Field(default_factory=new_id)
    """A unique id."""
    time: float = Field(default_factory=now)
    """The Unix time."""
    samples: tuple[int, ...] = ()
    """The dataset indices of the rows at fault, where the data has indices."""

    @field_serializer("message", "where", "operation", "source", "host", when_used="json-unless-none")
    def _as_utf8(self, text: str) -> str:
        """A file name that is not UTF-8 brings lone surrogates, which could be neither sent nor stored."""
        return text.encode(errors="backslashreplace").decode()

    @property
    def headline(self) -> str:
        """The first line of the message, which says what happened."""
        return parse(self.message).headline

    def adding(self, **lines: Unpack[Lines]) -> Self:
        """Return a copy whose message also has these texts, each under its label."""
        return self.replace(message=compose(self.message, **lines))

    def __str__(self) -> str:
        rank = "" if self.rank is None else f", rank {self.rank}"
        return f"step {self.step}{rank}: {printable(self.message)}"
