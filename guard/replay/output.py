"""Presents a replay as text, JSON and a plot."""

import json
from collections.abc import Iterator, Sequence

from rich.text import Text

from guard.replay.logs import Log
from guard.replay.replayer import Finding
from guard.text.charts import Chart, Marker, Series, render_svg
from guard.text.display import one_line


def as_json(log: Log, findings: Sequence[Finding]) -> str:
    # An id and a time of day belong to a live incident; without them the same log gives the same output.
    incidents = [finding.incident.model_dump(mode="json", exclude={"id", "time"}) for finding in findings]
    return json.dumps({"points": log.points, "incidents": incidents}, indent=2, allow_nan=False)


def as_text(log: Log, findings: Sequence[Finding]) -> Text:
    return Text("\n").join(_lines(log, findings))


def as_svg(log: Log, findings: Sequence[Finding]) -> str:
    markers = [
        _marker(finding) for finding in sorted(findings, key=lambda finding: not finding.changes_course)
    ]
    charts = [Chart("Loss", _series(log, "loss"), markers, log_scale=None)]
    if norms := _series(log, "grad_norm"):
        charts.append(Chart("Gradient norm", norms, log_scale=None, height=190))
    if rates := _series(log, "lr"):
        charts.append(Chart("Learning rate", rates, height=160))
    return render_svg(*charts)


def _lines(log: Log, findings: Sequence[Finding]) -> Iterator[Text]:
    first, last = log.stretches[0].samples[0].step, log.stretches[-1].samples[-1].step
    yield Text(f"{log.format}: {log.points:,} points, steps {first} to {last}", style="bold")
    yield Text("Columns: " + ", ".join(f"{role} {name!r}" for role, name in log.columns.items()), style="dim")
    yield from (Text(one_line(note), style="dim") for note in log.notes)
    yield Text()
    for finding in findings:
        incident = finding.incident
        repeats = f" (and {incident.count - 1:,} more like it)" if incident.count > 1 else ""
        verdict = (_verdict(finding), "bold red" if finding.changes_course else "yellow")
        yield Text.assemble(f"step {incident.step}  ", verdict, f"\n  {incident.message}{repeats}")
    if findings:
        yield Text()
    yield Text(_summary(findings), style="bold")


def _verdict(finding: Finding) -> str:
    return ", ".join(finding.incident.actions) or "warning"


def _summary(findings: Sequence[Finding]) -> str:
    first = next((finding for finding in findings if finding.changes_course), None)
    if first is not None:
        return (
            f"The guard would have stepped in at step {first.incident.step}. The rest of the log is the run "
            "without that remedy, so it cannot show whether the remedy would have worked."
        )
    skips = sum(finding.incident.count for finding in findings if finding.incident.actions)
    if skips:
        return f"The guard would have skipped {skips:,} of these steps, and never rolled back or halted."
    return "The guard would have left this run alone."


def _marker(finding: Finding) -> Marker:
    incident = finding.incident
    if finding.changes_course:
        return Marker(incident.step, _verdict(finding), str(incident), "action", finding.onset)
    return Marker(incident.step, _verdict(finding), str(incident), "warning")


def _series(log: Log, field: str) -> list[Series]:
    lines = []
    for stretch in log.stretches:
        samples = [sample for sample in stretch.samples if getattr(sample, field) is not None]
        if samples:
            lines.append(Series([sample.step for sample in samples], [getattr(s, field) for s in samples]))
    return lines
