"""A failed step as the ranks first saw it, before any experiment."""

import math
from dataclasses import dataclass, replace

from guard.detectors import Alarm
from guard.records import Evidence, Fault, Incident, Kind, Phase
from guard_agents.comm.collectives import Collectives
from guard_agents.model.watched import Watched
from guard_agents.step.context import Symptom
from guard_agents.step.runner import StepResult

_NEAREST_THE_SOURCE = (Phase.INPUT, None, Phase.LOSS, Phase.BUFFER, Phase.BACKWARD, Phase.OPTIMIZER)


@dataclass(frozen=True)
class Failure:
    """Equal on all ranks."""

    index: int
    symptom: Symptom
    rank: int | None
    """The one that the symptom points to."""
    onset: int | None = None
    """If a detector has dated it."""
    landed: bool = False
    """An optimizer had made its update."""
    is_ridden_out: bool = False
    """A GradScaler had left one out, or only the loss was not finite, as after clipping by value."""
    spoils_the_job: bool = True
    """False if the script itself, or its GradScaler, left out the bad update."""

    @classmethod
    def of_alarm(cls, alarm: Alarm) -> "Failure":
        return cls(alarm.step, Symptom(alarm.kind, Phase.BACKWARD, alarm.message), None, alarm.onset)

    @classmethod
    def of_step(cls, result: StepResult, own_gradient_norm: float | None, ranks: Collectives) -> "Failure":
        """From the most telling of the ranks' symptoms."""
        failure = cls._of_symptoms(result, own_gradient_norm, ranks)
        norm = result.verdict.grad_norm
        is_only_the_loss = failure.symptom.phase is Phase.LOSS and norm is not None and math.isfinite(norm)
        return replace(failure, is_ridden_out=result.verdict.overflowed or is_only_the_loss)

    @classmethod
    def _of_symptoms(
        cls, result: StepResult, own_gradient_norm: float | None, ranks: Collectives
    ) -> "Failure":
        index, landed = result.context.index, result.verdict.landed
        context = result.context
        is_survived = context.error is None and (context.overflowed or not context.gradients)
        spoils = ranks.any(not is_survived or context.refused is not None)
        seen, own_norms = zip(*ranks.gather([result.context.symptom, own_gradient_norm]), strict=True)
        symptoms = {
            rank: Symptom(Kind(each[0]), each[1] and Phase(each[1]), each[2], tuple(each[3]))
            for rank, each in enumerate(seen)
            if each
        }
        if not symptoms:
            text = f"the gradient norm is {result.verdict.grad_norm:.3g}"
            return cls(
                index,
                Symptom(Kind.GRADIENT_SPIKE, Phase.BACKWARD, text),
                None,
                landed=landed,
                spoils_the_job=spoils,
            )
        rank = min(symptoms, key=lambda rank: _NEAREST_THE_SOURCE.index(symptoms[rank].phase))
        symptom = symptoms[rank]
        if symptom.phase is Phase.BACKWARD and None not in own_norms:
            sizes = [norm if math.isfinite(norm) else math.inf for norm in own_norms]
            return cls(index, symptom, sizes.index(max(sizes)), landed=landed, spoils_the_job=spoils)
        alike = sum(each.phase is symptom.phase for each in symptoms.values())
        is_spread = symptom.phase in (Phase.BACKWARD, Phase.OPTIMIZER) and alike > 1
        return cls(index, symptom, None if is_spread else rank, landed=landed, spoils_the_job=spoils)

    def undiagnosed(self, watched: Watched) -> Fault:
        """What the cheap checks saw, and no more."""
        incident = Incident(
            step=self.index,
            kind=self.symptom.kind,
            message=self.symptom.text,
            rank=self.rank,
            phase=self.symptom.phase,
            where=watched.where(next(iter(self.symptom.keys), None)),
        )
        return Fault(incident=incident, evidence=Evidence(onset=self.index))
