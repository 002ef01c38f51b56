"""Runs the commands, environment and files that the chart renders as processes on this machine."""

import base64
import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.coordinators import free_address
from tests.support.deployment import fetch, only, patiently, ray_templates, rendered, run, running, tool
from tests.support.launching import STAY_ON_LOOPBACK, ray_cluster

pytestmark = pytest.mark.slow

SCRIPT = """
import json, sys, torch, guard

print("arguments", json.dumps(sys.argv[1:]))
model = guard.prepare(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = [torch.randn(8, 4) for _ in range(30)]
batches[12][0, 0] = float("nan")

def train_step(batch):
    optimizer.zero_grad()
    loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
    return loss

for step in guard.watch(model, optimizer).train(train_step, batches, epochs=1):
    pass
"""
NAME = "gpt lr=3e-4"
VALUES = {
    "tls": {"enabled": True},
    "job": {
        "enabled": True,
        "name": NAME,
        "source": SCRIPT,
        "args": ["--name", 'it\'s $HOME; `id` "quoted"', "", 1000000, 0.5],
        "config": {"checkpoint": {"every": 7, "keep": 10}},
        "workers": {"pods": 2, "gpusPerRank": 0},
    },
}


class LocalPod:
    """Does a kubelet's part. Mount paths move under `root`, and the two ports to free ones on loopback."""

    def __init__(self, template, objects, root, addresses):
        [self.container] = template["spec"]["containers"]
        self._objects, self._addresses = objects, addresses
        mounts = {mount["name"]: mount["mountPath"] for mount in self.container["volumeMounts"]}
        self._paths = {path: f"{root}{path}" for path in mounts.values()}
        for folder in self._paths.values():
            Path(folder).mkdir(parents=True)
        for volume in template["spec"]["volumes"]:
            for name, text in self._files(volume).items():
                Path(self._paths[mounts[volume["name"]]], name).write_text(self.local(text))
        self.env = {variable["name"]: self._value(variable) for variable in self.container["env"]}
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def local(self, text):
        text = re.sub("|".join(self._paths), lambda path: self._paths[path[0]], text)
        return re.sub(r"[\w.-]+:(7450|9450)\b", lambda address: self._addresses[int(address[1])], text)

    def _files(self, volume):
        if "configMap" in volume:
            return only("ConfigMap", self._objects, volume["configMap"]["name"])["data"]
        return self._secret(volume["secret"]["secretName"]) if "secret" in volume else {}

    def _secret(self, name):
        data = only("Secret", self._objects, name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _value(self, variable):
        if "value" in variable:
            return self.local(variable["value"])
        reference = variable["valueFrom"]["secretKeyRef"]
        return self._secret(reference["name"])[reference["key"]]


def test_the_rendered_job_trains_against_the_rendered_coordinator(tmp_path):
    objects, addresses = rendered(VALUES), {7450: free_address(), 9450: free_address()}
    job, stateful = only("RayJob", objects), only("StatefulSet", objects)
    coordinator = LocalPod(stateful["spec"]["template"], objects, tmp_path / "coordinator", addresses)
    head = LocalPod(ray_templates(job)[1], objects, tmp_path / "job", addresses)
    [group] = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    container = coordinator.container
    serve = map(coordinator.local, container["command"] + container["args"])
    probe = container["readinessProbe"]["httpGet"]
    [port] = (each["containerPort"] for each in container["ports"] if each["name"] == probe["port"])

    with running(*serve, env=coordinator.env, log=tmp_path / "serve.log") as server, ray_cluster() as ray:
        patiently(lambda: fetch(f"http://{addresses[port]}{probe['path']}"), server)
        for _ in range(group["replicas"]):
            ray.add_node(num_cpus=int(group["rayStartParams"]["num-cpus"]))
        env = head.env | STAY_ON_LOOPBACK | {"RAY_ADDRESS": ray.address}  # as Ray's job server sets it
        trained = run("sh", "-c", head.local(job["spec"]["entrypoint"]), env=env, cwd=tmp_path)
        report = json.loads(run("guard", "report", "--name", NAME, "--json", env=coordinator.env).stdout)
        as_an_agent = run("guard", "stop", "--name", NAME, env=head.env, check=False)
        server.terminate()
        assert server.wait() == 0

    assert trained.stdout.count(f"arguments {json.dumps(list(map(str, VALUES['job']['args'])))}") == 2
    assert (report["state"], report["last_step"]["step"]) == ("finished", 29)
    assert [(each["step"], each["actions"]) for each in report["incidents"] if each["actions"]] == [
        (12, ["skip"])
    ]
    assert 7 in {checkpoint["step"] for checkpoint in report["checkpoints"]}
    assert (tmp_path / "job/mnt/guard/runs" / NAME / "run.json").exists()
    assert (tmp_path / "coordinator/var/lib/guard/journal.sqlite").exists()
    assert as_an_agent.returncode != 0
    assert "token" in as_an_agent.stderr


def test_the_generated_certificate_names_the_address_that_jobs_are_given(tmp_path):
    objects = rendered(VALUES)
    for name, content in only("Secret", objects, "-tls")["data"].items():
        (tmp_path / name).write_bytes(base64.b64decode(content))
    variables = ray_templates(only("RayJob", objects))[2]["spec"]["containers"][0]["env"]
    [host] = (each["value"].split(":")[0] for each in variables if each["name"] == "GUARD_ADDRESS")
    assert host == f"{only('Service', objects)['metadata']['name']}.ml.svc"
    run(tool("openssl"), "verify", "-CAfile", "ca.crt", "-verify_hostname", host, "tls.crt", cwd=tmp_path)
