"""Shows runs, ranks and incidents in a terminal."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import PurePath

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from guard.cli.output import plain, terminal, to_json
from guard.errors import GuardError
from guard.policy import remedies
from guard.records import Action, Incident
from guard.text.display import date_and_time, is_date, one_line
from guard.wire.messages import RunStatus

_STATE_STYLES = {"running": "green", "restarting": "yellow", "lost": "red", "halted": "red", "failed": "red"}
_ENDED = ("finished", "stopped", "halted")
_RANKS_SHOWN = 16


def watch(runs: Sequence[RunStatus], refresh: Callable[[], Sequence[RunStatus]], as_json: bool) -> None:
    """Refresh the view until Ctrl-C, through any outage. A pipe gets one view after another."""
    console = terminal()
    live = Live(console=console, auto_refresh=False) if console.is_terminal and not as_json else None
    problem = ""
    with contextlib.suppress(KeyboardInterrupt), live or contextlib.nullcontext():
        while True:
            if live:
                live.update(Group(runs_view(runs), plain(problem, "red")), refresh=True)
            elif problem:
                Console(stderr=True).print(plain(problem))
            elif as_json:
                print(to_json(runs), flush=True)
            else:
                console.print(runs_view(runs))
            time.sleep(1.0)
            try:
                runs = refresh()
                problem = ""
            except GuardError as error:
                problem = str(error)


def runs_view(runs: Sequence[RunStatus]) -> RenderableType:
    if not runs:
        return Text("No runs. Name their folder with --dir, or their coordinator with GUARD_ADDRESS.")
    table = _table(
        "run", "state", "ranks", "last step", "loss", "overrides", "guard's checkpoint", "incidents"
    )
    for run in runs:
        step = run.last_step
        checkpoint = run.healthy_checkpoint
        table.add_row(
            plain(run.name, "bold"),
            plain("hanging", "red") if run.hang else plain(run.state, _STATE_STYLES.get(run.state, "")),
            plain(_ranks(run)),
            plain(step.step if step else None),
            plain(f"{step.loss:.4g}" if step else None),
            plain(_overrides(run)),
            plain(f"step {checkpoint.step}, {_ago(checkpoint.time)}" if checkpoint else "none"),
            plain(run.incidents),
        )
    return Group(table, *_details(runs[0])) if len(runs) == 1 else table


def _details(run: RunStatus) -> list[RenderableType]:
    parts: list[RenderableType] = []
    if run.ranks:
        table = _table("rank", "host", "pid", "step", "doing", "last heard")
        ranks = list(run.ranks)
        if len(ranks) > _RANKS_SHOWN:
            ranks.sort(key=lambda rank: (rank.step, -rank.silence))
            table.caption = f"the {_RANKS_SHOWN} furthest behind; --json has all {len(ranks)}"
        for rank in ranks[:_RANKS_SHOWN]:
            doing = f"{rank.activity} for {rank.seconds:.1f} s"
            if rank.site:
                doing += f" at {PurePath(rank.site).name}"
            heard = f"{rank.silence:.1f} s ago"
            table.add_row(*map(plain, (rank.rank, rank.host, rank.pid, rank.step, doing, heard)))
        parts += ["", table]
    incident = run.hang or run.last_incident
    if incident:
        label = "Hang" if run.hang else "Last incident"
        parts += ["", plain(f"{label}, {_ago(incident.time)}, {incident}")]
    return parts


def incidents_view(incidents: Sequence[Incident]) -> RenderableType:
    if not incidents:
        return Text("No incidents.")
    lines = []
    for incident in incidents:
        style = "red" if Action.HALT in incident.actions else "green" if incident.actions else "yellow"
        facts = [
            date_and_time(incident.time),
            incident.kind,
            None if incident.rank is None else f"rank {incident.rank}",
            incident.host and f"on {incident.host}",
            incident.phase and f"phase {incident.phase}",
            incident.where and f"in {incident.where}",
            incident.source,
            f"{incident.count} times" if incident.count > 1 else None,
        ]
        heading = Text.assemble(
            (f"step {incident.step}  ", "bold"),
            (f"{', '.join(incident.actions) or 'warning'}  ", style),
            (one_line("  ".join(filter(None, facts))), "dim"),
        )
        lines += [heading, plain("  " + incident.message.replace("\n", "\n  "))]
    return Group(*lines)


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def _ranks(run: RunStatus) -> str | None:
    if not run.world_size:
        return None
    return str(run.world_size) if run.state in _ENDED else f"{run.live_ranks}/{run.world_size}"


def _overrides(run: RunStatus) -> str:
    return ", ".join(remedy.abbreviate(value) for remedy, value in remedies.in_force(run.settings)) or "none"


def _ago(then: float) -> str:
    if not is_date(then):
        return date_and_time(then)
    seconds = max(0.0, time.time() - then)
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit} ago"
    return f"{seconds:.0f} s ago"
