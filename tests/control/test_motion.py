"""What a training thread is seen to do, and where it is seen to wait."""

import ctypes
import datetime
import hashlib
import io
import linecache
import pdb
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import guard
from guard.coordinator.history import load_history
from guard.records import Activity, Motion, Wait
from guard.system.main_thread import stack_checksum
from guard_agents.comm.collectives import Collectives
from guard_agents.comm.waits import Waiter
from guard_agents.control.heartbeat import Heartbeat, ahead_of_the_groups_timeout
from guard_agents.control.motion import MotionDetector
from tests import imitation
from tests.support.coordinators import eventually
from tests.support.device_job import on_gpus
from tests.support.ranks import on_ranks
from tests.support.training import batches, mlp, mse
from tests.support.unedited import exec_script

pytestmark = pytest.mark.skipif(stack_checksum() is None, reason="the stack cannot be read here")


class Spin:
    """Waits as CUDA does: in one native call that takes a whole core."""

    def __init__(self):
        self._libc = ctypes.CDLL(None)
        self._lock = ctypes.byref(ctypes.c_int())
        self._libc.pthread_spin_init(self._lock, 0)
        self._libc.pthread_spin_lock(self._lock)

    def wait(self):
        self._libc.pthread_spin_lock(self._lock)

    def set(self):
        self._libc.pthread_spin_unlock(self._lock)


class Loop(threading.Event):
    """Is found in the same native call at nearly every look, as an evaluation on a GPU is."""

    def wait(self):
        while not self.is_set():
            hashlib.pbkdf2_hmac("sha256", b"", b"", 10_000)


class InAnotherThread(Loop):
    def wait(self):
        with ThreadPoolExecutor() as pool:
            pool.submit(super().wait).result()


def motions_during(call, end, *, is_device_busy=False, until):
    """Return the looks at this thread while it is in `call`, after the two that a comparison takes."""
    detector = MotionDetector(Waiter(), lambda: is_device_busy)
    seen = []

    def look():
        try:
            while len(seen) < 100 and not (len(seen) > 3 and until(seen[2:])):
                time.sleep(0.06)
                seen.append(detector.look(threading.main_thread(), None))
        finally:
            end()

    with ThreadPoolExecutor(thread_name_prefix="guard-") as pool:
        looking = pool.submit(look)
        call()
        looking.result()
    return set(seen[2:])


@pytest.mark.parametrize(
    ("kind", "is_device_busy", "expected"),
    [
        (threading.Event, False, Motion.IDLE),
        (Spin, False, Motion.SPINNING),
        (Spin, True, Motion.ON_DEVICE),
        (Loop, True, Motion.WORKING),
        (InAnotherThread, True, Motion.WORKING),
    ],
)
def test_work_is_told_from_waiting(kind, is_device_busy, expected):
    call = kind()
    seen = motions_during(
        call.wait, call.set, is_device_busy=is_device_busy, until=lambda seen: expected in seen
    )
    assert seen - {Motion.IDLE} == {expected} - {Motion.IDLE}  # on a busy machine it may miss its turn


def test_one_long_native_computation_is_not_taken_for_spinning():
    def compute():
        hashlib.pbkdf2_hmac("sha256", b"", b"", 2_000_000)

    assert Motion.SPINNING not in motions_during(compute, lambda: None, until=lambda seen: True)


def test_writing_slowly_is_work(tmp_path):
    done = threading.Event()

    def write():
        with (tmp_path / "file").open("wb", buffering=0) as file:
            while not done.wait(0.01):
                file.write(bytes(4096))

    assert Motion.WORKING in motions_during(write, done.set, until=lambda seen: Motion.WORKING in seen)


def test_frequent_heartbeats_do_not_make_work_look_idle(monkeypatch):
    heartbeat = Heartbeat(Collectives(torch.device("cpu")), hang_timeout=300)
    heartbeat.is_opaque = True
    heartbeat.enter(Activity.STEPPING)
    later = time.monotonic() + 100
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert {heartbeat.pulse().activity for _ in range(3)} == {Activity.USER_CODE}


def test_by_default_a_hang_is_due_before_the_process_group_gives_up():
    def timeouts(rank):
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=90 + 30 * rank))
        ranks = Collectives(torch.device("cpu"))
        configs = (guard.GuardConfig(), guard.GuardConfig(hang_timeout=300))
        return [ahead_of_the_groups_timeout(config, ranks).hang_timeout for config in configs]

    assert on_ranks(2, timeouts) == [[45, 300]] * 2


def test_a_save_is_seen():
    heartbeat = Heartbeat(Collectives(torch.device("cpu")), hang_timeout=0.0)
    waits = set()

    class Storage(io.BytesIO):
        def write(self, data):
            waits.add(heartbeat.pulse().wait)
            return super().write(data)

    torch.save(torch.ones(1), Storage())
    assert waits == {Wait.SAVE}


def test_a_debuggers_prompt_is_seen():
    heartbeat = Heartbeat(Collectives(torch.device("cpu")), hang_timeout=0.0)
    pulses = []

    class Keyboard(io.StringIO):
        def readline(self):
            pulses.append(heartbeat.pulse())
            return "continue\n"

    pdb.Pdb(stdin=Keyboard(), stdout=io.StringIO(), nosigint=True, readrc=False).runcall(lambda: None)
    assert pulses[0].debugging and not heartbeat.pulse().debugging


@pytest.mark.parametrize(("steps_done", "is_put_off"), [(0, True), (1, False)])
def test_only_a_first_step_that_computes_has_no_time_limit(steps_done, is_put_off):
    heartbeat = Heartbeat(Collectives(torch.device("cpu")), hang_timeout=0.0)
    for _ in range(steps_done):
        heartbeat.reach_agreement(0.1)
    heartbeat.enter(Activity.STEPPING)
    assert (heartbeat.pulse().seconds == 0) == is_put_off


