"""From what each rank's probe saw to the one origin that the incident names."""

import re

from guard.records import Kind, Phase
from guard_agents.comm.collectives import Collectives
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.origin import Origin
from guard_agents.diagnosis.probe import Probe
from guard_agents.diagnosis.sites import Sites
from guard_agents.model.watched import Watched
from guard_agents.step.context import StepContext, Symptom
from guard_agents.step.errors import cause_of
from guard_agents.tensors.trees import tensors_in

_BLAME_ORDER = (Phase.STATE, Phase.INPUT, Phase.FORWARD, Phase.LOSS, Phase.BACKWARD, Phase.OPTIMIZER)
_ARGUMENT_CHECK = re.compile(
    r"(?s)Expected parameter (\w+) .*? of distribution (\w+).* constraint (.*?), but"
)


def origin_of(symptom: Symptom, context: StepContext, probe: Probe, watched: Watched) -> Origin | None:
    """On this rank, of a step that ran under the probe."""
    if symptom.kind is Kind.GRADIENT_SPIKE:
        return None
    shows_elsewhere = context.error is not None or symptom.phase is Phase.BUFFER
    origin = probe.culprit(context.loss_value, or_latest=shows_elsewhere)
    if origin is None and context.error is not None:
        origin = _where_raised(context.error, watched)
    if origin is None and symptom.keys:
        origin = probe.written_by_hand(symptom.keys[0])
    return origin


def first_origin(mine: Origin | None, ranks: Collectives) -> tuple[Origin, int] | None:
    """The earliest of the ranks' origins, and whose it is."""
    gathered = ranks.gather_records(Origin, [mine] if mine else [])
    origins = [(each[0], rank) for rank, each in enumerate(gathered) if each]
    return min(origins, key=lambda pair: (pair[0].foreign, _BLAME_ORDER.index(pair[0].phase)), default=None)


def minding_size(origin: Origin, batch: Batch, earlier: Batch | None) -> Origin:
    """The short batch at the end of an epoch fails in many ways, and its size is the clue."""
    if earlier is None or origin.cause == "bad_input":
        return origin
    size, usual = (
        next((len(tensor) for _, tensor in tensors_in(each.pristine) if tensor.dim()), 0)
        for each in (batch, earlier)
    )
    if not 0 < size < usual:
        return origin
    clue = f"the batch has {size} row{'s' * (size > 1)}, and the one before had {usual}"
    cause = "too_few_samples" if size == 1 or origin.cause is None else origin.cause
    return origin.replace(cause=cause, detail="; ".join(filter(None, [origin.detail, clue])))


def _where_raised(error: Exception, watched: Watched) -> Origin | None:
    """Only for an error that is the fault itself. Others follow from an earlier one, or are the user's."""
    cause = cause_of(error)
    if cause not in ("too_few_samples", "singular_matrix", "invalid_parameter", "outside_support"):
        return None
    site = Sites(watched).of_error(error)
    origin = Origin(phase=site.phase or Phase.LOSS, key=site.key, source=site.source, value=None, cause=cause)
    if check := _ARGUMENT_CHECK.match(str(error)):
        return origin.replace(detail="`{}` of `{}` breaks the constraint {}".format(*check.groups()))
    return origin
