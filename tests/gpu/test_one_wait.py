"""On NCCL the ranks agree on the device, in the job's own group, and the host waits once in a step."""

import copy
import json
import os
import signal
import threading
import time
from functools import partial
from statistics import fmean, median

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from guard_agents.comm import barrier
from guard_agents.comm.collectives import Collectives
from guard_agents.step.checks import StepChecks
from guard_agents.step.detectors import Detectors
from guard_agents.step.undo import Undo
from guard_agents.torch_internals.distributed import default_store, has_nccl_communicator
from tests import imitation
from tests.support import nodes
from tests.support.device_job import DeviceJob, on_gpus
from tests.support.training import NAN, assert_same_bits, batches, mlp

pytestmark = pytest.mark.gpu

ddp = partial(DeviceJob, "cuda", fused=True, scale=64.0, wrap=DistributedDataParallel)
fsdp = partial(DeviceJob, "cuda", fused=True, model=mlp, wrap=fully_shard)
each_layout = pytest.mark.parametrize("make", [ddp, fsdp], ids=["ddp", "fsdp"])
SETTLED = 26
"""The first audit has ended, and the gradient norm has a limit."""


def with_average():
    job = ddp()
    average = copy.deepcopy(job.bare).requires_grad_(False)
    job.extras.append(average)
    job.after_update = torch.no_grad()(
        lambda: torch._foreach_lerp_(list(average.parameters()), list(job.bare.parameters()), 0.1)
    )
    return job


def costs_of_a_step(job, folder, data, expected_bits):
    """Return how many waits for the device, and how many sums over gloo, a usual step takes."""
    host_sums, seen, host_sum = [], [], Collectives.sum
    with imitation.waits() as waits, pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Collectives, "sum", lambda *args, **more: host_sums.append(1) or host_sum(*args, **more)
        )

        def after_step(_):
            seen.append((len(waits), len(host_sums)))
            waits.clear()
            host_sums.clear()

        assert_same_bits(job.guarded(folder, data, body=after_step), expected_bits)
    return [median(counts) for counts in zip(*seen[SETTLED:], strict=True)]


@pytest.mark.parametrize(
    ("make", "host_sums"), [(ddp, 0), (fsdp, 0), (with_average, 1)], ids=["ddp", "fsdp", "average"]
)
@pytest.mark.imitation
def test_a_healthy_step_waits_once_and_needs_no_communicator(tmp_path, make, host_sums):
    def train(rank):
        plain, own_losses = make(), []
        data = batches(SETTLED + 7, rank)
        for batch in data:
            own_losses.append(plain.step(batch).item())
        expected = plain.bits()
        job = make()
        assert costs_of_a_step(job, tmp_path, data, expected) == [1, host_sums]
        assert job.incidents == [] and imitation.counts().communicators == 1
        return own_losses, list(job.losses.values())

    (first, agreed), (second, also_agreed) = on_gpus(2, train)
    assert agreed == also_agreed == pytest.approx(list(map(fmean, zip(first, second, strict=True))))


@each_layout
def test_faults_of_one_rank_are_skipped_by_all_with_no_restore_point(tmp_path, make):
    def train(rank):
        data = batches(SETTLED + 8, rank)
        if rank == 1:
            data[SETTLED + 1][1][0] += NAN
            data[SETTLED + 5][1][0] += 1e6
        job = make()
        bits = job.guarded(tmp_path, data, {"snapshot.memory": 0})
        assert_same_bits(bits, make().plain(data, without={SETTLED + 1, SETTLED + 5}))
        return [(each.kind, each.actions) for each in job.incidents]

    assert on_gpus(2, train) == [[("non_finite", ("skip",)), ("gradient_spike", ("skip",))]] * 2


def test_a_nan_in_one_ranks_shard_vetoes_the_others_update(tmp_path):
    def train(rank):
        job, data = fsdp(), batches(SETTLED + 4, rank)

        def spoil():
            if rank == 1 and job.run.index == SETTLED + 1:
                job.bare.fc1.weight.grad.to_local()[0, 0] = NAN

        job.before_update = spoil
        bits = job.guarded(tmp_path, data, {"snapshot.memory": 0})
        assert_same_bits(bits, fsdp().plain(data, without={SETTLED + 1}))
        return job.actions

    assert on_gpus(2, train) == [["skip"]] * 2


