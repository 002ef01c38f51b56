"""The job that the chart renders, run from its submitter to its last step."""

import base64
import json
import os
import re
from pathlib import Path
from urllib.error import HTTPError

import pytest

from tests.support.deployment import (
    ROOT,
    fetch,
    only,
    patiently,
    prometheus,
    ray_templates,
    rendered,
    run,
    tool,
)
from tests.support.lost_gpu import STARTUP
from tests.support.pods import RAY, Release

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

NAME = "gpt lr=3e-4"
JOB = {"enabled": True, "name": NAME, "workers": {"ranksPerPod": 2, "gpusPerRank": 0}}
FINE_TUNING = {
    "tls": {"enabled": True},
    "job": {
        **JOB,
        "source": (ROOT / "tests/support/fine_tuning_job.py").read_text(),
        "args": ["--name", 'it\'s $HOME; `id` "quoted"', "", 1000000, 0.5],
        "config": {"checkpoint": {"every": 5, "keep": 10}},
        "env": [{"name": "HF_HOME", "value": os.getenv("HF_HOME", f"{Path.home()}/.cache/huggingface")}],
    },
}
ENDLESS = """
import time, torch, guard

model = guard.prepare(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

def train_step(batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss

for step in guard.watch(model, optimizer).train(train_step, [torch.ones(8, 4)] * 100, steps=10**6):
    if torch.distributed.get_rank() == 0:
        print("trained", step.index)
    time.sleep(0.1)
"""


def report_of(coordinator):
    return json.loads(coordinator.exec("guard", "report", "--name", NAME, "--json").stdout)


def newest_checkpoint(report):
    return max(each["step"] for each in report["checkpoints"])


def test_the_job_fine_tunes_distilgpt2_through_a_bad_batch_and_a_killed_worker(tmp_path):
    with Release(FINE_TUNING, tmp_path) as release:
        coordinator, head, _ = release.coordinator(), release.head(), release.worker()
        submitter = release.submitter()
        assert submitter.process.wait() == 0
        log, report = submitter.log.read_text(), report_of(coordinator)
        with prometheus(tmp_path, release.addresses[9450]) as server:
            counted = server.query(f'guard_incidents_total{{run="{NAME}"}} > 0')
            counted += server.query(f'guard_actions_total{{run="{NAME}"}} > 0')
        with pytest.raises(HTTPError, match="401"):
            fetch(f"{release.dashboard}/api/jobs/")
        as_an_agent = head.exec("guard", "stop", "--name", NAME, check=False)
        assert coordinator.delete() == 0

    assert "Job 'job' succeeded" in log
    assert log.count(f"arguments {json.dumps(list(map(str, FINE_TUNING['job']['args'])))}") == 4
    losses = {when: float(loss) for when, loss in re.findall(r"held-out loss (\w+): (\S+)", log)}
    assert losses["after"] < losses["before"] - 0.2
    assert (report["state"], report["last_step"]["step"]) == ("finished", 9)
    skip, restart = (each for each in report["incidents"] if each["actions"])
    assert (skip["step"], skip["rank"], skip["actions"]) == (3, 1, ["skip"])
    assert (restart["kind"], restart["rank"], restart["actions"]) == ("worker_lost", 1, ["restart"])
    counts = {each["metric"].get("kind") or each["metric"]["action"]: each["value"][1] for each in counted}
    assert dict.fromkeys([skip["kind"], "skip", "worker_lost", "restart"], "1").items() <= counts.items()
    assert 5 in {checkpoint["step"] for checkpoint in report["checkpoints"]}
    assert (tmp_path / "mounts/mnt/guard/runs" / NAME / "run.json").exists()
    assert (tmp_path / "mounts/var/lib/guard/journal.sqlite").exists()
    assert as_an_agent.returncode != 0
    assert "token" in as_an_agent.stderr


@pytest.mark.extra
def test_deleting_the_worker_pod_and_then_the_head_loses_no_step(tmp_path):
    def trained():
        output = submitter.log.read_text().partition("last available logs")[0]  # which Ray prints again
        return [int(index) for index in re.findall(r"trained (\d+)", output)]

    with Release({"job": JOB | {"source": ENDLESS}}, tmp_path) as release:
        coordinator, head, worker = release.coordinator(), release.head(), release.worker()
        submitter = release.submitter()
        patiently(trained, submitter.process, seconds=300)
        worker.delete()
        assert "did not finish draining" not in worker.log.read_text()
        saved = newest_checkpoint(report_of(coordinator))
        release.worker("replacement")
        patiently(lambda: trained()[-1] > saved, submitter.process, seconds=300)
        head.delete()
        report = report_of(coordinator)

    assert trained() == list(range(len(trained())))
    assert report["state"] == "preempted"
    assert newest_checkpoint(report) == report["last_step"]["step"] + 1
    kinds = [each["kind"] for each in report["incidents"]]
    assert (kinds.count("preempted"), kinds.count("worker_lost")) == (2, 0)


@pytest.mark.extra
def test_a_pod_whose_gpu_is_lost_ends_and_the_job_goes_on_in_its_replacement(tmp_path):
    path = os.pathsep.join(map(str, (STARTUP, RAY, ROOT, ROOT / "agents")))
    variables = {"PYTHONPATH": path, "LOST_GPU_ON": f"{tmp_path}/bad"}
    job = JOB | {
        "source": (ROOT / "tests/support/lost_gpu/job.py").read_text(),
        "workers": {"gpusPerRank": 1},
        "env": [{"name": name, "value": value} for name, value in variables.items()],
    }
    with Release({"job": job}, tmp_path) as release:
        coordinator, _, bad = release.coordinator(), release.head(), release.worker("bad")
        submitter = release.submitter()
        patiently(lambda: bad.process.poll() is not None, submitter.process, seconds=300)
        release.worker("replacement")
        assert submitter.process.wait() == 0
        report = report_of(coordinator)

    assert "did not finish draining" not in bad.log.read_text()
    assert report["state"] == "finished"
    [lost] = (incident for incident in report["incidents"] if incident["actions"])
    assert (lost["kind"], lost["actions"]) == ("worker_lost", ["restart"]) and lost["host"]
    assert f"finished on {tmp_path}/replacement" in submitter.log.read_text()


def test_the_generated_certificate_names_the_address_that_jobs_are_given(tmp_path):
    objects = rendered(FINE_TUNING)
    for name, content in only("Secret", objects, "-tls")["data"].items():
        (tmp_path / name).write_bytes(base64.b64decode(content))
    variables = ray_templates(only("RayJob", objects))[2]["spec"]["containers"][0]["env"]
    [host] = (each["value"].split(":")[0] for each in variables if each["name"] == "GUARD_ADDRESS")
    assert host == f"{only('Service', objects)['metadata']['name']}.ml.svc"
    run(tool("openssl"), "verify", "-CAfile", "ca.crt", "-verify_hostname", host, "tls.crt", cwd=tmp_path)
