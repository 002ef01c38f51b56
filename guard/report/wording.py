"""Puts a report's facts into words."""

from collections import Counter
from collections.abc import Iterator

from guard.policy import race_rules, remedies
from guard.policy.remedies.lower_rate import describe_sign
from guard.records import Action, Evidence, Experiment, Kind, Settings
from guard.report.entries import Entry, gravity_of, halting_incident
from guard.report.summary import ExplainedIncident, Report
from guard.text.display import date_and_time
from guard.text.display import duration as duration  # for the template
from guard.text.messages import parse as parse  # for the template

_EXPERIMENTS: dict[str, str] = {
    Experiment.SAME_BATCH: "same batch",
    Experiment.NEXT_BATCH: "later batches",
    Experiment.EARLIER_BATCH: "the previous batch",
}
_NOTES = {
    "lost": "The job went silent and left no outcome. It may be dead, frozen or cut off.",
    "failed": "The job ended with an error. See the job's log.",
    "preempted": "The job got SIGTERM. Only what is in a checkpoint was saved.",
    "stopped": "An operator or the script ended it early. Only what is in a checkpoint was saved.",
    "unknown": "No outcome is on record here, and no coordinator answers for it.",
}
_KINDS = {Kind.NON_FINITE: "NaN or infinity", Kind.COMMAND: "an operator's order"}
_LISTED = 6


def headline(report: Report) -> str:
    halt = halting_incident(report)
    if halt:
        return f"Halted at step {halt.step:,}"
    state = "State unknown" if report.state == "unknown" else report.state.capitalize()
    # The terminal says that a run has finished "at" the step that would come next.
    when = "after" if report.state in ("finished", "stopped", "preempted") else "at"
    return f"{state} {when} step {report.last_step.step:,}" if report.last_step else state


def explanation(report: Report) -> Iterator[str]:
    """Yield what the state means, and the one incident to know of."""
    halt = halting_incident(report)
    if halt:
        yield _gist(halt)
        lines = parse(halt.message).lines
        yield from (lines[label] for label in ("Action", "Next") if label in lines)
        return
    if report.state in _NOTES:
        yield _NOTES[report.state]
    faults = [each for each in report.incidents if each.kind is not Kind.COMMAND]
    for gravity, name in (("remedy", "remedy"), ("warning", "warning"), ("routine", "incident")):
        found = [each for each in faults if gravity_of(each) == gravity]
        if found:
            yield f"The last {name} was at step {found[-1].step:,}. {_gist(found[-1])}"
            if action := parse(found[-1].message).lines.get("Action"):
                yield action.splitlines()[0]
            return


def _gist(incident: ExplainedIncident) -> str:
    return sentence(incident.headline)


def tally(report: Report) -> str:
    """Such as "2 rollbacks, 21 skipped batches"."""
    actions = Counter(action for incident in report.incidents for action in incident.actions)
    gravities = Counter(map(gravity_of, report.incidents))
    in_place = sum(
        gravity_of(each) == "remedy"
        and not {Action.ROLLBACK, Action.RESTART, Action.HALT} & set(each.actions)
        for each in report.incidents
    )
    counts = [
        (gravities["halt"], "halt", "halts"),
        (actions[Action.ROLLBACK], "rollback", "rollbacks"),
        (actions[Action.RESTART], "restart", "restarts"),
        (in_place, "change of settings", "changes of settings"),
        (actions[Action.HALT] - gravities["halt"], "stop", "stops"),
        (actions[Action.SKIP], "skip", "skips"),
        (actions[Action.RETRY], "retry", "retries"),
        (gravities["warning"], "warning", "warnings"),
    ]
    return ", ".join(
        f"{count:,}\N{NO-BREAK SPACE}{one if count == 1 else many}" for count, one, many in counts if count
    )


def overrides(settings: Settings) -> Iterator[str]:
    for remedy, value in remedies.in_force(settings):
        yield remedy.describe(value)


