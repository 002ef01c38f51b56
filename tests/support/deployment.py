"""The real programs that deployments are tested with: Helm, a Kubernetes API server and Prometheus."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from tests.support.coordinators import free_address

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/training-guard"
GUARD = (sys.executable, "-m", "guard")


def missing(reason):
    """Skips the test, except in CI, where a skip would pass unseen."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def tool(name):
    path = shutil.which(name, path=ROOT / ".tools/bin") or shutil.which(name)
    return path or missing(f"{name} is not installed: run .ci/tools")


def crd_folder():
    folder = os.environ.get("GUARD_TEST_CRDS")
    if not (folder and any(Path(folder).glob("*.yaml"))):
        missing("set GUARD_TEST_CRDS to a folder with KubeRay's and prometheus-operator's CRDs")
    return folder


def run(*command, input=None, env=None, check=True, cwd=None, seconds=240):
    done = subprocess.run(
        list(map(str, command)),
        input=input,
        env=os.environ | (env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=seconds,
    )
    assert not (check and done.returncode), f"{command} exited {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


@contextlib.contextmanager
def running(*command, log, env=None, cwd=None):
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, env=os.environ | (env or {}), cwd=cwd
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(f"the end of {log.name}:\n{log.read_text()[-2000:]}")


def patiently(condition, process=None, seconds=120):
    """The condition's first true result. A refused connection counts as false while `process` lives."""
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(OSError):
            if result := condition():
                return result
        assert process is None or process.poll() is None, f"{process.args} exited {process.returncode}"
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.2)


def fetch(url):
    with build_opener(ProxyHandler({})).open(url, timeout=20) as response:
        return response.read().decode()


def helm(*arguments, values=None, **options):
    given = () if values is None else ("--values", "-")
    return run(tool("helm"), *arguments, *given, input=json.dumps(values), **options)


def rendered(values, release="team", namespace="ml"):
    text = helm("template", release, CHART, "--namespace", namespace, values=values).stdout
    return [each for each in yaml.safe_load_all(text) if each]


def only(kind, objects, suffix=""):
    [found] = (each for each in objects if each["kind"] == kind and each["metadata"]["name"].endswith(suffix))
    return found


def ray_templates(ray_job):
    """The pod templates of the submitter, the head and the workers."""
    cluster = ray_job["spec"]["rayClusterSpec"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    return [ray_job["spec"]["submitterPodTemplate"], *(group["template"] for group in groups)]


class Cluster:
    """An API server with no nodes: it validates, admits and stores, and runs nothing."""

    def __init__(self, folder):
        self._env = {"KUBECONFIG": str(folder / "kubeconfig"), "KUBECACHEDIR": str(folder / "cache")}

    def kubectl(self, *arguments, **options):
        return run(tool("kubectl"), *arguments, env=self._env, **options)

    def helm(self, *arguments, **options):
        return helm(*arguments, env=self._env, **options)

    def objects(self, namespace, kinds):
        return json.loads(self.kubectl("get", kinds, "-n", namespace, "-o", "json").stdout)["items"]

    def restricted_namespace(self, name):
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        objects = [
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}},
            {
                "apiVersion": "v1",
                "kind": "ServiceAccount",
                "metadata": {"name": "default", "namespace": name},
            },
        ]
        self.kubectl("create", "-f", "-", input=yaml.safe_dump_all(objects))
        return name

    def dry_run(self, namespace, objects, check=True):
        """Helm itself exits 0 on Pod Security warnings."""
        strictly = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
        text = yaml.safe_dump_all(objects)
        return self.kubectl("apply", "-n", namespace, *strictly, "-f", "-", input=text, check=check)

    def admitted(self, namespace, objects):
        """The objects as they would be stored, with the server's defaults."""
        create = ("create", "-n", namespace, "--dry-run=server", "--validate=strict", "-o", "json", "-f", "-")
        return [json.loads(self.kubectl(*create, input=json.dumps(each)).stdout) for each in objects]


@contextlib.contextmanager
def api_server(folder):
    store, peers, address = f"http://{free_address()}", f"http://{free_address()}", free_address()
    key, token = folder / "accounts.key", os.urandom(16).hex()
    run(tool("openssl"), "genrsa", "-out", key, 2048)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    server = {"server": f"https://{address}", "certificate-authority": str(folder / "certs/apiserver.crt")}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").touch(mode=0o600)
    (folder / "kubeconfig").write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
    etcd = (
        *(tool("etcd"), f"--data-dir={folder}/etcd", "--unsafe-no-fsync"),
        *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
        *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
        f"--initial-cluster=default={peers}",
    )
    api = (
        *(tool("kube-apiserver"), f"--etcd-servers={store}", f"--cert-dir={folder}/certs"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *(f"--secure-port={address.split(':')[1]}", "--service-cluster-ip-range=10.0.0.0/24"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        *(f"--service-account-issuer=https://{address}", f"--token-auth-file={folder}/tokens.csv"),
        "--authorization-mode=RBAC",
    )
    cluster = Cluster(folder)
    with running(*etcd, log=folder / "etcd.log"), running(*api, log=folder / "api.log") as process:
        patiently(lambda: cluster.kubectl("get", "--raw", "/readyz", check=False).returncode == 0, process)
        yield cluster


class Prometheus:
    def __init__(self, address):
        self._address = address

    def ask(self, path, **parameters):
        return json.loads(fetch(f"http://{self._address}/api/v1/{path}?{urlencode(parameters)}"))["data"]

    def query(self, expr):
        return self.ask("query", query=expr)["result"]


@contextlib.contextmanager
def prometheus(folder, target):
    """With deploy/'s own config and rules, but for the target's address and quicker intervals."""
    source = ROOT / "deploy/prometheus"
    config = yaml.safe_load((source / "prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
    config["rule_files"] = [str(source / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = free_address()
    flags = (f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/series")
    with running(
        tool("prometheus"), *flags, f"--web.listen-address={address}", log=folder / "prometheus.log"
    ) as process:
        server = Prometheus(address)
        patiently(lambda: server.query("up == 1"), process)
        yield server
