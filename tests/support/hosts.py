"""Hosts made of Linux namespaces, on a switch that leads nowhere else. It needs root."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.launching import Launch

ADDRESSES = {"a": "192.0.2.1", "b": "192.0.2.2", "c": "192.0.2.3"}

_PROJECT = str(Path(__file__).parents[2])
_RAY_TOKEN = secrets.token_hex(32)
_BOOT = """
hostname "$1"
mount -t tmpfs -o size=64m shm /dev/shm
mount --bind "$2/tmp" /var/tmp
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/nsswitch.conf" /etc/nsswitch.conf
ip link set lo up
echo up
while :; do sleep 3600 & wait; done
"""
"""It stays as the host's first process, which reaps orphans, and whose end is that of all the others."""


class Host:
    """Has its own network, name, processes, temporary folder and 64 MB of shared memory."""

    def __init__(self, name, switch, folder):
        self.name = name
        self.address = ADDRESSES[name]
        self._switch = switch
        self._folder = folder
        self._boots = 0
        self._unshare = None
        self.power_on()

    def power_on(self):
        """Boot with an empty temporary folder."""
        self._boots += 1
        self._port = f"{self.name}{self._boots}"
        self._disk = self._folder / self._port
        (self._disk / "tmp").mkdir(parents=True)
        names = "".join(f"{address} {name}\n::ffff:{address} {name}\n" for name, address in ADDRESSES.items())
        (self._disk / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (self._disk / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        (self._disk / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud this is
        spaces = ["--net", "--uts", "--ipc", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._unshare = _started(["unshare", *spaces, "bash", "-ec", _BOOT, "boot", self.name, self._disk])
        (self._init,) = psutil.Process(self._unshare.pid).children()
        _ip(self._switch, f"link add {self._port} type veth peer name eth0 netns {self._init.pid}")
        _ip(self._switch, f"link set {self._port} up")
        _ip(self._init.pid, f"link set eth0 address 02:00:00:00:00:0{self.name} up")
        _ip(self._init.pid, f"address add {self.address}/24 dev eth0")
        self.reconnect()

    def partition(self):
        """Drop all packets from and to this host. Its link stays up, and it still reaches the storage."""
        _ip(self._switch, f"link set {self._port} nomaster")

    def reconnect(self):
        _ip(self._switch, f"link set {self._port} master switch")

    def cut_power(self):
        """End all processes of this host at once, so that none of their connections is seen to close."""
        if self._unshare is None:
            return
        self.partition()
        self._init.kill()
        self._unshare.communicate()
        self._unshare = None

    def launch(self, command, cwd):
        """Start a command here. `cwd` is on the storage that all hosts share."""
        return Launch(
            ["nsenter", "--target", self._init.pid, "--all", f"--wdns={cwd}", *command],
            cwd,
            HOME=str(self._disk),
            PYTHONPATH=os.pathsep.join(filter(None, [_PROJECT, os.environ.get("PYTHONPATH")])),
            TMPDIR="/var/tmp",
            GLOO_SOCKET_IFNAME=None,
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=_RAY_TOKEN,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=None,
            RAY_USAGE_STATS_ENABLED="0",
            no_proxy=",".join(ADDRESSES.values()),
        )


@contextlib.contextmanager
def three_hosts(folder):
    """Yield the hosts a, b and c."""
    has_tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    if os.geteuid() or not has_tools or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs root, ip, nsenter, unshare and network namespaces")
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(_started(["unshare", "--net", "sh", "-c", "echo up; exec sleep inf"]))
        stack.callback(switch.kill)
        _ip(switch.pid, "link add switch up type bridge")
        hosts = []
        for name in ADDRESSES:
            hosts.append(Host(name, switch.pid, folder))
            stack.callback(hosts[-1].cut_power)
        yield hosts


@contextlib.contextmanager
def busy_cpus(seconds):
    """Keep every core busy with other work, for at most that long."""
    spin = f"import time\nend = time.monotonic() + {seconds}\nwhile time.monotonic() < end: pass"
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", spin]))
            stack.callback(spinner.kill)
        yield


def terminate(launch):
    """Send SIGTERM to what `Host.launch` has started, unless that has ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for command in psutil.Process(launch.process.pid).children():  # nsenter passes no signal on
            command.terminate()


def _started(command):
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert process.stdout.readline() == b"up\n"
    return process


def _ip(pid, arguments):
    subprocess.run(["nsenter", "--target", str(pid), "--net", "ip", *arguments.split()], check=True)
