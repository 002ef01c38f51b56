"""The guard's own groups follow the user's, wherever and however that was made."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest

TRAIN = """
import datetime, os, sys, time, torch, torch.distributed as dist, guard
{before}
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)

def step(batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss

for step in guard.watch(model, optimizer, dir="runs", name="job").train(step, [torch.ones(2)] * 5):
    {body}
print("trained", flush=True)
os._exit(0)
"""


def write_script(folder, before, body="pass"):
    (folder / "train.py").write_text(TRAIN.format(before=textwrap.dedent(before), body=body))


@pytest.mark.slow
def test_a_lost_rank_is_awaited_no_longer_than_the_user_allows(tmp_path):
    before = """
        store = f"file://{os.getcwd()}/store"
        dist.init_process_group(init_method=store, rank=int(sys.argv[1]), world_size=2)
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
    """
    write_script(tmp_path, before, "time.sleep(600 * dist.get_rank() * (step.index == 2))")
    options = {"cwd": tmp_path, "env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, "text": True}
    with subprocess.Popen([sys.executable, "train.py", "1"], **options) as sleeper:
        try:
            waiter = subprocess.run(
                [sys.executable, "train.py", "0"], capture_output=True, timeout=200, **options
            )
        finally:
            sleeper.kill()
    assert "Timed out waiting 2000ms" in waiter.stderr


TWO_HOSTS = """
set -e
ip link set lo up
unshare --net sleep 300 & other=$!
trap 'kill $other' EXIT
until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
ip link add wire type veth peer name wire2 netns $other
ip addr add 192.0.2.1/24 dev wire; ip link set wire up
nsenter -t $other -n sh -c 'ip link set lo up; ip link set wire2 name wire; ip addr add 192.0.2.2/24 dev wire
    ip link set wire up'
printf '127.0.0.1 localhost\\n127.0.1.1 %s\\n' "$(hostname)" >hosts; mount --bind hosts /etc/hosts
echo 'hosts: files' >nsswitch.conf; mount --bind nsswitch.conf /etc/nsswitch.conf
export WORLD_SIZE=2 MASTER_PORT=29500 GLOO_SOCKET_IFNAME=wire
RANK=1 MASTER_ADDR=192.0.2.1 nsenter -t $other -n "$1" train.py &
RANK=0 MASTER_ADDR=$(hostname) "$1" train.py
wait $!
"""


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="makes network namespaces")
def test_on_hosts_whose_names_resolve_to_loopback(tmp_path):
    # Like NCCL, the user's group finds the wire by itself, and leaves no setting for ours.
    write_script(tmp_path, 'dist.init_process_group("gloo")\ndel os.environ["GLOO_SOCKET_IFNAME"]')
    command = ["unshare", "--net", "--mount", "bash", "-c", TWO_HOSTS, "hosts", sys.executable]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.stdout.split() == ["trained"] * 2, done.stderr