def kind_name(incident: ExplainedIncident) -> str:
    return _KINDS.get(incident.kind) or incident.kind.replace("_", " ")


def action_names(incident: ExplainedIncident) -> list[str]:
    if incident.kind is Kind.COMMAND:
        # An order is filed under the nearest remedy, but `stop` is no halt and `set` may raise the rate.
        names = {Action.HALT: "stop", Action.LOWER_LR: "set_lr"}
        return [names.get(action, action).replace("_", " ") for action in incident.actions] or ["refused"]
    return [action.replace("_", " ") for action in incident.actions] or ["warning"]


def steps_of(entry: Entry) -> str:
    steps = sorted({incident.step for incident in entry.incidents})
    spans: list[list[int]] = []
    for step in steps:
        if spans and spans[-1][-1] == step - 1:
            spans[-1][1:] = [step]
        else:
            spans.append([step])
    listed = _some(["\N{EN DASH}".join(map(str, span)) for span in spans])
    return f"Steps {listed}" if len(steps) > 1 else f"Step {steps[0]:,}"


def facts(entry: Entry) -> list[tuple[str, str]]:
    incident = entry.latest
    ranks = sorted({each.rank for each in entry.incidents if each.rank is not None})
    samples = sorted({index for each in entry.incidents for index in each.samples})
    found = [
        ("rank", _some(list(map(str, ranks)))),
        ("host", _some(sorted({each.host for each in entry.incidents if each.host}))),
        ("phase", incident.phase),
        ("where", incident.where),
        ("operation", incident.operation),
        ("source", incident.source),
        ("samples", _some(list(map(str, samples)))),
    ]
    if incident.evidence and incident.kind is not Kind.COMMAND:
        found += _findings(incident.step, incident.evidence)
        is_in_message = "Evidence" in parse(incident.message).lines or incident.kind is Kind.METRIC_COLLAPSE
        if not is_in_message:
            found += _measurements(incident.evidence)
    return [(label, value) for label, value in found if value]


def _findings(step: int, evidence: Evidence) -> Iterator[tuple[str, str]]:
    if evidence.onset < step:
        yield "began at", f"step {evidence.onset:,}"
    if evidence.cause:
        yield "cause", describe_sign(evidence.cause)
    if evidence.unstable:
        yield "before the fault", "training was already unstable"
    yield "parameters", _some(list(evidence.parameters))


def _measurements(evidence: Evidence) -> Iterator[tuple[str, str]]:
    found = evidence.comparison
    if found:
        yield (
            f"loss with the weights of step {found.step:,}",
            f"{number(found.earlier)}, now {number(found.present)}",
        )
    for trial in evidence.rate_trials:
        ending = "failed" if trial.last_loss is None else f"loss {number(trial.last_loss)}"
        yield f"trial at learning rate \N{MULTIPLICATION SIGN}{trial.lr_factor:.3g}", ending
    for lap in evidence.laps:
        given_up = "failed" if lap.sign is None else describe_sign(lap.sign)
        yield (
            f"trial {race_rules.describe_entry(lap.entry)}",
            given_up if lap.last_loss is None else f"loss {number(lap.last_loss)}",
        )


def trials(evidence: Evidence | None) -> list[tuple[str, bool]]:
    """List each way in which the failed step was run again, and whether it then passed."""
    if evidence is None:
        return []
    tried = dict.fromkeys(trial.experiment for trial in evidence.trials)
    labels = _EXPERIMENTS | {name: wording.condition for name, wording in remedies.experiments().items()}
    return [(labels.get(each, each), bool(evidence.passed(each))) for each in tried]


def sentence(text: str) -> str:
    """Only an article is capitalised, since a message may begin with the name of a user's tensor."""
    return text[0].upper() + text[1:] if text.startswith(("the ", "a ", "an ")) else text


def number(value: float) -> str:
    return f"{value:.4g}"


def moment(unix_time: float) -> str:
    return date_and_time(unix_time, utc=True)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more