def test_a_step_that_updates_twice_agrees_on_the_norm_of_its_last_update(tmp_path):
    def train(rank):
        job, verdicts, observe = ddp(scale=None), [], Detectors.observe
        Detectors.observe = lambda self, *args: verdicts.append(args[1]) or observe(self, *args)

        def step(batch):
            DeviceJob.step(job, batch)
            return DeviceJob.step(job, (batch[0], batch[1] + 1))

        job.step = step
        job.guarded(tmp_path, batches(SETTLED + 2, rank))
        last = torch.nn.utils.get_total_norm([weight.grad for weight in job.bare.parameters()])
        assert verdicts[-1].grad_norm == pytest.approx(last.item())

    on_gpus(2, train)


def test_rates_and_metrics_that_live_on_the_device_are_agreed_on_there(tmp_path):
    def two_groups(parameters, fused):
        first, *others = parameters
        rates = [torch.tensor(rate, device="cuda") for rate in (1e-3, 1e-2)]
        groups = [{"params": [first], "lr": rates[0]}, {"params": others, "lr": rates[1]}]
        return torch.optim.AdamW(groups, fused=fused)

    def train(rank):
        job = ddp(optimizer=two_groups, schedule=lambda each: torch.optim.lr_scheduler.StepLR(each, 1000))
        verdicts, observe = [], Detectors.observe
        Detectors.observe = lambda self, *args: verdicts.append(args[1]) or observe(self, *args)

        def step(batch):
            score = NAN if rank == 0 and job.run.index == 4 else 1.0 + rank
            return {"loss": DeviceJob.step(job, batch), "score": torch.full((), score, device="cuda")}

        job.step = step
        job.guarded(tmp_path, batches(6, rank), {"monitor": {"metric": "score", "goal": "max"}})
        assert [(each.lr, each.scale) for each in verdicts] == [(pytest.approx(1e-2), 64.0)] * 6
        return [each.metrics[0] for each in verdicts]

    assert on_gpus(2, train) == [[1.5, 1.5, 1.5, 1.5, 2.0, 1.5]] * 2


def test_a_rank_whose_step_raises_still_meets_the_others_in_the_jobs_group(tmp_path):
    def train(rank):
        job, data = ddp(), batches(SETTLED + 4, rank)

        def step(batch):
            if rank == 1 and torch.equal(batch[0], data[SETTLED + 1][0]):
                raise KeyError("a bad row")
            return DeviceJob.step(job, batch)

        job.step = step
        bits = job.guarded(tmp_path, data, {"on_step_error": "skip"})
        assert_same_bits(bits, ddp().plain(data, without={SETTLED + 1}))
        return [(each.kind, each.rank, each.actions) for each in job.incidents]

    assert on_gpus(2, train) == [[("step_error", 1, ("skip",))]] * 2


@pytest.mark.imitation
def test_a_default_group_that_the_script_never_uses_gets_no_communicator(tmp_path):
    def train(rank):
        job = ddp(wrap=partial(DistributedDataParallel, process_group=dist.new_group()))
        job.guarded(tmp_path, batches(4, rank))
        counts = [imitation.counts().communicators, has_nccl_communicator(torch.device("cuda", rank))]
        dist.barrier()
        return [*counts, has_nccl_communicator(torch.device("cuda", rank))]

    assert on_gpus(2, train) == [[1, False, True]] * 2


def test_what_only_one_ranks_device_knows_reaches_all(tmp_path):
    """A buffer turns NaN with a finite loss, and later the script loads other weights through `.data`."""

    def train(rank):
        job, data = ddp(), batches(SETTLED + 8, rank)

        def spoil():
            if rank == 1 and job.run.index == SETTLED + 1:
                job.bare.norm.running_var[0] = NAN

        def edit(index):
            if index == SETTLED + 4:
                job.bare.fc2.weight.data.neg_()

        changes, expect_change = [], Detectors.expect_change
        Detectors.expect_change = lambda self: changes.append(job.run.index) or expect_change(self)
        job.after_update = spoil
        job.guarded(tmp_path, data, body=edit)
        return [(each.step, each.rank, each.kind) for each in job.incidents], changes

    assert on_gpus(2, train) == [([(SETTLED + 1, 1, "non_finite")], [SETTLED + 5])] * 2


