"""The private Ray, torch's store and gloo stay on loopback by themselves."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.launching import Launch

UNSHARE = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
SCRIPT = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""


def can_trace_without_a_network():
    tools = all(map(shutil.which, ["unshare", "strace", "ip"]))
    return tools and subprocess.run([*UNSHARE, "strace", "true"], capture_output=True).returncode == 0


@pytest.mark.slow
@pytest.mark.skipif(not can_trace_without_a_network(), reason="needs strace, ip and network namespaces")
def test_nothing_is_bound_or_dialled_beyond_loopback(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n::1 localhost ip6-localhost\n")  # Debian's
    settings = {name: None for name in os.environ if name.startswith(("RAY_", "GLOO_", "GRPC_", "no_proxy"))}
    # In a namespace with no network, so that a regression fails here and reaches nobody.
    command = [
        *[*UNSHARE, "sh", "-ec", 'ip link set lo up; mount --bind hosts /etc/hosts; exec "$@"', "sh"],
        *["strace", "-f", "--seccomp-bpf", "-o", "trace", "-e", "trace=bind,connect,sendto,sendmmsg"],
        *[sys.executable, "-m", "guard", "run", "--workers", 2, "train.py"],
    ]
    with Launch(command, tmp_path, HOME=str(tmp_path), **settings) as launch:
        assert launch.finish() == 0
    trace = (tmp_path / "trace").read_text()
    addresses = set(map(ipaddress.ip_address, re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace)))
    assert addresses
    assert [str(ip) for ip in addresses if not (getattr(ip, "ipv4_mapped", None) or ip).is_loopback] == []
    assert launch.output == ""
