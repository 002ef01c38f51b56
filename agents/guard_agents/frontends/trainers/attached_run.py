"""The run that `guard.attach` returns. Its agent comes with the optimizer, when training starts."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, SupportsFloat

from guard.assignment import Assignment
from guard.config import ConfigSource
from guard.errors import Halted, UsageError
from guard.records import Incident
from guard_agents.engine.assembly import Agent
from guard_agents.engine.lifecycle import opened
from guard_agents.frontends.run import Run
from guard_agents.frontends.trainers.adapter import Adapter
from guard_agents.frontends.trainers.driver import Driver


class AttachedRun(Run):
    def __init__(self, name: str | None, dir: str | os.PathLike[str] | None, config: ConfigSource) -> None:
        self._name, self._dir, self._config = name, dir, config
        self._latest: Agent | None = None
        self._finished = 0
        self._earlier_incidents: list[Incident] = []
        self._early_state: dict[str, Any] = {}
        self._probe: Callable[[], Any] | None = None
        self._standing = (0, 0)
        self._global_steps: dict[str, int] = {}

    @property
    def _agent(self) -> Agent:  # type: ignore[override]
        if self._latest is None:
            raise UsageError("the run begins when the trainer starts to train")
        return self._latest

    @contextmanager
    def training(self, adapter: Adapter) -> Iterator[Driver]:
        """One call of `train()` or `fit()`. After one that finished, the next is a run of its own."""
        agent = Agent(adapter.objects(), self._next_name(), self._dir, self._config)
        if self._latest is not None and self._latest.folder.name != agent.folder.name:
            self._earlier_incidents = self.incidents
        agent.stepper.user_state.update(self.state)
        self._latest, agent.state.probe = agent, self._probe
        try:
            with opened(agent):
                yield Driver(agent, adapter, self._note_step)
        except Halted as halted:
            halted.incident = self._in_trainers_steps(halted.incident)
            raise
        self._finished += 1

    def _next_name(self) -> str | None:
        assignment = Assignment.from_environment()
        if self._finished and assignment is not None and assignment.name is not None:
            raise UsageError(
                "the trainer starts a second training, which needs a run of its own: "
                "name the run in guard.attach, and not with `guard run --name`"
            )
        return f"{self._name}-{self._finished + 1}" if self._name and self._finished else self._name

    def _note_step(self, index: int, global_step: int) -> None:
        if index != global_step:  # Lightning counts each optimizer's step under manual optimisation
            for incident in self._agent.coordinator.incidents[len(self._global_steps) :]:
                self._global_steps[incident.id] = self._in_trainers_steps(incident, (index, global_step)).step
        self._standing = (index, global_step)

    def _in_trainers_steps(self, incident: Incident, later: tuple[int, int] | None = None) -> Incident:
        """Exact for an incident of this process, and in proportion for an earlier one."""
        index, global_step = later if later and incident.step != self._standing[0] else self._standing
        scaled = round(incident.step * global_step / index) if index else incident.step
        step = self._global_steps.get(incident.id, scaled)
        return incident if step == incident.step else incident.replace(step=step)

    @property
    def name(self) -> str:
        return self._name if self._latest is None and self._name else super().name

    @property
    def index(self) -> int:
        return super().index if self._latest else 0

    @property
    def epoch(self) -> int:
        return super().epoch if self._latest else 0

    @property
    def state(self) -> dict[str, Any]:
        return super().state if self._latest else self._early_state

    @property
    def incidents(self) -> list[Incident]:
        return [
            *self._earlier_incidents,
            *map(self._in_trainers_steps, super().incidents if self._latest else ()),
        ]

    def report(self, **metrics: SupportsFloat) -> None:
        if self._latest is not None:
            super().report(**metrics)

    def expect_change(self, reason: str) -> None:
        if self._latest is not None:
            super().expect_change(reason)

    def probe(self, outputs: Callable[[], Any]) -> None:
        self._probe = outputs
        if self._latest is not None:
            super().probe(outputs)

    def train(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError("this run belongs to a trainer: call the trainer's own `train()` or `fit()`")
