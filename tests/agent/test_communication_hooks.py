"""A communication hook of DDP, such as PowerSGD, carries a part of each gradient into the next step."""

import io
import itertools
import logging
import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import (
    PostLocalSGDState,
    post_localSGD_hook,
)
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from guard_agents.diagnosis import recompute
from guard_agents.engine import assembly
from tests.support.ranks import on_ranks
from tests.support.training import NAN, FaultySGD, Job, assert_same_bits, batches, layers, mse, once


def network(width):
    return layers(
        fc1=nn.Linear(6, width), act=nn.Tanh(), fc2=nn.Linear(width, width), fc3=nn.Linear(width, 1)
    )


def power_sgd(rank=1, **options):
    return PowerSGDState(None, rank, start_powerSGD_iter=2, **options), powerSGD_hook


def random_sparsifier():
    """Return a hook of the script's own, whose state is a dict."""

    def hook(state, bucket):
        gradients = bucket.buffer()
        key = bucket.index(), len(gradients)
        gradients += state["unsent"].get(key, 0)
        is_sent = torch.rand(len(gradients), generator=state["generator"]) < 0.5
        state["unsent"][key] = gradients * ~is_sent
        gradients *= is_sent
        return allreduce_hook(state["group"], bucket)

    return {"group": dist.group.WORLD, "unsent": {}, "generator": torch.Generator().manual_seed(0)}, hook


def hooked_job(hook=power_sgd, width=24, wrapper=None, optimizer=None, **options):
    def wrap(model):
        wrapped = DistributedDataParallel(model, **(wrapper or {}))
        wrapped.register_comm_hook(*hook())
        return wrapped

    optimizer = optimizer or partial(torch.optim.AdamW, lr=1e-3)
    return Job(partial(network, width), optimizer, wrap=wrap, **options)


JOBS = {
    "small": hooked_job,
    "too large to copy on every step": partial(hooked_job, width=300),
    "no warm start": partial(hooked_job, partial(power_sgd, warm_start=False)),
    # On gloo, the collectives that PowerSGD starts in callbacks race with any other one of DDP's.
    "unused parameters": partial(hooked_job, random_sparsifier, wrapper={"find_unused_parameters": True}),
    "bucket views": partial(hooked_job, wrapper={"gradient_as_bucket_view": True}),
    "own hook": partial(hooked_job, random_sparsifier, wrapper={"bucket_cap_mb": 0.001}),
}


def summary(job):
    return [(incident.kind, incident.actions) for incident in job.incidents]


def test_a_healthy_run_has_the_plain_bits(tmp_path):
    def train(rank):
        data = batches(24, rank)
        recompute.DEFAULT_EVERY = 5
        for name, job in JOBS.items():
            assert_same_bits(job().guarded(tmp_path / name, data), job().plain(data), name)

    on_ranks(2, train)


@pytest.mark.slow
@pytest.mark.parametrize("bad", [0, 2, 10])
def test_a_skip_leaves_no_trace(tmp_path, bad):
    def train(rank):
        data = batches(16, rank)
        if rank == 1:
            data[bad][0][0] = NAN
        for name, make in JOBS.items():
            job = make()
            assert_same_bits(job.guarded(tmp_path / name, data), make().plain(data, without=[bad]), name)
            assert summary(job) == [("non_finite", ("skip",))]

    on_ranks(2, train)


def test_a_skipped_error_leaves_no_trace_though_the_buckets_are_made_anew(tmp_path):
    def picky(model, batch):
        loss = mse(model, batch)
        if not loss.isfinite():
            raise ValueError("the loss is NaN")
        return loss

    def train(rank):
        data = batches(16, rank)
        if rank == 1:
            data[10][0][0] = NAN
        for name, make in JOBS.items():
            bits = make(loss=picky).guarded(tmp_path / name, data)
            assert_same_bits(bits, make().plain(data, without=[10]), name)

    on_ranks(2, train)


@pytest.mark.parametrize("name", ["small", "too large to copy on every step", "own hook"])
def test_a_rollback_takes_the_hook_back(tmp_path, name):
    def train(rank):
        data, is_first = batches(24, rank), once()

        def fault():
            if rank == 1 and job.run.index == 14 and is_first():
                job.bare.fc1.weight.data[0, 0] += 1e-3

        job = JOBS[name](optimizer=partial(FaultySGD, lr=1e-3, fault=fault))
        bits = job.guarded(tmp_path, data, {"checkpoint.every": 10})
        assert job.actions == ["rollback"]
        assert_same_bits(bits, JOBS[name](optimizer=partial(torch.optim.SGD, lr=1e-3)).plain(data))

    on_ranks(2, train)


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "stop"), [(2, 1), (2, 2), (3, 9)])
def test_a_resume_is_exact(tmp_path, world_size, stop):
    def train(rank):
        data = batches(14, rank)
        for name, make in JOBS.items():
            make().guarded(tmp_path / name, data, steps=stop)
            job = make()
            assert_same_bits(job.guarded(tmp_path / name, data), make().plain(data), name)
            assert (job.indices[0], summary(job)) == (stop, [])

    on_ranks(world_size, train)


