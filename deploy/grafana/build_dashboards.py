"""Writes the two Grafana dashboards into the chart, from where compose mounts them too.

Usage: python deploy/grafana/build_dashboards.py [FOLDER]
"""

import sys
from pathlib import Path

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    VariableOption,
    VariableRefresh,
    VariableSort,
)
from panels import SOURCE, Column, figure, graph, run_table, word

FOLDER = Path(__file__).resolve().parents[2] / "helm/training-guard/files/dashboards"
TAG = "training-guard"
JOBS = 'job=~"$job"'
RUNS = f'{JOBS}, run=~"$run"'
RUN = f'{JOBS}, run="$run"'


def fleet_view() -> dashboard.Dashboard:
    def each(metric: str) -> str:
        return f"max by (job, run) ({metric}{{{RUNS}}})"

    def in_state(states: str) -> str:
        return f'sum(guard_run_state{{{RUNS}, state=~"{states}"}})'

    def by_run(title: str, unit: str, expr: str) -> object:
        return graph(title, unit, {"{{run}}": expr})

    def per_run(metric: str) -> str:
        return f"sum by (job, run) ({_rate(metric, RUNS)})"

    running = f'guard_run_state{{{RUNS}, state="running"}} == 1'
    silent = f"(guard_agents_expected{{{RUNS}}} - guard_agents_live{{{RUNS}}})"
    checkpoint_age = f"time() - {each('guard_healthy_checkpoint_timestamp_seconds')}"
    firing = f'ALERTS{{{JOBS}, alertname=~"Guard.*", alertstate="firing"}}'
    columns = {
        "step": Column(each("guard_step"), "locale"),
        "loss": Column(each("guard_loss")),
        "live ranks": Column(each("guard_agents_live")),
        "incidents": Column(f"sum by (job, run) (guard_incidents_total{{{RUNS}}})"),
        "rate factor": Column(each("guard_learning_rate_factor")),
        "healthy checkpoint age": Column(checkpoint_age, "s"),
        "useful time": Column(each("guard_useful_time_ratio"), "percentunit"),
    }
    sections = {
        "Now": [
            figure("Running", "none", in_state("running|restarting")),
            figure("Halted, failed or lost", "none", in_state("halted|failed|lost"), alarm_from=1),
            figure("Alerts firing", "none", f"count({firing}) or vector(0)", alarm_from=1),
            figure("Live ranks", "none", f"sum(guard_agents_live{{{RUNS}}})"),
            figure("Silent ranks", "none", f"sum({silent} and ignoring (state) {running})", alarm_from=1),
            figure("Lowest useful time", "percentunit", f"min(guard_useful_time_ratio{{{RUNS}}})"),
            run_table("Runs", f"max by (job, run, state) (guard_run_state{{{RUNS}}} == 1)", columns),
        ],
        "Over time": [
            *_incident_graphs(RUNS),
            graph("Alerts firing", "none", {"{{alertname}} {{run}}": f"max by (alertname, run) ({firing})"}),
            by_run("Steps per second", "none", per_run("guard_steps_total")),
            by_run("Age of the healthy checkpoint", "s", checkpoint_age),
            by_run(
                "The guard's share of step time",
                "percentunit",
                f"{per_run('guard_overhead_seconds_total')} / {per_run('guard_step_seconds_total')}",
            ),
        ],
        "Coordinator": _coordinator_graphs(),
    }
    return _dashboard("fleet", RUNS, _choice("run", f"guard_run_state{{{JOBS}}}", several=True), sections)


def run_view() -> dashboard.Dashboard:
    def now(metric: str) -> str:
        return f"max({metric}{{{RUN}}})"

    def pace(metric: str) -> str:
        return f"sum({_rate(metric, RUN)})"

    checkpoint_age = f"time() - {now('guard_healthy_checkpoint_timestamp_seconds')}"
    rates = {"in use": now("guard_learning_rate")}
    steps = {"step": now("guard_step"), "healthy checkpoint": now("guard_healthy_checkpoint_step")}
    ranks = {"live": now("guard_agents_live"), "expected": now("guard_agents_expected")}
    step_time = {
        "whole step": f"{pace('guard_step_seconds_total')} / {pace('guard_steps_total')}",
        "the guard's part": f"{pace('guard_overhead_seconds_total')} / {pace('guard_steps_total')}",
    }
    sampled = "The last step before each scrape. `guard report` shows the steps in between."
    sections = {
        "Now": [
            word("State", f"max by (state) (guard_run_state{{{RUN}}} == 1)", "state"),
            figure("Step", "locale", now("guard_step")),
            figure("Age of the healthy checkpoint", "s", checkpoint_age, alarm_from=2 * 3600),
            figure("Useful time", "percentunit", now("guard_useful_time_ratio")),
            figure("Learning-rate factor", "none", now("guard_learning_rate_factor")),
            word("Precision", f"max by (precision) (guard_precision_info{{{RUN}}})", "precision"),
        ],
        "Training": [
            graph("Loss", "none", {"loss": now("guard_loss")}, sampled),
            graph("Gradient norm", "none", {"norm": now("guard_gradient_norm")}, sampled, log=True),
            graph("Step", "locale", steps, "A drop is a rollback or a restart."),
            graph("Learning rate", "sci", rates, "With the guard's factor applied."),
            graph("Loss scale", "none", {"scale": now("guard_loss_scale")}, "Of a GradScaler.", log=True),
            graph("Sparsity", "percentunit", {"removed": now("guard_sparsity_ratio")}, "Of a pruned model."),
        ],
        "Incidents": [
            *_incident_graphs(RUN),
            graph("Time spent recovering", "s", {"so far": now("guard_recovery_seconds_total")}),
        ],
        "Checkpoints": [
            graph("Checkpoints", "none", {"{{state}}": f"max by (state) (guard_checkpoints{{{RUN}}})"}),
            graph("Time to write and verify", "s", {"newest": now("guard_checkpoint_duration_seconds")}),
            graph("Size", "bytes", {"newest": now("guard_checkpoint_size_bytes")}),
        ],
        "Workers": [graph("Ranks", "none", ranks).span(12), graph("Time per step", "s", step_time).span(12)],
    }
    return _dashboard("run", RUN, _choice("run", f"guard_run_state{{{JOBS}}}", several=False), sections)