def wait_in_each_kind_of_call(rank):
    ranks = Collectives(torch.device("cpu"))
    heartbeat = Heartbeat(ranks, hang_timeout=0.0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2))
    outputs = []
    calls = {
        Wait.COLLECTIVE: lambda: dist.barrier(),
        Wait.GUARD: lambda: ranks.sum([1]),
        Wait.WRAPPER: lambda: outputs.append(model(torch.randn(4, 2))),
        Wait.BACKWARD: lambda: outputs[0].sum().backward(),
    }
    store = dist.distributed_c10d._get_default_store()

    def look(wait):
        try:
            return eventually(lambda: (pulse := heartbeat.pulse()).wait is wait and pulse.site)
        finally:
            store.set(wait, "seen")

    sites = []
    with ThreadPoolExecutor() as pool:
        for wait, call in calls.items():
            if rank == 0:
                sites.append(pool.submit(look, wait))
            else:
                store.wait([wait])
            call()
    return [site.result() for site in sites]


def test_each_kind_of_wait_is_seen_with_the_scripts_line():
    sites = on_ranks(2, wait_in_each_kind_of_call)[0]
    lines = [linecache.getline(__file__, int(site.rpartition(":")[2])) for site in sites]
    assert [line.split(":")[0].strip() for line in lines] == [
        f"Wait.{name}" for name in ("COLLECTIVE", "GUARD", "WRAPPER", "BACKWARD")
    ]


def read_a_loss_that_never_comes(rank):
    device = torch.device("cuda", rank)
    dist.all_reduce(torch.ones(1, device=device))
    heartbeat = Heartbeat(Collectives(device), 0.0, device)
    heartbeat.is_opaque = True
    heartbeat.enter(Activity.STEPPING)
    store = dist.distributed_c10d._get_default_store()
    dist.barrier = lambda: None  # the group is gone when this function returns
    if rank == 0:
        imitation.fall_silent()
        store.wait(["seen"])
        return None

    def look():
        try:
            # On a busy machine, a shorter look finds too little CPU time to tell spinning from sleep.
            eventually(lambda: time.sleep(2) or heartbeat.pulse().motion is Motion.ON_DEVICE)
            return imitation.contexts()
        finally:
            store.set("seen", "")
            dist.distributed_c10d._abort_process_group()

    with ThreadPoolExecutor(thread_name_prefix="guard-") as pool:
        loss = torch.ones(1, device=device)
        dist.all_reduce(loss)
        looking = pool.submit(look)
        loss.item()
        return looking.result()


@pytest.mark.imitation
def test_a_read_from_a_stuck_gpu_is_seen_with_no_context_on_another():
    assert on_gpus(2, read_a_loss_that_never_comes)[1] == [1]


@pytest.mark.gpu
def test_looking_at_a_long_capture_of_a_graph_does_not_spoil_it():
    device = torch.device("cuda", 0)
    heartbeat = Heartbeat(Collectives(device), 0.0, device)
    heartbeat.is_device_behind = torch.cuda.current_stream().record_event().query
    heartbeat.enter(Activity.USER_CODE)
    total = torch.zeros(1, device=device)
    graph = torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(thread_name_prefix="guard-") as pool, torch.cuda.graph(graph):
        for _ in range(3):
            total += 1
            until = time.thread_time() + 0.1
            while time.thread_time() < until:
                pass
            pool.submit(heartbeat.pulse).result()
    graph.replay()
    assert total.item() == 3


@pytest.mark.slow
def test_an_unedited_script_that_spins_is_told_so_while_it_does(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        spin = Spin()
        told = []

        def end_once_it_is_printed():
            try:
                told.append(eventually(lambda: time.sleep(0.3) or "Likely cause" in sys.stderr.getvalue()))
            finally:
                spin.set()

        for step, batch in enumerate(batches(5)):
            mse(model, batch).backward()
            optimizer.step()
            if step == 3:
                threading.Thread(target=end_once_it_is_printed).start()
                spin.wait()
        return told

    ended = exec_script(script, tmp_path, config={"hang_timeout": 2})
    assert ended.result == [True] and ended.stderr.count("Likely cause") == 1


def deadlock_in_the_loops_body(rank, dir):
    model = torch.nn.parallel.DistributedDataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    groups = [dist.new_group(), dist.new_group()]

    def end_once_it_is_reported():
        try:
            eventually(lambda: time.sleep(0.5) or hangs(dir))
        finally:
            dist.barrier(groups[1 - rank])

    def train_step(batch):
        optimizer.zero_grad()
        loss = mse(model, batch)
        loss.backward()
        optimizer.step()
        return loss

    run = guard.watch(model, optimizer, name="job", dir=dir, config={"hang_timeout": 2})
    for step in run.train(train_step, batches(3)):
        if step.index == 1:
            threading.Thread(target=end_once_it_is_reported).start()
            if rank == 0:
                dist.barrier(groups[0])
            else:
                dist.barrier(groups[1])


def hangs(dir):
    return [incident for incident in load_history(dir, "job").incidents if incident.kind == "hang"]


@pytest.mark.slow
def test_a_deadlock_in_the_body_of_a_watched_loop_is_found(tmp_path):
    on_ranks(2, deadlock_in_the_loops_body, tmp_path)
    [hang] = hangs(tmp_path)
    assert hang.rank is None and "rank 0 at" in hang.message and "rank 1 at" in hang.message
