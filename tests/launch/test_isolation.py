"""The private Ray, torch's store and gloo stay on loopback by themselves."""

import ipaddress
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from guard.exec.scratch import NOTHING_GUARDED
from tests.support.launching import without_a_network

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")]

EXAMPLE = Path(__file__).parents[2] / "examples/ray_data.py"
SCRIPT = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""


def run_on_loopback_alone(folder, *arguments):
    """Run Python with no setting of the test's own, and check each address that it binds or dials."""
    unset = {name: None for name in os.environ if name.startswith(("RAY_", "GLOO_", "GRPC_", "no_proxy"))}
    strace = ["strace", "-f", "--seccomp-bpf", "-o", "trace", "-e", "trace=bind,connect,sendto,sendmmsg"]
    with without_a_network(
        [*strace, sys.executable, *arguments], folder, HOME=str(folder), **unset
    ) as launch:
        assert launch.finish() == 0
    trace = (folder / "trace").read_text()
    addresses = set(map(ipaddress.ip_address, re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace)))
    assert addresses
    assert [str(ip) for ip in addresses if not (getattr(ip, "ipv4_mapped", None) or ip).is_loopback] == []
    return launch.output


def test_guard_run(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    output = run_on_loopback_alone(tmp_path, "-m", "guard", "run", "--workers", 2, "train.py")
    assert output.splitlines() == [f"guard: {NOTHING_GUARDED}"]


@pytest.mark.extra
def test_guarded_trainer_in_the_ray_data_example(tmp_path):
    output = run_on_loopback_alone(tmp_path, EXAMPLE)
    first, last = map(float, re.search(r"the loss went from (\S+) to (\S+)", output).groups())
    assert last < first / 3
    assert "features" in output and "skip" in output.lower()
    assert "Logging error" not in output
