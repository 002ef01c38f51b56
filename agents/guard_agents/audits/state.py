"""Checks what no step does: every tensor of the state, and the replicas."""

from guard.records import Evidence, Fault, Incident, Kind, Phase
from guard.text.messages import counted
from guard_agents.audits.replicas import ReplicaCheck
from guard_agents.comm.collectives import Collectives
from guard_agents.model.watched import Watched
from guard_agents.step.finiteness import FinitenessCheck
from guard_agents.tensors.infinities import worst_value

_STEPS_TO_DIVERGE_UNWRAPPED = 5


class StateAudit:
    """Finds a state that must not be saved or trained on, and dates it by the last audit that it passed."""

    def __init__(
        self, watched: Watched, finiteness: FinitenessCheck, replicas: ReplicaCheck | None, ranks: Collectives
    ) -> None:
        self._watched = watched
        self._finiteness = finiteness
        self._replicas = replicas
        self._ranks = ranks
        self._passed_at = 0

    def trust(self, step: int) -> None:
        """The state is that of a restore point."""
        self._passed_at = step

    def go_back_to(self, step: int) -> None:
        self._passed_at = min(self._passed_at, step)

    def check(self, step: int, updates: int) -> Fault | None:
        if fault := self.non_finite(step, self._passed_at) or self._mismatch(step, updates):
            return fault
        self._passed_at = step
        return self._overflowed_moments(step)

    def non_finite(self, step: int, onset: int) -> Fault | None:
        """Weights or buffers that are non-finite before the step has begun."""
        tensors = dict(self._finiteness.model_tensors())
        mine = [[key, worst_value(tensors[key])] for key in self._finiteness.non_finite([*tensors.items()])]
        if not self._ranks.any(bool(mine)):
            return None
        for rank, (found, host) in enumerate(self._ranks.gather([mine, self._ranks.host])):
            for key, value in found:
                more = f", like {counted(len(found) - 1, 'other tensor')}" if len(found) > 1 else ""
                incident = Incident(
                    step=step,
                    kind=Kind.NON_FINITE,
                    message=f"{self._watched.label(key)} holds {value} before the step's update{more}",
                    rank=rank,
                    host=host,
                    phase=Phase.STATE,
                    where=self._watched.where(key),
                )
                cause = "corrupted_state" if step else "uninitialised"
                return Fault(incident=incident, evidence=Evidence(onset=onset, cause=cause))
        return None

    def _mismatch(self, step: int, updates: int) -> Fault | None:
        trained = updates >= _STEPS_TO_DIVERGE_UNWRAPPED
        incident = self._replicas and self._replicas.compare(step, self._passed_at, trained)
        evidence = Evidence(onset=self._passed_at, cause="replicas_differ")
        return Fault(incident=incident, evidence=evidence) if incident else None

    def _overflowed_moments(self, step: int) -> Fault | None:
        mine = self._finiteness.non_finite(self._finiteness.moments())
        if not self._ranks.any(bool(mine)):
            return None
        keys = list(dict.fromkeys(key for part in self._ranks.gather(mine) for key in part))
        watched = self._watched
        text = f"the optimizer's moments for {watched.label(keys[0])} have overflowed, so it no longer trains"
        incident = Incident(
            step=step,
            kind=Kind.MOMENT_OVERFLOW,
            message=text,
            phase=Phase.OPTIMIZER,
            where=watched.where(keys[0]),
        )
        parameters = tuple(watched.where(key) or key for key in keys)
        return Fault(incident=incident, evidence=Evidence(onset=step, parameters=parameters))
