"""Runs `guard run` as a user would, and Ray clusters that stay on loopback."""

import contextlib
import json
import os
import queue
import shutil
import subprocess
import sys
import threading
import time
from unittest import mock

import psutil
import pytest

STAY_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_UNSHARE = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]


class Launch:
    """A launcher process. `output` has its stdout and stderr as far as they were read."""

    def __init__(self, command, cwd, **variables):
        self.output = ""
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env={name: value for name, value in (os.environ | variables).items() if value is not None},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._lines = queue.Queue()
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(self.output)

    def await_line(self, text):
        while (line := self._next_line()) is not None:
            if text in line:
                return line
        raise AssertionError(f"the launcher ended without saying {text!r}")

    def finish(self):
        while self._next_line() is not None:
            pass
        return self.process.wait()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def _next_line(self):
        line = self._lines.get(timeout=200)
        self.output += line or ""
        return line

    def _read(self):
        with self.process.stdout:
            for line in self.process.stdout:
                self._lines.put(line)
        self._lines.put(None)


def guard_run(*arguments, cwd, **variables):
    return Launch([sys.executable, "-m", "guard", "run", *arguments], cwd, **variables)


def without_a_network(command, cwd, **variables):
    """Launch with loopback alone, so that what dials or listens beyond it reaches nobody."""
    has_tools = shutil.which("unshare") and shutil.which("ip")
    if not has_tools or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs ip, unshare and network namespaces")
    (cwd / "hosts").write_text("127.0.0.1 localhost\n::1 localhost ip6-localhost\n")  # Debian's
    set_up = 'ip link set lo up; mount --bind hosts /etc/hosts; exec "$@"'
    return Launch([*_UNSHARE, "sh", "-ec", set_up, "sh", *command], cwd, **variables)


def assert_all_end(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while (alive := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert processes
    assert not alive


@contextlib.contextmanager
def ray_cluster():
    """A head with no CPUs. Its API server, which would ask cloud metadata addresses, is left out."""
    from ray.cluster_utils import Cluster

    # No idle workers, and none that a busy machine starves into looking hung.
    lean = {
        f"RAY_{name}": "0"
        for name in ("enable_worker_prestart", "prestart_worker_first_driver", "worker_niceness")
    }
    with (
        mock.patch.dict(os.environ, STAY_ON_LOOPBACK | lean),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
        try:
            yield cluster
        finally:
            cluster.shutdown()


def node_of(cluster, process):
    ancestors = {parent.pid for parent in process.parents()}
    return next(
        node for node in cluster.worker_nodes if node.all_processes["raylet"][0].process.pid in ancestors
    )


def incidents_of(folder, name="job"):
    command = [sys.executable, "-m", "guard", "incidents", "--dir", folder, "--name", name, "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
