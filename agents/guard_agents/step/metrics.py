"""The scalars that a run is judged by in place of its loss, from the step or the logs to the detectors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from guard.config.schema import MonitorConfig
from guard.detectors import Alarm
from guard.detectors.horizons import PROGRESS_STEPS
from guard.detectors.metric import WARNING_WAIT_STEPS, EntropyCollapse, MetricCollapse
from guard.records import Kind
from guard.text.messages import NO_ACTION, compose
from guard_agents.step.context import StepContext
from guard_agents.tensors.terms import Term, as_term

_MOST_NAMES = 20


class MonitoredMetrics:
    """Their values travel in the step's all-reduce, so all judge the mean of the ranks that had one."""

    def __init__(self, config: MonitorConfig | None) -> None:
        self._config = config
        self._is_policy = False
        self._interval = 0
        self._logged: dict[str, float] = {}
        self._other_names: set[str] = set()
        self._steps_without: int | None = 0
        """Until the monitored metric first appears."""
        self._alarms: list[Alarm] = []
        self.expect_change()

    def describe_trainer(self, *, trains_policy: bool, interval: int) -> None:
        """A policy's reward and entropy need no config. A metric may take `interval` steps to appear."""
        self._is_policy, self._interval = trains_policy, interval
        self.expect_change()

    def expect_change(self) -> None:
        config = self._config
        self._followed: list[tuple[str, MetricCollapse | EntropyCollapse]] = []
        self._score = MetricCollapse(-1 if config and config.goal == "min" else 1)
        if config is not None:
            self._followed.append((config.metric, self._score))
        elif self._is_policy:
            self._followed.append(("reward", MetricCollapse(least_wait=WARNING_WAIT_STEPS)))
        if self._is_policy:
            self._followed.append(("entropy", EntropyCollapse()))

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self._followed]

    @property
    def replace_loss(self) -> bool:
        """Whether the loss is to be left unjudged. It is judged again while the metric is overdue."""
        return self._is_policy or (self._config is not None and not self._is_overdue)

    @property
    def falling_since(self) -> int | None:
        """The onset of a clear fall of the monitored metric that has had no verdict yet."""
        return self._score.clear_onset

    @property
    def rate_has_risen(self) -> bool:
        return self._score.rate_has_risen

    def settled_before(self, step: int) -> int:
        """This step, or the earlier one that an alarm on the monitored metric could still blame."""
        is_judged = self._config is not None and self._steps_without is None
        return min(step, self._score.calm_at) if is_judged else step

    @property
    def is_awaited(self) -> bool:
        """The monitored metric has yet to appear."""
        return self._config is not None and self._steps_without is not None

    def note_names(self, names: Iterable[str]) -> None:
        """Of the scalars that there are, for the warning that the monitored one is not among them."""
        if self.is_awaited:
            self._other_names.update(map(str, names))

    def log(self, metrics: Mapping[str, float]) -> None:
        """Values from between two steps, on any rank. They count for the next step."""
        self.note_names(metrics)
        self._logged |= {name: metrics[name] for name in self.names if name in metrics}

    def readings(self, context: StepContext, *, with_logged: bool) -> list[float | None]:
        """This rank's. NaN is no reading: it is how loops say that no episode has ended."""
        if not self._followed:
            return []
        self.note_names(context.metrics)
        known = {**(self._logged if with_logged else {}), **context.metrics, "loss": context.loss}
        values = (known.get(name, math.nan) for name in self.names)
        return [value if math.isfinite(value) else None for value in values]

    def forecast(self, scalars: Mapping[str, Any]) -> list[Term | None]:
        """Return the `readings` of a real step that has returned these scalars, if they turn out finite."""
        known = {**self._logged, **scalars}
        terms = (as_term(known.get(name, math.nan)) for name in self.names)
        return [None if isinstance(term, float) and not math.isfinite(term) else term for term in terms]

    def observe(self, step: int, values: Sequence[float | None], rate: float | None) -> None:
        self._logged = {}
        for (name, detector), value in zip(self._followed, values, strict=False):
            if value is not None and (alarm := detector.observe(name, step, value, rate or 0.0)):
                self._alarms.append(alarm)
        if self._config is not None and self._steps_without is not None:
            was_overdue = self._is_overdue
            self._steps_without = None if values and values[0] is not None else self._steps_without + 1
            if self._is_overdue and not was_overdue:
                self._alarms.append(Alarm(Kind.MISSING_METRIC, step, step, None, self._not_seen()))

    @property
    def is_logged(self) -> bool:
        """Whether this rank holds a value for the next step."""
        return bool(self._logged)

    def take_alarm(self) -> Alarm | None:
        return self._alarms.pop(0) if self._alarms else None

    def last_warning(self, *, is_logged: bool) -> tuple[Kind, str] | None:
        """What the run's end leaves unsaid. `is_logged`: some rank has a value from after the last step."""
        if self._config is not None and self._steps_without and not self._is_overdue and not is_logged:
            return Kind.MISSING_METRIC, self._not_seen()
        name, detector = self._followed[0] if self._followed else ("", None)
        if isinstance(detector, MetricCollapse) and (since := detector.clear_onset) is not None:
            text = compose(
                f"the run ends with `{name}` far worse than before step {since}",
                action="none, since there were too few steps left to tell whether it is a fault",
                advice=f"evaluate the final model against a checkpoint from before step {since}",
            )
            return Kind.METRIC_COLLAPSE, text
        return None

    def state_dict(self) -> dict[str, Any]:
        return {
            "settings": self._settings(),
            "detectors": [detector.state_dict() for _, detector in self._followed],
            "logged": self._logged,
            "steps_without": self._steps_without,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A run that resumes with another metric or goal judges it afresh."""
        self._alarms = []
        if state["settings"] == self._settings():
            self._logged, self._steps_without = dict(state["logged"]), state["steps_without"]
            for (_, detector), saved in zip(self._followed, state["detectors"], strict=True):
                detector.load_state_dict(saved)
        else:
            self.expect_change()

    @property
    def _is_overdue(self) -> bool:
        return (self._steps_without or 0) > PROGRESS_STEPS + self._interval

    def _settings(self) -> list[str | None]:
        return [self._config.goal if self._config else None, *self.names]

    def _not_seen(self) -> str:
        name = self.names[0]
        others = [f"`{each}`" for each in sorted(self._other_names - {name})[:_MOST_NAMES]]
        return compose(
            f"the monitored metric `{name}` has had no finite value in {self._steps_without} steps",
            evidence=f"the names seen are {', '.join(others)}" if others else "",
            action=NO_ACTION,
            advice="check the name in `monitor.metric`, or have the step return it beside its loss",
        )
