"""The metrics and the webhook."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from guard.coordinator.embedded import EmbeddedCoordinator
from guard.coordinator.metrics import Metrics
from guard.coordinator.webhook import Webhook
from guard.errors import UsageError
from guard.records import Action, Outcome, Overrides
from tests.support.coordinators import (
    checkpoint,
    divergence,
    eventually,
    incident,
    pulse,
    step_report,
    worker,
)


def scrape(address):
    with urlopen(f"http://{address}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    return {
        (sample.name, *(value for name, value in sample.labels.items() if name != "run")): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_tell_the_state_of_a_run(connect, tmp_path):
    with EmbeddedCoordinator(tmp_path, metrics="127.0.0.1:0") as coordinator:
        address, link = coordinator.metrics_address, connect(coordinator.address, {"precision": "bf16"})
        before = eventually(lambda: (page := scrape(address))["guard_agents_live",] and page)
        assert before["guard_incidents_total", "divergence"] == 0 and ("guard_loss",) not in before
        link.report(step_report(7, loss=2.5, grad_norm=3.0, lr=0.01, loss_scale=1024.0, sparsity=0.25))
        link.report(checkpoint(5, "healthy", time=1000.0, seconds=2.0, size=64))
        directive = link.decide(divergence(), Overrides(), 30)
        link.report(directive.incident)
        link.close(Outcome.HALTED)
        expected = {
            ("guard_run_state", "halted"): 1,
            ("guard_run_state", "running"): 0,
            ("guard_step",): 7,
            ("guard_steps_total",): 1,
            ("guard_loss",): 2.5,
            ("guard_gradient_norm",): 3,
            ("guard_learning_rate",): 0.01,
            ("guard_learning_rate_factor",): 0.5,
            ("guard_loss_scale",): 1024,
            ("guard_sparsity_ratio",): 0.25,
            ("guard_precision_info", "bf16"): 1,
            ("guard_incidents_total", "divergence"): 1,
            ("guard_actions_total", "rollback"): 1,
            ("guard_checkpoints", "healthy"): 1,
            ("guard_healthy_checkpoint_timestamp_seconds",): 1000,
            ("guard_checkpoint_duration_seconds",): 2,
            ("guard_overhead_seconds_total",): 0.001,
            ("guard_useful_time_ratio",): 1,
            ("guard_agents_live",): 0,
            ("guard_rpc_requests_total", "OK", "Decide"): 1,
            ("guard_journal_writable",): 1,
        }
        after = scrape(address)
        assert {key: after.get(key) for key in expected} == expected
        with urlopen(f"http://{address}/healthz") as page:
            assert page.read() == b"ok\n"


def test_the_number_of_series_does_not_grow_with_ranks_and_the_manual_lists_them(bench):
    metrics = Metrics(bench.core, lambda: True, lambda: 0)
    bench.register(worker(world_size=4096))
    series = sum(len(family.samples) for family in metrics.collect())
    for rank in range(4096):
        bench.sync(worker(rank=rank, world_size=4096), pulse=pulse(), incidents=[incident(rank=rank)])
    assert sum(len(family.samples) for family in metrics.collect()) == series
    manual = (Path(__file__).parents[2] / "docs/reference/metrics.md").read_text()
    assert [family.name for family in metrics.collect() if f"`{family.name}" not in manual] == []


def test_a_job_is_not_stopped_by_a_taken_port_or_a_bad_webhook(connect, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("GUARD_WEBHOOK", "secret")
    with (
        EmbeddedCoordinator(tmp_path / "a", metrics="127.0.0.1:0") as first,
        EmbeddedCoordinator(tmp_path / "b", metrics=first.metrics_address) as second,
    ):
        connect(second.address).close(Outcome.FINISHED)
    assert "cannot serve metrics" in caplog.text and "GUARD_WEBHOOK" in caplog.text
    assert "secret" not in caplog.text


@pytest.fixture
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.texts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            server.may_answer.wait()
            self.send_response(server.codes.pop(0) if server.codes else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.texts, server.codes, server.may_answer = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/hooks/secret"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def test_a_stalled_webhook_holds_no_decision_up_and_the_halt_still_leads(
    connect, receiver, tmp_path, monkeypatch
):
    monkeypatch.setenv("GUARD_WEBHOOK", receiver.url)
    with EmbeddedCoordinator(tmp_path) as coordinator:
        link = connect(coordinator.address, {"mode": "halt"})
        link.report(incident(3, message="<!channel> & co", actions=(Action.SKIP,)))
        eventually(lambda: receiver.texts)
        for step in range(50):
            link.report(incident(step))
        link.report(link.decide(divergence(), Overrides(), 30).incident)
        link.close(Outcome.HALTED)
        receiver.may_answer.set()
    first, burst = receiver.texts
    assert first == "gpt [skip] step 3: &lt;!channel&gt; &amp; co"
    assert burst.startswith("gpt [rollback, halt] step 100") and "and 41 more" in burst


def test_a_webhook_is_tried_again_unless_it_refuses_and_its_url_is_never_logged(receiver, caplog):
    receiver.codes += [503, 404]
    receiver.may_answer.set()
    webhook = Webhook(receiver.url)
    webhook.notify("gpt", incident())
    eventually(lambda: webhook.failures)
    webhook.close()
    assert len(receiver.texts) == 2 and "HTTP 404" in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize("url", ["hooks.example/x", "ftp://host/x", "https://", "http://["])
def test_a_webhook_must_be_a_web_address(url):
    with pytest.raises(UsageError, match="GUARD_WEBHOOK"):
        Webhook(url)
