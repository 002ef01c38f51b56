"""Every config key, with its default and its limits."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, model_validator


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _stripped(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads `yes` and `off` as booleans, which would pass for 1 and 0
        raise ValueError("should be a number")
    return value


def _whole(value: Any) -> Any:
    if isinstance(value, str) and "e" in value.lower():  # YAML leaves 1e3 a string
        try:
            return float(value)
        except ValueError:
            return value
    return _not_boolean(value)


def _whole_characters(text: str) -> str:
    """An escaped character beyond 16 bits is read as two halves."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16")


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("should be a finite number")
    return _not_boolean(value)


_FOR_EVER = 30 * 86400.0
"""In seconds. Timers overflow on what people write for "never", such as 1e300."""

Precision = Literal["fp16", "bf16", "fp32"]
_AnyCase = BeforeValidator(_lower)
_Patterns = Annotated[tuple[Annotated[str, AfterValidator(_whole_characters)], ...], BeforeValidator(_listed)]
_Count = Annotated[int, BeforeValidator(_whole)]
_Number = Annotated[float, BeforeValidator(_not_boolean)]
_Seconds = Annotated[_Number, AfterValidator(lambda seconds: min(seconds, _FOR_EVER))]
_Bytes = Annotated[ByteSize, BeforeValidator(_finite)]


class Section(BaseModel):
    """A group of config keys. An unknown key is refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class CheckpointConfig(Section):
    """When checkpoints are written to storage, and how many are kept."""

    every: _Count | None = Field(None, ge=1)
    """Steps between the guard's checkpoints. Unset, `minutes` decides."""
    minutes: _Number = Field(10.0, gt=0)
    """Minutes between checkpoints when `every` is unset."""
    keep: _Count = Field(3, ge=1)
    """Healthy checkpoints to keep. Some newer ones, not yet known to be healthy, are kept too. On a full disk
    there are fewer."""


class SnapshotConfig(Section):
    """The budget for restore points in host memory."""

    memory: _Bytes | None = None
    """The most host memory for each rank's snapshots, such as `8GiB`. Up to eight are kept within it. Unset,
    a state over 21 MiB has three. With 0, only checkpoints are used."""
    time_share: _Number | None = Field(None, gt=0, le=1)
    """A share of training time for further snapshots between the fixed ones, which shorten replays."""


class FailoverConfig(Section):
    """What is kept ready for the workers that replace lost ones."""

    enabled: bool = True
    """Whether to keep copies of the latest state in memory, and under `guard run` a spare process."""
    time_share: _Number = Field(0.01, gt=0, le=1)
    """The share of training time that those copies may take."""


class ReproConfig(Section):
    """What is saved to reproduce a failed step."""

    max_size: _Bytes = ByteSize(256 * 2**20)
    """The most that a run's saved reproductions may take together. With 0 none is saved."""
    include_data: bool | None = None
    """Whether a reproduction holds the failing batch. By default it does in a path, and not at a URL."""


