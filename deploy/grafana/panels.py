"""The kinds of panel that the dashboards are made of."""

from collections.abc import Mapping
from typing import NamedTuple

from grafana_foundation_sdk.builders import common, prometheus, stat, table, timeseries
from grafana_foundation_sdk.builders.dashboard import ThresholdsConfig
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models.dashboard import (
    DataTransformerConfig,
    DynamicConfigValue,
    Threshold,
    ThresholdsMode,
)
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = styles.DataSourceRef(type_val="prometheus", uid="${datasource}")

_STATE_COLOURS = {"running": "green", "restarting": "orange", "halted": "red", "failed": "red", "lost": "red"}
_STATE_MAPPING = {"type": "value", "options": {name: {"color": c} for name, c in _STATE_COLOURS.items()}}
_RUN_LINK = {
    "title": "Open this run",
    "url": "/d/training-guard-run?var-run=${__data.fields.run:percentencode}"
    "&var-job=${__data.fields.job:percentencode}&${datasource:queryparam}&${__url_time_range}",
}


class Column(NamedTuple):
    expr: str
    unit: str = "none"


def graph(
    title: str, unit: str, lines: Mapping[str, str], about: str = "", *, log: bool = False
) -> timeseries.Panel:
    """`lines` maps legends to queries."""
    queries = [
        _query(number, expr).legend_format(legend) for number, (legend, expr) in enumerate(lines.items())
    ]
    legend = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST)
    panel = timeseries.Panel().title(title).description(about).datasource(SOURCE).targets(queries)
    panel.unit(unit).span(8).height(8).legend(legend.placement(styles.LegendPlacement.BOTTOM))
    if log:
        panel.scale_distribution(common.ScaleDistributionConfig().type(styles.ScaleDistribution.LOG).log(10))
    return panel


def figure(title: str, unit: str, expr: str, *, alarm_from: float | None = None) -> stat.Panel:
    steps = [Threshold(color="text")]
    if alarm_from is not None:
        steps.append(Threshold(value=alarm_from, color="red"))
    return (
        stat.Panel()
        .title(title)
        .datasource(SOURCE)
        .targets([_query(0, expr).instant()])
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
        .graph_mode(styles.BigValueGraphMode.NONE)
        .unit(unit)
        .span(4)
        .height(4)
    )


def word(title: str, expr: str, label: str) -> stat.Panel:
    """Shows the value of a label."""
    panel = figure(title, "none", expr).targets([_query(0, expr).instant().legend_format(f"{{{{{label}}}}}")])
    panel.text_mode(styles.BigValueTextMode.NAME)
    for state, colour in _STATE_COLOURS.items() if label == "state" else ():
        panel.override_by_name(state, [DynamicConfigValue("color", {"mode": "fixed", "fixedColor": colour})])
    return panel


def run_table(title: str, rows: str, columns: Mapping[str, Column]) -> table.Panel:
    """A row for each series of `rows`, with its labels, and joined on them the value of each column."""
    exprs = [rows, *(column.expr for column in columns.values())]
    queries = [
        _query(number, expr).instant().format(PromQueryFormat.TABLE) for number, expr in enumerate(exprs)
    ]
    tidy = {
        "excludeByName": {"Time": True, "Value": True, "Value #A": True},
        "renameByName": {f"Value #{_letter(number)}": name for number, name in enumerate(columns, 1)},
    }
    panel = table.Panel().title(title).datasource(SOURCE).targets(queries).span(24).height(8)
    panel.with_transformation(DataTransformerConfig("merge", options={}))
    panel.with_transformation(DataTransformerConfig("organize", options=tidy))
    panel.override_by_name("run", [DynamicConfigValue("links", [_RUN_LINK])])
    coloured = DynamicConfigValue("custom.cellOptions", {"type": "color-text"})
    panel.override_by_name("state", [DynamicConfigValue("mappings", [_STATE_MAPPING]), coloured])
    panel.thresholds(ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps([Threshold(color="text")]))
    for name, column in columns.items():
        panel.override_by_name(name, [DynamicConfigValue("unit", column.unit)])
    return panel


def _query(number: int, expr: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).ref_id(_letter(number)).expr(expr).range()


def _letter(number: int) -> str:
    return chr(ord("A") + number)
