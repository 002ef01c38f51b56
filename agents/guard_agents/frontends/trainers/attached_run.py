"""The run that `guard.attach` returns. Its session comes with the optimizer, when training starts."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from guard.config import ConfigSource, GuardConfig
from guard.endings import Halted
from guard.errors import UsageError
from guard.records import Incident
from guard.runs.assignment import Assignment
from guard_agents.comm.barrier import is_held_back
from guard_agents.data.cursor import SavedPosition
from guard_agents.frontends.leftovers import expect_leftovers
from guard_agents.frontends.repro.entry import assemble_or_reproduce
from guard_agents.frontends.run import Run
from guard_agents.frontends.trainers.adapter import Adapter
from guard_agents.frontends.trainers.driver import Driver
from guard_agents.step.checks import is_scalar
from guard_agents.tensors.rng import RngState


class AttachedRun(Run):
    """The run of a trainer, whose incidents count steps as that trainer does."""

    def __init__(
        self,
        name: str | None,
        dir: str | os.PathLike[str] | None,
        config: ConfigSource,
        assignment: Assignment | None = None,
        on_start: Callable[[str, GuardConfig], None] = lambda name, config: None,
        on_bypass: Callable[[str], None] | None = None,
        on_failed_start: Callable[[Exception, Adapter], bool] = lambda error, adapter: False,
    ) -> None:
        """`on_failed_start` returns whether the trainer is to go on without the guard."""
        super().__init__(name)
        self._on_bypass = on_bypass
        self._on_failed_start = on_failed_start
        self._driver: Driver | None = None
        self.has_stepped_aside = False
        """The guard could not start, and has left the trainer to its own loop for good."""
        self.is_training = False
        self.was_bypassed = False
        self._dir, self._config = dir, config
        self._assignment, self._on_start = assignment or Assignment.from_environment(), on_start
        self._finished = 0
        self._earlier_incidents: list[Incident] = []
        self._latest = (0, 0)
        self._global_steps: dict[str, int] = {}

    @contextmanager
    def stepping_aside(self, adapter: Adapter, device: torch.device) -> Iterator[None]:
        """Wrap `training` in this, and see afterwards whether the guard `has_stepped_aside`.

        If so, the generators are as they were before the block, and the trainer has made no update.
        """
        first_step = adapter.global_step
        generators = RngState.capture(device)
        try:
            yield
        except Exception as error:
            is_untouched = adapter.global_step == first_step  # a resume moves it too
            if not (is_untouched and self._is_failed_start(error) and self._on_failed_start(error, adapter)):
                raise
            self.has_stepped_aside = True
            generators.restore(device)
        finally:
            self._driver = None

    def _is_failed_start(self, error: Exception) -> bool:
        if self._driver is not None and self._driver.has_begun_a_step:  # any other may be the step's own
            return isinstance(error, UsageError)
        return not isinstance(error, Halted) and is_held_back(error)

    @contextmanager
    def training(self, adapter: Adapter) -> Iterator[Driver]:
        """One call of `train()` or `fit()`. After one that finished, the next is a run of its own."""
        name = self._next_name()
        parts = assemble_or_reproduce(adapter.objects(), name, self._dir, self._config, self._assignment)
        position = SavedPosition()
        controls = parts.controls
        if self._controls is not None and self.name != controls.name:
            self._earlier_incidents = self.incidents
        self._begin(controls, position)
        driver = self._driver = Driver(parts, position, adapter, self._note_step)
        self.is_training = True
        try:
            with driver.running():
                self._on_start(self.name, parts.config)
                yield driver
        except Halted as halted:
            halted.incident = self._in_trainers_steps(halted.incident)
            raise
        finally:
            self.is_training = False
            expect_leftovers()
        self._finished += 1

    def note_bypass(self, reason: str) -> None:
        """The trainer is about to update its model outside the guard's loop. By default this refuses that."""
        if self._on_bypass is None:
            raise UsageError(f"{reason}, which the guard cannot reach: use guard.watch in that loop")
        self.was_bypassed = True
        self._on_bypass(reason)

    def _next_name(self) -> str | None:
        if self._finished and self._assignment is not None and self._assignment.name is not None:
            raise UsageError(
                "the trainer starts a second training, which needs a run of its own: "
                "name the run in guard.attach, and not with `guard run --name`"
            )
        return f"{self._name}-{self._finished + 1}" if self._name and self._finished else self._name

    def _note_step(self, index: int, global_step: int) -> None:
        if index != global_step:  # Lightning counts each optimizer's step under manual optimisation
            for incident in super().incidents[len(self._global_steps) :]:
                self._global_steps[incident.id] = self._in_trainers_steps(incident, (index, global_step)).step
        self._latest = (index, global_step)

    def _in_trainers_steps(self, incident: Incident, later: tuple[int, int] | None = None) -> Incident:
        """Exact for an incident of this process, and in proportion for an earlier one."""
        index, global_step = later if later and incident.step != self._latest[0] else self._latest
        scaled = round(incident.step * global_step / index) if index else incident.step
        step = self._global_steps.get(incident.id, scaled)
        return incident if step == incident.step else incident.replace(step=step)

    @property
    def incidents(self) -> list[Incident]:
        return [*self._earlier_incidents, *map(self._in_trainers_steps, super().incidents)]

    def report_numbers(self, metrics: Mapping[str, Any]) -> None:
        """A trainer's validation results, of which only the scalars count."""
        self.report(**{name: value for name, value in metrics.items() if is_scalar(value)})

    def train(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError("this run belongs to a trainer: call the trainer's own `train()` or `fit()`")