@each_layout
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Detectors, "observe"),
        pytest.param(StepChecks, "measure", marks=pytest.mark.extra),
        pytest.param(Undo, "capture", marks=pytest.mark.extra),
    ],
)
def test_a_rank_whose_guard_fails_leaves_the_jobs_group_in_step(tmp_path, make, owner, name):
    def train(rank):
        del os.environ[barrier.VARIABLE]
        barrier._FAILING_TOGETHER_SECONDS = 0.1
        expected = make().plain(batches(8, rank))
        job, sound = make(), getattr(owner, name)

        def broken(*args):
            if rank == 1 and job.run is not None and job.run.index >= 3:
                raise KeyError("a bug")
            return sound(*args)

        setattr(owner, name, broken)
        assert_same_bits(job.guarded(tmp_path, batches(8, rank)), expected)
        return job.incidents[0].kind, job.incidents[0].rank

    assert on_gpus(2, train) == [("guard_failure", 1)] * 2


@pytest.mark.imitation
def test_a_signal_handler_can_end_the_wait_for_a_silent_rank():
    def wait(rank):
        dist.all_reduce(torch.ones(1, device="cuda"))
        ranks, store = Collectives(torch.device("cuda", rank)), default_store()
        dist.barrier = lambda: None  # the group is stuck when this function returns
        if rank == 1:
            imitation.fall_silent()
            store.wait(["gave up"])
            return True
        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        threading.Timer(0.2, signal.raise_signal, [signal.SIGUSR1]).start()
        with pytest.raises(KeyboardInterrupt):
            ranks.waiter.fetch(ranks.on_device.start([1.0])).result()
        store.set("gave up", "")
        return True

    assert on_gpus(2, wait) == [True, True]


@pytest.mark.imitation
def test_failover_adds_no_wait_and_a_dead_ranks_state_has_left_its_device(tmp_path, monkeypatch):
    monkeypatch.setattr(nodes, "on_ranks", partial(on_gpus, timeout=120))
    cluster, death, folder = nodes.Nodes("aa"), SETTLED + 5, tmp_path / "runs"
    config = {"snapshot.memory": 0, "failover.time_share": 1}

    def steps_handed_over():
        return {(label.rank, label.moment.step) for label in cluster.services["a"].call("labels")}

    def train(rank):
        job, waits_by_step = ddp(), []

        def stop_in_the_forward_pass(*_):
            if job.run.index == death:
                (tmp_path / f"{rank}.json").write_text(json.dumps([os.getpid(), waits_by_step]))
                threading.Event().wait()

        def after_step(_):
            waits_by_step.append(len(waits))
            waits.clear()

        job.bare.register_forward_hook(stop_in_the_forward_pass)
        with imitation.waits() as waits:
            job.guarded(folder, batches(death + 3, rank), config, after_step)

    def kill_one_and_rescue_the_other():
        while len(list(tmp_path.glob("*.json"))) < 2 or not {(0, death), (1, death)} <= steps_handed_over():
            time.sleep(0.05)
        reports.extend(json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
        os.kill(reports[1][0], signal.SIGKILL)
        cluster.services["a"].rescue(1, False, 30)
        os.kill(reports[0][0], signal.SIGKILL)

    def resume(rank):
        job = ddp()
        bits = job.guarded(folder, batches(death + 3, rank), config)
        assert_same_bits(bits, ddp().plain(batches(death + 3, rank)))
        return job.indices[0]

    reports = []
    threading.Thread(target=kill_one_and_rescue_the_other, daemon=True).start()
    cluster.start(train)
    assert [median(waits_by_step[SETTLED:]) for _, waits_by_step in reports] == [1, 1]
    assert cluster.start(resume) == [death, death]