@pytest.mark.parametrize("name", ["small", "too large to copy on every step"])
def test_a_killed_run_goes_on_with_the_plain_bits(tmp_path, name):
    def train(rank, killed_at):
        def body(index):
            if (rank, index) == (1, killed_at):
                os.kill(os.getpid(), signal.SIGKILL)

        data, job = batches(24, rank), JOBS[name]()
        bits = job.guarded(tmp_path, data, {"checkpoint": {"every": 5}}, body)
        assert_same_bits(bits, JOBS[name]().plain(data))
        assert job.indices[0] >= 5 and summary(job) == []

    on_ranks(2, train, 17, may_die=True)
    on_ranks(2, train, None)


def test_a_resume_that_cannot_be_exact_says_so_and_trains_on(tmp_path):
    class Tally:
        def __init__(self):
            self.total = torch.zeros(())

    def with_opaque_part():
        state, hook = random_sparsifier()
        return {**state, "tally": Tally()}, hook

    static = partial(hooked_job, wrapper={"static_graph": True})
    opaque = partial(hooked_job, with_opaque_part)

    def resume(folder, data, first, second):
        first().guarded(folder, data, steps=8)
        job = second()
        job.guarded(folder, data)
        assert (job.indices, summary(job)) == (list(range(8, 14)), [("inexact_resume", ())])
        return job.incidents[0].message

    def as_an_earlier_release():
        assembly.register_carried_state = lambda *_: None
        return hooked_job()

    def train(rank):
        data = batches(14, rank)
        other_rank = partial(hooked_job, partial(power_sgd, 2))
        other_buckets = partial(hooked_job, wrapper={"bucket_cap_mb": 5})
        assert "matrix_approximation_rank" in resume(tmp_path / "rank", data, hooked_job, other_rank)
        assert "bucket_cap_mb" in resume(tmp_path / "buckets", data, hooked_job, other_buckets)
        assert "without the hook" in resume(tmp_path / "static", data, static, static)
        assert "tally" in resume(tmp_path / "opaque", data, opaque, opaque)
        register = assembly.register_carried_state

        def as_today():
            assembly.register_carried_state = register
            return hooked_job()

        assert "not in the checkpoint" in resume(tmp_path / "old", data, as_an_earlier_release, as_today)

    on_ranks(2, train)


def with_local_sgd_hook():
    return hooked_job(lambda: (PostLocalSGDState(None, None, 3, False), post_localSGD_hook))


def never_averaging():
    job = Job()
    job.model.require_backward_grad_sync = False  # as inside `no_sync`
    return job


@pytest.mark.parametrize("make", [with_local_sgd_hook, pytest.param(never_averaging, marks=pytest.mark.slow)])
def test_replicas_that_train_apart_on_purpose_keep_their_bits(tmp_path, make):
    def train(rank):
        job = make()
        bits = job.guarded(tmp_path, batches(20, rank), {"checkpoint.every": 8})
        assert_same_bits(bits, make().plain(batches(20, rank)))
        return job.actions, job.bare.fc1.weight.sum().item()

    (actions, first), (_, second) = on_ranks(2, train)
    assert actions == [] and first != second


@pytest.mark.parametrize("averages_at_the_end", [False, True])
def test_the_summary_tells_of_replicas_that_still_differ(tmp_path, averages_at_the_end):
    def train(rank):
        printed = io.StringIO()
        logging.getLogger("guard").addHandler(logging.StreamHandler(printed))
        job = never_averaging()
        updates = itertools.count(1)

        def average(*_):
            if next(updates) >= 20 and averages_at_the_end:
                for weight in job.bare.parameters():
                    dist.all_reduce(weight.data)
                    weight.data /= 2

        job.optimizer.register_step_post_hook(average)
        job.guarded(tmp_path, batches(24, rank), {"checkpoint.every": 8})
        return printed.getvalue()

    printed = on_ranks(2, train)[0]
    assert "step 8: the ranks hold different weights" in printed
    assert ("still held different weights when last compared, at step 24" in printed) != averages_at_the_end
