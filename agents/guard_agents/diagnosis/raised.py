"""An exception in a step or a loader: whether it is its batch's, and the incident if it is."""

import traceback
from typing import NamedTuple

from guard.errors import RaisedElsewhere
from guard.records import Evidence, Experiment, Fault, Incident, Phase, Trial
from guard.text.messages import compose
from guard_agents.comm.collectives import Collectives
from guard_agents.diagnosis.failure import Failure
from guard_agents.diagnosis.sites import Sites
from guard_agents.model.watched import Watched
from guard_agents.step.errors import cause_of, may_be_explained


class NotAFault(NamedTuple):
    """The exception is the script's own, and is to propagate."""

    error: Exception


class Raised(NamedTuple):
    """Equal on all ranks, but for `error`."""

    error: Exception
    """This rank's own, or one that says what another rank raised."""
    cause: str | None
    may_be_explained: bool
    phase: Phase | None
    key: str | None
    source: str | None


def examine(error: Exception | None, failure: Failure, watched: Watched, ranks: Collectives) -> Raised:
    mine = None
    if error is not None:
        cause = cause_of(error)
        mine = [cause, may_be_explained(error), *Sites(watched).of_error(error)]
        if cause == "out_of_memory":
            traceback.clear_frames(error.__traceback__)  # they hold the activations
    cause, is_about_values, phase, key, source = ranks.gather(mine)[failure.rank or 0]
    error = error or RaisedElsewhere(f"on rank {failure.rank}, {failure.symptom.text}")
    if failure.symptom.phase is Phase.INPUT:
        return Raised(error, "unreadable_batch", False, Phase.INPUT, None, source)
    return Raised(error, cause, is_about_values, phase and Phase(phase), key, source)


def as_fault(
    failure: Failure, raised: Raised, trials: list[Trial], watched: Watched, *, has_trained: bool
) -> Fault | NotAFault:
    """`trials` are those of the same batch and of others, all at the failed step's position."""
    evidence = Evidence(onset=failure.index, trials=tuple(trials))
    shown = map(evidence.passed, (Experiment.NEXT_BATCH, Experiment.EARLIER_BATCH))
    others_pass = next((passed for passed in shown if passed is not None), None)
    if evidence.passed(Experiment.SAME_BATCH):
        if raised.cause != "out_of_memory":  # what is free differs from one try to the next
            return NotAFault(raised.error)
        result = "the same batch fits when run again"
    elif others_pass:
        result = "other batches load" if raised.phase is Phase.INPUT else "other batches pass"
    elif others_pass is None and has_trained:
        result = "no other batch could be tried"
    else:
        return NotAFault(raised.error)
    place = [f"in {watched.label(raised.key)}" if raised.key else "", raised.source and f"at {raised.source}"]
    site = ", ".join(filter(None, place))
    incident = Incident(
        step=failure.index,
        kind=failure.symptom.kind,
        message=compose(failure.symptom.text, where=site, evidence=result),
        rank=failure.rank,
        phase=raised.phase,
        where=watched.where(raised.key),
        source=raised.source,
    )
    is_named = raised.cause in ("out_of_memory", "unreadable_batch", "index_out_of_range")
    cause = raised.cause if is_named else "raising_batch"
    return Fault(incident=incident, evidence=evidence.replace(cause=cause))
