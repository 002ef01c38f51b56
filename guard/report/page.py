"""Writes a report as one HTML file that runs no script and loads nothing."""

import jinja2

from guard.records import CheckpointState
from guard.report import wording
from guard.report.curves import draw_curves
from guard.report.entries import Entry, entries_of, halting_incident
from guard.report.summary import Report
from guard.text.display import printable

MOST_ROWS = 200
"""Of incidents, and of checkpoints. The JSON has them all."""

_TONES = {"running": "good", "finished": "good", "halted": "bad", "failed": "bad", "lost": "bad"}


def render_page(report: Report) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("guard.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    entries = entries_of(report.incidents)
    kept = [each for each in report.checkpoints if each.state is not CheckpointState.DELETED]
    page = templates.get_template("report.html").render(
        report=report,
        say=wording,
        tone="bad" if halting_incident(report) else _TONES.get(report.state, "plain"),
        curves=draw_curves(report),
        entries=_most_important(entries),
        entries_left_out=max(0, len(entries) - MOST_ROWS),
        checkpoints=sorted(kept, key=lambda checkpoint: -checkpoint.time)[:MOST_ROWS],
        checkpoints_left_out=max(0, len(kept) - MOST_ROWS),
        checkpoints_deleted=len(report.checkpoints) - len(kept),
    )
    return printable(page)  # it may be written to a terminal


def _most_important(entries: list[Entry]) -> list[Entry]:
    """Still newest first."""
    order = ("halt", "remedy", "warning", "routine")
    ranked = sorted(range(len(entries)), key=lambda place: order.index(entries[place].gravity))
    return [entries[place] for place in sorted(ranked[:MOST_ROWS])]
