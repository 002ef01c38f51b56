"""A real Prometheus scrapes a real job that goes wrong, and answers the dashboards' and alerts' queries."""

import json
import math
import re
import sys
import time
from types import SimpleNamespace

import pytest
import yaml

from tests.support import troubled_job
from tests.support.coordinators import Served, free_address
from tests.support.deployment import CHART, GUARD, ROOT, fetch, patiently, prometheus, run, tool

DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted(CHART.glob("files/dashboards/*"))}
[RULE_GROUP] = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
RULES = RULE_GROUP["rules"]
VARIABLES = {"$job": "training-guard", "$run": "troubled", "$__rate_interval": "5s"}


def filled_in(expr):
    return re.sub(r"\$\w+", lambda variable: VARIABLES[variable[0]], expr)


def queries_of(dashboard):
    for panel in dashboard["panels"]:
        yield from ((panel["title"], target["expr"]) for target in panel.get("targets", ()))
    yield from ((annotation["name"], annotation["expr"]) for annotation in dashboard["annotations"]["list"])


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    tool("prometheus")
    folder, metrics = tmp_path_factory.mktemp("monitoring"), free_address()
    with Served(folder / "journal", "--metrics", metrics) as served, prometheus(folder, metrics) as server:
        start, env = time.time(), {"GUARD_ADDRESS": served.address}
        job = run(sys.executable, troubled_job.__file__, 0.005, env=env, cwd=folder, check=False)
        assert "Halted" in job.stderr
        patiently(lambda: server.query('ALERTS{alertstate="firing", state="halted"}'))
        time.sleep(0.5)  # a range query must have a point after that
        span = {"start": start, "end": time.time(), "step": 0.25}
        yield SimpleNamespace(prometheus=server, metrics=metrics, span=span, env=env, folder=folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fleet", "run"])
def test_every_panel_and_annotation_has_data(scene, name):
    def has_data(expr):
        expr = filled_in(expr).removesuffix(" or vector(0)")
        found = scene.prometheus.ask("query_range", query=expr, **scene.span)["result"]
        return any(math.isfinite(float(value)) for series in found for _, value in series["values"])

    queries = list(queries_of(DASHBOARDS[name]))
    assert len(queries) > 20
    assert [(title, expr) for title, expr in queries if not has_data(expr)] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fleet", "run"])
def test_the_variables_offer_the_coordinator_and_the_run(scene, name):
    offered = {}
    for variable in DASHBOARDS[name]["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            offered[label] = scene.prometheus.ask(f"label/{label}/values", **{"match[]": filled_in(series)})
    assert offered == {"job": ["training-guard"], "run": ["troubled"]}


@pytest.mark.slow
def test_the_halt_alert_fires_and_no_other(scene):
    [alert] = scene.prometheus.ask("alerts")["alerts"]
    assert (alert["labels"]["alertname"], alert["state"]) == ("GuardRunHalted", "firing")
    assert alert["annotations"]["summary"] == "troubled has halted"


@pytest.mark.slow
def test_every_series_that_a_rule_selects_exists(scene):
    selectors = {found for rule in RULES for found in re.findall(r"\w+\{[^}]*\}", rule["expr"])}
    assert len(selectors) > 10
    assert [selector for selector in selectors if not scene.prometheus.query(selector)] == []


@pytest.mark.slow
def test_promtool_finds_nothing_wrong_with_the_metrics(scene):
    page = fetch(f"http://{scene.metrics}/metrics")
    assert 'guard_incidents_total{kind="divergence",run="troubled"}' in page
    checked = run(tool("promtool"), "check", "metrics", input=page)
    assert checked.stdout + checked.stderr == ""


@pytest.mark.slow
def test_the_report_from_the_coordinator_agrees_with_prometheus(scene):
    report = json.loads(run(*GUARD, "report", "--name", "troubled", "--json", env=scene.env).stdout)
    [rollbacks] = scene.prometheus.query('guard_actions_total{action="rollback"}')
    assert report["state"] == "halted"
    assert sum(branch["abandoned"] for branch in report["branches"]) == int(rollbacks["value"][1]) > 0
    [skips] = scene.prometheus.query('guard_actions_total{action="skip"}')
    assert [each["actions"] for each in report["incidents"]].count(["skip"]) == int(skips["value"][1]) > 0


@pytest.mark.slow
def test_the_rules_pass_their_cases():
    run(tool("promtool"), "check", "config", ROOT / "deploy/prometheus/prometheus.yaml")
    assert (
        "SUCCESS"
        in run(tool("promtool"), "test", "rules", ROOT / "deploy/prometheus/alerts.test.yaml").stdout
    )


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_an_alert_has_a_runbook_entry_and_a_case_in_which_it_fires(rule):
    page, anchor = rule["annotations"]["runbook_url"].split("#")
    assert anchor == rule["alert"].lower()
    assert f"\n## {rule['alert']}\n" in (ROOT / page).read_text()
    cases = yaml.safe_load((ROOT / "deploy/prometheus/alerts.test.yaml").read_text())["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    assert any(check["alertname"] == rule["alert"] and check.get("exp_alerts") for check in checks)


def test_the_dashboards_are_what_their_source_builds(tmp_path):
    run(sys.executable, ROOT / "deploy/grafana/build_dashboards.py", tmp_path)
    built = {path.name: path.read_text() for path in tmp_path.iterdir()}
    kept = {path.name: path.read_text() for path in (CHART / "files/dashboards").iterdir()}
    assert kept == built, "run python deploy/grafana/build_dashboards.py"
