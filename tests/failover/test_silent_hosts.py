"""As under torchrun, a rank freezes with its connections open, and no launcher tells the others to save."""

import contextlib
import ctypes
import logging
import os
import signal
import socket
import threading
import time
from functools import partial
from pathlib import Path
from statistics import median

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from guard.runs.assignment import ASSIGNMENT_VARIABLE, Assignment
from guard_agents.failover import stall_watch
from guard_agents.failover.torchrun_store import TorchrunStore
from tests import imitation
from tests.support.device_job import DeviceJob, on_gpus
from tests.support.ranks import on_ranks
from tests.support.training import Job, assert_same_bits, batches

STEPS = 14
FAULT = 9
CONFIG = {"checkpoint.every": 1000, "failover.time_share": 1}


def join_as_under_torchrun(rank, hosts):
    """Move to a group whose store is in rank 0's process, and so is lost with its host."""
    listener = socket.create_server(("127.0.0.1", 0))
    ports = [listener.getsockname()[1]]
    dist.broadcast_object_list(ports)
    dist.destroy_process_group()
    serving = {"is_master": True, "master_listen_fd": listener.detach()} if rank == 0 else {}
    store = dist.TCPStore("127.0.0.1", ports[0], wait_for_workers=False, **serving)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=len(hosts))
    assign(hosts[rank])


def assign(host):
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    assignment = Assignment(default_name="a", job="a", host=host, supervised=False)
    os.environ[ASSIGNMENT_VARIABLE] = assignment.model_dump_json()


def end_all_once_saved(rank, folder):
    """Kill the job's processes, as its scheduler would in the end, once a rank has said that it saved."""
    (folder / f"pid-{rank}").write_text(str(os.getpid()))

    def end_all():
        time.sleep(1)  # for the other survivors' small files
        others = {int(path.read_text()) for path in folder.glob("pid-*")} - {os.getpid()}
        for pid in [*others, os.getpid()]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def listen(record):
        if "for the next start" in record.msg or "holds no state" in record.msg:
            (folder / f"said-{rank}").write_text(record.getMessage())
            threading.Thread(target=end_all).start()
        return True

    logging.getLogger("guard").addFilter(listen)


def stick_in_native_code():
    """As NCCL does: no error, and no Python signal handler runs."""
    libc = ctypes.CDLL(None)
    mutex = ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def get_sigterm_while_stuck():
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
    stick_in_native_code()


def train_until_lost(rank, folder, hosts, faults, place, config):
    join_as_under_torchrun(rank, hosts)
    end_all_once_saved(rank, folder)
    stall_watch._STEP_AFTER_SIGTERM_SECONDS = 1
    job = Job()

    def pass_by(here):
        time.sleep(0.02)
        if (here, job.run.index) == (place, FAULT) and rank in faults:
            faults[rank]()

    job.bare.register_forward_hook(lambda *_: pass_by("forward"))
    job.after_update = lambda: pass_by("after update")
    job.guarded(folder / "runs", batches(STEPS, rank), CONFIG | config)


def resume(rank, folder, make=Job):
    job = make()
    bits = job.guarded(folder / "runs", batches(STEPS, rank), CONFIG)
    assert_same_bits(bits, make().plain(batches(STEPS, rank)))
    return job.indices[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hosts", "faults", "place", "config"),
    [
        ("aa", {1: freeze}, "forward", {"hang_timeout": 2}),
        ("aa", {0: get_sigterm_while_stuck, 1: stick_in_native_code}, "forward", {}),
        ("abc", {0: freeze}, "after update", {"hang_timeout": 2}),
        ("aa", {1: freeze}, "after update", {"hang_timeout": 2}),
    ],
    ids=["a hang", "SIGTERM in a native call", "the store's host, after the update", "one host, after it"],
)
def test_the_next_start_goes_on_from_the_step_of_the_fault(tmp_path, hosts, faults, place, config):
    on_ranks(len(hosts), train_until_lost, tmp_path, hosts, faults, place, config, may_die=True)
    assert on_ranks(len(hosts), resume, tmp_path) == [FAULT] * len(hosts)
    assert not list(tmp_path.glob("runs/*/rescue"))


@pytest.mark.slow
def test_a_survivor_that_has_updated_and_holds_no_copy_says_so(tmp_path):
    faults = {0: get_sigterm_while_stuck, 1: stick_in_native_code}
    on_ranks(
        2, train_until_lost, tmp_path, "aa", faults, "after update", {"snapshot.memory": 0}, may_die=True
    )
    assert "rank 0 holds no state that the next start could resume" in (tmp_path / "said-0").read_text()


@pytest.mark.slow
def test_a_long_evaluation_saves_nothing_and_a_false_alarm_leaves_nothing(tmp_path):
    def train(rank):
        join_as_under_torchrun(rank, "ab")
        job = Job()
        saved = {}

        def files():
            return list(Path(tmp_path).glob("*/rescue/*"))

        def slow_step(*_):
            time.sleep(0.02)
            while (rank, job.run.index) == (0, FAULT) and not files():
                time.sleep(0.1)

        def evaluate(index):
            if (rank, index) == (0, 4):
                time.sleep(4)
            saved[index] = bool(files())

        job.bare.register_forward_hook(slow_step)
        bits = job.guarded(tmp_path, batches(STEPS, rank), CONFIG | {"hang_timeout": 3}, evaluate)
        assert_same_bits(bits, Job().plain(batches(STEPS, rank)))
        return min(index for index in saved if saved[index])

    assert on_ranks(2, train) == [FAULT, FAULT]
    assert not list(tmp_path.glob("*/rescue"))


on_gpu = partial(DeviceJob, "cuda", fused=True, scale=8.0, wrap=DistributedDataParallel)


@pytest.mark.gpu
@pytest.mark.parametrize("memory", [{"snapshot.memory": 0}, {}], ids=["the live model", "a copy"])
def test_on_nccl_a_survivor_saves_past_its_stuck_stream(tmp_path, memory):
    def train(rank):
        assign("ab"[rank])
        end_all_once_saved(rank, tmp_path)
        job = on_gpu()

        def fall_silent(*_):
            time.sleep(0.1)
            if job.run.index == FAULT and rank == 1:
                freeze()
            if job.run.index == FAULT and not memory:  # which leaves only the copy
                job.bare.fc1.weight.data.add_(1)

        job.bare.register_forward_hook(fall_silent)
        job.guarded(tmp_path / "runs", batches(STEPS, rank), CONFIG | memory | {"hang_timeout": 4})

    on_gpus(2, train, may_die=True)
    assert on_gpus(2, resume, tmp_path, on_gpu) == [FAULT, FAULT]


@pytest.mark.imitation
def test_a_copy_of_the_model_adds_no_wait_for_the_gpu(tmp_path):
    def train(rank):
        assign("ab"[rank])
        job = on_gpu()
        job.bare.register_forward_hook(lambda *_: time.sleep(0.03))
        secure = TorchrunStore.secure
        copied = []
        waits_in = {}

        def note_copy(store, label, *rest):
            copied.append(label.moment.step)
            secure(store, label, *rest)

        def note_waits(index):
            waits_in[index] = len(waits)
            waits.clear()

        TorchrunStore.secure = note_copy
        with imitation.waits() as waits:
            job.guarded(tmp_path, batches(45, rank), CONFIG, note_waits)
        return median(waits_in[step] for step in copied if 30 <= step < 45)

    assert on_gpus(2, train) == [1, 1]