def _incident_graphs(selector: str) -> list[object]:
    def lately(metric: str, label: str) -> dict[str, str]:
        return {f"{{{{{label}}}}}": f"sum by ({label}) ({_growth(metric, selector, '10m')}) > 0"}

    return [
        graph("Incidents in 10 minutes", "none", lately("guard_incidents_total", "kind")).fill_opacity(20),
        graph("Actions in 10 minutes", "none", lately("guard_actions_total", "action")).fill_opacity(20),
    ]


def _coordinator_graphs() -> list[object]:
    calls = f"sum by (code) ({_rate('guard_rpc_requests_total', JOBS)})"
    buckets = _rate("guard_rpc_duration_seconds_bucket", f'{JOBS}, method!="PlaceOrder"')
    latency = f"histogram_quantile(0.99, sum by (le, method) ({buckets}))"
    troubles = {
        "{{job}} journal not writable": f"1 - guard_journal_writable{{{JOBS}}}",
        "{{job}} webhook messages lost": _growth("guard_webhook_failures_total", JOBS, "10m"),
    }
    return [
        graph("Calls by status", "reqps", {"{{code}}": calls}),
        graph("Time to answer, 99th percentile", "s", {"{{method}}": latency}),
        graph("Journal and webhook failures", "none", troubles),
    ]


def _rate(metric: str, selector: str) -> str:
    return f"rate({metric}{{{selector}}}[$__rate_interval])"


def _growth(metric: str, selector: str, window: str) -> str:
    """Whole events, where increase() would extrapolate to fractions of one."""
    return f"{metric}{{{selector}}} - min_over_time({metric}{{{selector}}}[{window}])"


def _choice(label: str, series: str, *, several: bool) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(label).datasource(SOURCE).query(f"label_values({series}, {label})")
    variable.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED).sort(VariableSort.ALPHABETICAL_ASC)
    if several:
        variable.multi(True).include_all(True).current(VariableOption(text="All", value="$__all"))
    return variable


def _annotation(name: str, colour: str, metric: str, label: str, selector: str) -> dashboard.AnnotationQuery:
    # Twice the step, so that an event between two evaluations is still inside the window.
    expr = f"sum by (run, {label}) ({_growth(metric, selector, '2m')}) > 0"
    annotation = dashboard.AnnotationQuery().name(name).datasource(SOURCE).enable(True).icon_color(colour)
    return annotation.expr(expr).step("1m").title_format(f"{{{{{label}}}}}").text_format("{{run}}")


def _dashboard(
    name: str, selector: str, run: dashboard.QueryVariable, sections: dict[str, list[object]]
) -> dashboard.Dashboard:
    grave = f'{selector}, action=~"rollback|restart|halt"'
    board = (
        dashboard.Dashboard(f"training-guard: {name}")
        .uid(f"{TAG}-{name}")
        .tags([TAG])
        .time("now-6h", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .link(dashboard.DashboardLink(TAG).type(DashboardLinkType.DASHBOARDS).tags([TAG]).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(_choice("job", "guard_journal_writable", several=True).label("coordinator"))
        .with_variable(run)
        .annotation(_annotation("Incidents", "orange", "guard_incidents_total", "kind", selector))
        .annotation(_annotation("Rollbacks, restarts, halts", "red", "guard_actions_total", "action", grave))
    )
    for title, panels in sections.items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    return board


def write_dashboards(folder: Path) -> None:
    for name, view in (("fleet", fleet_view()), ("run", run_view())):
        board = view.build()
        for number, panel in enumerate(board.panels, 1):
            panel.id_val = number
        (folder / f"{name}.json").write_text(JSONEncoder(sort_keys=True, indent=1).encode(board) + "\n")


if __name__ == "__main__":
    write_dashboards(Path(sys.argv[1]) if len(sys.argv) > 1 else FOLDER)
