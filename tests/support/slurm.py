"""A real Slurm of two nodes on this machine, from `.ci/slurm`, in namespaces that reach only each other."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
UNPACKED = ROOT / ".tools/slurm"

_CONFIG = """
ClusterName=test
SlurmctldHost=node1(10.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
PluginDir={plugins}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=node[1-2] NodeAddr=10.0.0.[1-2] CPUs=4
PartitionName=all Nodes=node[1-2] Default=YES
"""
_START = """
printf '%s\\n' '127.0.0.1 localhost' '10.0.0.1 node1' '10.0.0.2 node2' >hosts
echo 'hosts: files' | cat - <(grep -v ^hosts: /etc/nsswitch.conf) >nsswitch.conf
for file in hosts nsswitch.conf; do mount --bind $file /etc/$file; done
boot() {
    hostname node$1
    ip address add 10.0.0.$1/24 dev eth$1
    for link in lo eth$1; do ip link set $link up; done
    slurmd -D -d "$PWD/bin/slurmstepd" &
}
export -f boot
mungekey --create --keyfile key
munged --force --key-file key --socket "$PWD/munge" --pid-file munge.pid --log-file munge.log --seed-file seed
unshare --net --uts bash -ec 'ip link add eth2 type veth peer name eth1 netns 1; boot 2'
boot 1
slurmctld -D &
touch started
wait
"""


class Slurm:
    def __init__(self, pid, environment):
        self._enter, self._environment = ["nsenter", f"--target={pid}", "--net", "--uts"], environment

    def run(self, *command, cwd=None, check=True):
        command = [*self._enter, *map(str, command)]
        done = subprocess.run(
            command, env=self._environment, cwd=cwd, capture_output=True, text=True, timeout=200
        )
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done.stdout.strip()

    def job(self, number):
        fields = self.run("scontrol", "--oneliner", "show", "job", number).split()
        return dict(field.split("=", 1) for field in fields if "=" in field)


def wait_for(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.5)


@contextmanager
def cluster(folder):
    (libraries,) = UNPACKED.glob("usr/lib/*-linux-gnu")
    plugins, programs = libraries / "slurm-wlm", folder / "bin"
    programs.mkdir()
    for program in UNPACKED.glob("usr/*bin/*"):
        (programs / program.name.removesuffix("-wlm")).symlink_to(program)
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, plugins=plugins))
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "GLOO_"))
    } | {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": os.pathsep.join([str(programs), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "LD_LIBRARY_PATH": f"{libraries}:{plugins}",
        "PYTHONPATH": str(ROOT),
    }
    # All daemons and jobs end with the first process of their PID namespace.
    isolated = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
    with (folder / "daemons.log").open("w") as log:
        holder = subprocess.Popen(
            [*isolated, "bash", "-ec", _START], cwd=folder, env=environment, stdout=log, stderr=log
        )
    try:
        wait_for(lambda: (folder / "started").exists() or holder.poll() is not None)
        assert holder.poll() is None, (folder / "daemons.log").read_text()
        slurm = Slurm(holder.pid, environment)
        wait_for(lambda: slurm.run("sinfo", "--noheader", "--format=%t", check=False) == "idle", 60)
        yield slurm
    finally:
        holder.kill()
        holder.wait()