class PruningConfig(Section):
    """A schedule of gradual magnitude pruning, which the guard runs if this section is given."""

    initial_sparsity: _Number = Field(0.0, ge=0, lt=1)
    """The share of weights removed at `begin_step`."""
    final_sparsity: _Number = Field(0.5, ge=0, lt=1)
    """The share of weights removed from `end_step` on."""
    begin_step: _Count = Field(0, ge=0)
    """The first step that is pruned."""
    end_step: _Count = Field(1000, ge=0)
    """The step that reaches `final_sparsity`."""
    frequency: _Count = Field(100, ge=1)
    """Steps between mask updates."""
    power: _Number = Field(3.0, gt=0)
    """The exponent of the polynomial schedule; 1 is linear."""
    scope: Annotated[Literal["layer", "global", "lamp"], _AnyCase] = "layer"
    """Whether magnitudes are ranked within each layer or across all. `lamp` first scales each layer's, which
    spares small layers."""
    structure: Annotated[Literal["unstructured", "2:4", "channel"], _AnyCase] = "unstructured"
    """What is removed: single weights, at most two of every four, or whole output channels."""
    include: _Patterns = ()
    """Glob patterns of modules or parameters to prune. Unset: all but biases and norm weights."""
    exclude: _Patterns = ()
    """Glob patterns of modules or parameters to leave dense. One that matches nothing is an error."""

    @model_validator(mode="before")
    @classmethod
    def _undo_sexagesimal(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and keys.get("structure") == 124:  # YAML reads 2:4 in base 60
            return {**keys, "structure": "2:4"}
        return keys

    @model_validator(mode="after")
    def _is_a_ramp(self) -> Self:
        if self.initial_sparsity > self.final_sparsity:
            raise ValueError("initial_sparsity is above final_sparsity")
        if self.end_step < self.begin_step:
            raise ValueError("end_step is before begin_step")
        if self.structure == "2:4" and self.final_sparsity > 0.5:
            raise ValueError("final_sparsity cannot be above 0.5 with the 2:4 structure")
        return self


class MonitorConfig(Section):
    """A scalar that judges the run in place of its loss, such as a reward."""

    metric: Annotated[str, BeforeValidator(_stripped)] = Field(min_length=1)
    """Its name, as the step returns it, `run.report` gets it or the trainer logs it."""
    goal: Annotated[Literal["max", "min"], _AnyCase]
    """Whether higher or lower is better."""

    def as_loss(self, value: float) -> float:
        """With the sign that makes lower better. It is its own inverse."""
        return -value if self.goal == "max" else value


class GuardConfig(Section):
    """Everything that a user can configure. The defaults are meant to need no tuning."""

    mode: Annotated[Literal["repair", "halt", "observe"], _AnyCase] = "repair"
    """What a fault leads to: a remedy, a halt, or only a report. `--mode` sets it too."""
    on_loss_rise: Annotated[Literal["repair", "warn"] | None, _AnyCase] = None
    """What a loss that stays up leads to. Unset, it is `warn` where optimizers serve different losses, as in
    a GAN, and otherwise `repair`."""
    search: bool | None = None
    """Whether this is a trial of a hyperparameter search, where bad batches are skipped, the rest is only
    reported, and nothing halts. Unset, it is true under Optuna, Ray Tune, W&B sweeps and scikit-learn."""
    on_step_error: Annotated[Literal["skip", "raise"], _AnyCase] = "skip"
    """What to do when one batch raises an exception that no bad value explains. With `raise` it propagates at
    once, and nothing is saved."""
    precision: Annotated[Precision | None, _AnyCase] = None
    """The precision that the step starts in. Unset, your own code decides."""
    lr_factor: _Number = Field(0.5, gt=0, lt=1)
    """What the learning rate is multiplied by each time it is lowered."""
    min_lr_factor: _Number = Field(1 / 64, gt=0, le=1)
    """The lowest share of your learning rate that the guard will train with."""
    lr_trial_steps: _Count = Field(100, ge=0)
    """How many steps past a fault each lower learning rate is tried before one is chosen. With 0, the rate is
    multiplied by `lr_factor` once."""
    race_steps: _Count = Field(400, ge=0)
    """The steps that may be spent on racing other settings against a run that may be healthy, plus 1% of its
    own. With 0 no race is run, and a sign of damage is only a warning."""
    lr_recovery_steps: _Count | None = Field(None, ge=1)
    """Steps without a fault after which one cut of the learning rate is taken back. Unset, none is."""
    max_skip_share: _Number = Field(0.1, ge=0, le=0.5)
    """The largest share of the last 200 batches that may be skipped. Five always may, unless it is 0."""
    max_remedies: _Count = Field(8, ge=0)
    """Remedies that may follow one another before the run gets 100 steps past its faults."""
    max_restarts: _Count = Field(3, ge=0)
    """Restarts of dead or hung workers that may follow one another with no new checkpoint between them."""
    restart_for: Annotated[tuple[Literal["precision", "pruning"], ...], BeforeValidator(_listed)] = ()
    """Remedies that always restart the workers under `guard run`, for code that cannot take them live."""
    hang_timeout: _Seconds = Field(300.0, gt=0)
    """Seconds without progress after which a rank is hung. Outside `guard run`, the default is at most half
    of the timeout of the script's process group."""
    decision_timeout: _Seconds = Field(60.0, gt=0)
    """Seconds that a fault waits for the coordinator before rank 0 decides by the same policy."""
    node_timeout: _Seconds | None = Field(None, gt=0)
    """Seconds that the launcher waits for a lost node to be replaced before the run halts. Unset, it is
    `hang_timeout`."""
    preemption_grace: _Seconds | None = Field(None, gt=0)
    """Seconds that the launcher waits for the workers to save, after SIGTERM or a lost rank. Unset, it is 60,
    and 20 more for each GB of a rank's state."""
    check_replicas: bool = True
    """Whether ranks must hold equal weights. Turn it off where the script makes them differ on purpose."""
    audit_every: _Count = Field(500, ge=1)
    """The most steps between audits for silent faults."""
    recompute_every: _Count | None = Field(None, ge=0)
    """Steps between checks for silent data corruption, in which each rank computes a step twice. With 0 there
    are none. Unset, it is 1,999 if the step is safe to repeat."""
    metrics: str | None = None
    """The `HOST:PORT` on which an embedded coordinator serves Prometheus metrics. Unset, it serves none."""
    trackers: bool = True
    """Whether incidents go to the TensorBoard, W&B or MLflow run that the script has open."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    snapshot: SnapshotConfig = SnapshotConfig()
    failover: FailoverConfig = FailoverConfig()
    repro: ReproConfig = ReproConfig()
    monitor: MonitorConfig | None = None
    """Judge the run by this metric, and not by its loss."""
    pruning: PruningConfig | None = None
    """Gradual magnitude pruning, run by the guard."""
