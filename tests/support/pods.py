"""Plays the kubelet and KubeRay: runs the pods that the chart renders as processes on loopback.

What KubeRay adds follows its 1.7: controllers/ray/common/{pod,job}.go and utils/validation.go.
"""

import base64
import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.coordinators import free_address
from tests.support.deployment import (
    ROOT,
    fetch,
    missing,
    only,
    patiently,
    ray_templates,
    rendered,
    run,
    running,
)
from tests.support.launching import STAY_ON_LOOPBACK

RAY = ROOT / ".tools/ray-default"
# On a busy machine, idle workers slow the start and niced ones starve.
LEAN_RAY = {
    f"RAY_{name}": "0"
    for name in ("enable_worker_prestart", "prestart_worker_first_driver", "worker_niceness")
}
# The setting that keeps Ray on loopback also has `ray start` refuse a second node. This `ray` starts one.
RAY_PROGRAM = f"""#!{sys.executable}
from types import SimpleNamespace
from ray.scripts import scripts
scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | dict(ENABLE_RAY_CLUSTER=True))
scripts.main()
"""


def free_port():
    return free_address().split(":")[1]


class Pod:
    """Mount paths move under the release's folder, and the coordinator's ports to free ones."""

    def __init__(self, release, name, template, added_env):
        [self.container] = template["spec"]["containers"]
        self._release, self._grace = release, template["spec"].get("terminationGracePeriodSeconds", 30)
        self.home = release.folder / name
        self.home.mkdir()
        # Without this file Ray asks cloud metadata addresses where it runs.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        mounts = {mount["name"]: mount["mountPath"] for mount in self.container.get("volumeMounts", ())}
        self._paths = {path: f"{release.folder}/mounts{path}" for path in mounts.values()}
        for volume in template["spec"].get("volumes", ()):
            folder = Path(self._paths[mounts[volume["name"]]])
            if not folder.exists():
                folder.mkdir(parents=True)
                for file, text in self._files(volume).items():
                    (folder / file).write_text(self.local(text))
        self.env = {
            "HOME": str(self.home),
            "PATH": f"{release.folder}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
            **added_env,
            **{variable["name"]: self._value(variable) for variable in self.container.get("env", ())},
        }

    def local(self, text):
        if self._paths:
            text = re.sub("|".join(self._paths), lambda path: self._paths[path[0]], text)
        return re.sub(r"[\w.-]+:(7450|9450)\b", lambda found: self._release.addresses[int(found[1])], text)

    def start(self, *command, probe=None):
        self.log = self.home.with_suffix(".log")
        stack = self._release.stack
        self.process = stack.enter_context(running(*command, env=self.env, cwd=self.home, log=self.log))
        stack.callback(self._kill)
        if probe:
            patiently(lambda: fetch(probe), self.process)
        return self

    def exec(self, *command, **options):
        return run(*command, env=self.env, cwd=self.home, **options)

    def delete(self):
        """The preStop hook, SIGTERM, and the first process's exit code."""
        if hook := self.container.get("lifecycle", {}).get("preStop"):
            self.exec(*hook["exec"]["command"])
        processes = self._processes()
        self.process.terminate()
        try:
            return self.process.wait(self._grace)
        except subprocess.TimeoutExpired:  # the kubelet kills what outlasts the grace period
            return -signal.SIGKILL
        finally:
            self._kill(processes)

    def _processes(self):
        if self.process.poll() is not None:
            return []
        first = psutil.Process(self.process.pid)
        return [first, *first.children(recursive=True)]

    def _kill(self, processes=()):
        for process in processes or self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _files(self, volume):
        if "configMap" in volume:
            return only("ConfigMap", self._release.objects, volume["configMap"]["name"])["data"]
        return self._secret(volume["secret"]["secretName"]) if "secret" in volume else {}

    def _secret(self, name):
        data = only("Secret", self._release.objects, name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _value(self, variable):
        if "value" in variable:
            return self.local(variable["value"])
        reference = variable["valueFrom"]["secretKeyRef"]
        return self._secret(reference["name"])[reference["key"]]


class Release(contextlib.AbstractContextManager):
    """One `helm install`. Each method starts a pod, and returns it once its readiness probe passes."""

    def __init__(self, values, folder):
        if not RAY.exists():
            missing("Ray's job server is not installed: run make .venv/.ray-default")
        self.objects, self.folder, self.stack = rendered(values), folder, contextlib.ExitStack()
        self.addresses = {7450: free_address(), 9450: free_address()}
        (folder / "bin").mkdir()
        (folder / "bin/ray").touch(mode=0o755)
        (folder / "bin/ray").write_text(RAY_PROGRAM)
        self._job = only("RayJob", self.objects)
        self._cluster = self._job["spec"]["rayClusterSpec"]
        self._gcs_port, self._dashboard_port = free_port(), free_port()
        self.dashboard = f"http://127.0.0.1:{self._dashboard_port}"
        self._ray_env = STAY_ON_LOOPBACK | LEAN_RAY
        self._ray_env |= {
            "PYTHONPATH": str(RAY),
            # Short, for the paths of Ray's sockets.
            "RAY_TMPDIR": self.stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")),
        }
        if self._cluster.get("authOptions", {}).get("mode") == "token":
            assert tuple(map(int, self._cluster["rayVersion"].split("."))) >= (2, 52), "KubeRay refuses it"
            self._ray_env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}

    def __exit__(self, *_):
        self.stack.close()

    def coordinator(self):
        pod = Pod(self, "coordinator", only("StatefulSet", self.objects)["spec"]["template"], {})
        container, probe = pod.container, pod.container["readinessProbe"]["httpGet"]
        [port] = (each["containerPort"] for each in container["ports"] if each["name"] == probe["port"])
        command = map(pod.local, container["command"] + container["args"])
        return pod.start(*command, probe=f"http://{self.addresses[port]}{probe['path']}")

    def head(self):
        ports = (f"--port={self._gcs_port}", f"--dashboard-port={self._dashboard_port}")
        flags = ("--head", "--dashboard-host=127.0.0.1", f"--ray-client-server-port={free_port()}", *ports)
        return self._ray_node("head", self._cluster["headGroupSpec"], flags)

    def worker(self, name="worker"):
        [group] = self._cluster["workerGroupSpecs"]
        return self._ray_node(name, group, [f"--address=127.0.0.1:{self._gcs_port}"])

    def submitter(self):
        patiently(lambda: "success" in fetch(f"{self.dashboard}/api/gcs_healthz"))
        script = (
            f"ray job submit --address {self.dashboard} --no-wait --submission-id job"
            f" -- {self._job['spec']['entrypoint']} ; ray job logs --address {self.dashboard} --follow job"
        )
        script = script.replace("/etc/guard/job", f"{self.folder}/mounts/etc/guard/job")
        pod = Pod(self, "submitter", ray_templates(self._job)[0], self._ray_env)
        return pod.start("bash", "-ce", "--", script)

    def _ray_node(self, name, group, flags):
        identity = {
            "RAY_ADDRESS": f"127.0.0.1:{self._gcs_port}",
            "RAY_CLOUD_INSTANCE_ID": f"{self.folder}/{name}",
        }
        pod, agent_port = Pod(self, name, group["template"], self._ray_env | identity), free_port()
        # Pods have a network each. These nodes share one, and so cannot take the default ports.
        parameters = group["rayStartParams"] | {"min-worker-port": 0, "max-worker-port": 0}
        parameters |= {"metrics-export-port": free_port(), "dashboard-agent-listen-port": agent_port}
        start = ["ray start --block", *flags, *(f"--{key}={value}" for key, value in parameters.items())]
        script = f"ulimit -n $(ulimit -Hn); {' '.join(start)}"
        return pod.start("bash", "-c", "--", script, probe=f"http://127.0.0.1:{agent_port}/api/healthz")
