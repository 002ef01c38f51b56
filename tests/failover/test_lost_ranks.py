"""Ranks die at chosen points of a step, and the next start resumes from real node services, with no Ray."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from guard.coordinator.history import load_history
from guard.launch.memory_store import newest_whole_state
from guard_agents.failover import model_copy
from guard_agents.model.heap import alive
from tests.support.nodes import Nodes
from tests.support.ranks import Killed, on_ranks
from tests.support.training import Job, assert_same_bits, batches, layers, mse, stateful_mlp

STEPS = 24
NO_COPIES = {"snapshot.memory": 0}
"""So that only the survivors can supply the model."""
slow = pytest.mark.slow


def replicas():
    return Job()


def shards():
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    return Job(wrap=lambda model: fully_shard(model, mesh=mesh))


def with_momentum_encoder():
    """Its step writes to weights before the update, and behind autograd's back."""

    def model():
        return layers(student=stateful_mlp(), teacher=nn.Linear(1, 1).requires_grad_(False))

    def loss(model, batch):
        model.module.teacher.weight.data.mul_(0.9).add_(0.1)
        return mse(model, batch)

    return Job(model, loss=loss)


def writing_in_step_nine(write):
    """The job's step writes to its state before the update, on a step that no survey looks at."""

    def make():
        def loss(model, batch):
            if torch.equal(batch[0], marked):
                write(job)
            return mse(model, batch)

        marked = batches(STEPS, dist.get_rank())[9][0]
        job = Job(loss=loss)
        return job

    return make


def halving_weights(job):
    with torch.no_grad():
        job.bare.fc1.weight.mul_(0.5)


def nudging_one_element(job):
    job.bare.fc1.weight.data[7, 1] += 1e-6


def decaying_a_moment(job):
    job.optimizer.state[job.bare.fc2.weight]["exp_avg"].data.mul_(0.5)


def rounding_differently_on_rank_zero(index):
    """As the body of a loop. The replicas part after the survey of the first update."""
    if index == 4 and dist.get_rank() == 0:
        (model,) = alive(nn.parallel.DistributedDataParallel)
        model.module.fc1.weight.data.view(torch.int32)[3, 3] += 1


def on_a_frozen_base():
    def model():
        return layers(
            up=nn.Linear(6, 600), base=nn.Linear(600, 600).requires_grad_(False), down=nn.Linear(600, 1)
        )

    return Job(model, lambda parameters: torch.optim.SGD(parameters, lr=1e-3))


def plain(rank, make, body=None):
    return make().plain(batches(STEPS, rank), body=body)


def train(rank, folder, make, config, death=None, body=None):
    """`death` is a place in the step, the step, and the ranks."""
    job = make()

    def pass_by(place, index=None):
        if death and death[:2] == (place, index or job.run.index) and rank in death[2]:
            os.kill(os.getpid(), signal.SIGSTOP if place == "freeze" else signal.SIGKILL)

    def fill(block, packer, waits):
        block.bytes[: block.size // 2] = 255
        pass_by("copy")
        whole_fill(block, packer, waits=waits)

    def in_body(index):
        time.sleep(0.03)  # for the last copy to be secured
        pass_by("body", index)
        body and body(index)

    whole_fill, model_copy.Block.fill = model_copy.Block.fill, fill
    job.bare.register_forward_hook(lambda *_: pass_by("forward") or pass_by("freeze"))
    job.before_update = lambda: (time.sleep(0.02), pass_by("before update"))
    job.after_update = lambda: pass_by("after update")
    config = {"checkpoint.every": 1000, "failover.time_share": 1, **config}
    return job.guarded(folder, batches(STEPS, rank), config, in_body), job.indices[0]


def assert_resumed(nodes, folder, make, config, body=None):
    results = nodes.start(train, folder, make, config, None, body)
    assert Killed not in results
    assert_same_bits([bits for bits, _ in results], on_ranks(len(results), plain, make, body))
    return results[0][1]


@pytest.mark.parametrize(
    ("place", "config"),
    [
        ("forward", NO_COPIES),
        ("before update", {}),
        pytest.param("after update", {}, marks=slow),
        pytest.param("body", {}, marks=slow),
    ],
)
def test_a_replica_costs_one_step_through_a_survivor_or_its_last_copy(tmp_path, place, config):
    nodes = Nodes("aa")
    assert nodes.start(train, tmp_path, replicas, config, (place, 9, [0])) == [Killed] * 2
    assert assert_resumed(nodes, tmp_path, replicas, config) == 9
    assert nodes.services["a"].labels() == []


@slow
def test_two_of_three_replicas_are_lost_with_their_node(tmp_path):
    nodes = Nodes("aab")
    nodes.start(train, tmp_path, replicas, NO_COPIES, ("forward", 9, [0, 1]))
    del nodes.services["a"]
    assert assert_resumed(nodes, tmp_path, replicas, NO_COPIES) == 9


@pytest.mark.parametrize(
    ("death", "lost_node", "resumed_at"),
    [
        (("copy", 9, [1]), "b", 8),
        pytest.param(("after update", 9, [0, 1]), None, 9, marks=slow),
    ],
)
def test_shards_come_back_from_their_own_node_or_its_neighbour(tmp_path, death, lost_node, resumed_at):
    nodes = Nodes("ab")
    nodes.start(train, tmp_path, shards, {}, death)
    nodes.services.pop(lost_node, None)
    assert assert_resumed(nodes, tmp_path, shards, {}) == resumed_at


@slow
def test_a_survivor_that_waits_for_a_frozen_rank_saves_when_it_is_told_to(tmp_path):
    nodes, folder = Nodes("aa"), tmp_path / "runs"

    def find_the_hang():
        def is_at_the_step():
            labels = nodes.services["a"].call("labels") if "a" in nodes.services else []
            return {label.rank for label in labels if label.moment.step == 9} == {0, 1}

        while not is_at_the_step():
            time.sleep(0.05)
        nodes.services["a"].rescue(1, False, 30)
        saved.extend(label.rank for label in nodes.services["a"].call("labels") if label.has_model)
        os.kill(int((tmp_path / "1").read_text()), signal.SIGKILL)

    def noting_the_process(rank, *arguments):
        (tmp_path / str(rank)).write_text(str(os.getpid()))
        return train(rank, *arguments)

    saved = []
    threading.Thread(target=find_the_hang, daemon=True).start()
    nodes.start(noting_the_process, folder, replicas, NO_COPIES, ("freeze", 9, [1]))
    assert saved == [0]
    assert assert_resumed(nodes, folder, replicas, NO_COPIES) == 9


@slow
@pytest.mark.parametrize(
    ("make", "place", "body"),
    [
        (with_momentum_encoder, "forward", None),
        (writing_in_step_nine(halving_weights), "forward", None),
        (writing_in_step_nine(nudging_one_element), "forward", None),
        (writing_in_step_nine(decaying_a_moment), "forward", None),
        (replicas, "forward", rounding_differently_on_rank_zero),
        (replicas, "before update", None),
    ],
    ids=["every step writes", "one does", "through .data", "to a moment", "replicas differ", "they updated"],
)
def test_where_survivors_cannot_know_the_state_an_older_one_is_used(tmp_path, make, place, body):
    nodes = Nodes("aa")
    nodes.start(train, tmp_path, make, NO_COPIES, (place, 9, [0]), body)
    assert assert_resumed(nodes, tmp_path, make, NO_COPIES, body) == 0


@slow
def test_a_loop_body_that_keeps_the_loss_is_not_given_one_ranks_share_of_it(tmp_path):
    def keeping_losses(rank, folder, dies):
        job = Job()
        job.after_update = lambda: dies and (rank, job.run.index) == (0, 9) and os.kill(os.getpid(), 9)
        run = job.watch(folder, NO_COPIES | {"failover.time_share": 1})
        for step in run.train(job.step, batches(STEPS, rank)):
            run.state["total"] = run.state.get("total", 0.0) + step.loss
        return run.state["total"]

    nodes = Nodes("aa")
    nodes.start(keeping_losses, tmp_path / "killed", True)
    resumed = nodes.start(keeping_losses, tmp_path / "killed", False)
    assert resumed == on_ranks(2, keeping_losses, tmp_path / "whole", False)


@slow
def test_replicas_that_are_all_lost_and_one_with_its_node_resume_from_their_last_copy(tmp_path):
    nodes, config = Nodes("ab"), {"failover.time_share": 1e-9}
    nodes.start(train, tmp_path, replicas, config, ("forward", 9, [0, 1]))
    del nodes.services["b"]
    assert 0 < assert_resumed(nodes, tmp_path, replicas, config) < 9


@slow
@pytest.mark.parametrize(("make", "hosts"), [(replicas, "aab"), (shards, "ab")])
def test_what_the_nodes_hold_can_outlive_the_launcher(tmp_path, make, hosts):
    nodes = Nodes(hosts)
    nodes.start(train, tmp_path, make, {}, ("after update", 9, [len(hosts) - 1]))
    del nodes.services["b"]
    state = newest_whole_state({"a": nodes.services["a"].labels()})
    assert sum(label.has_model for label in state) == (1 if make is replicas else 2)
    assert nodes.services["a"].write_out(list(state))
    assert assert_resumed(Nodes(hosts), tmp_path, make, {}) == 9


def test_a_run_that_ends_on_a_checkpoint_leaves_no_copies(tmp_path):
    def ending_on_a_checkpoint(rank):
        Job().guarded(tmp_path, batches(8), {"checkpoint.every": 4, "failover.time_share": 1})

    (nodes := Nodes("a")).start(ending_on_a_checkpoint)
    assert nodes.services["a"].labels() == []


@slow
def test_frozen_weights_are_left_out_and_a_damaged_copy_is_passed_over(tmp_path):
    nodes = Nodes("a")
    nodes.start(train, tmp_path, on_a_frozen_base, {}, ("forward", 9, [0]))
    service = nodes.services["a"]
    newest = service.call("get", max(service.labels()), "a")
    assert (newest.label.moment.step, os.fstat(newest.descriptor).st_size < 2**16) == (9, True)
    os.pwrite(newest.descriptor, b"flip", 16)
    assert assert_resumed(nodes, tmp_path, on_a_frozen_base, {}) == 8


def with_local_sgd_from_step_four():
    def loss(model, batch):
        model.require_backward_grad_sync = any(torch.equal(batch[0], each[0]) for each in averaged)
        return mse(model, batch)

    averaged = batches(STEPS, dist.get_rank())[:4]
    return Job(lambda: layers(fc1=nn.Linear(6, 8), fc2=nn.Linear(8, 1)), loss=loss)


@slow
def test_ranks_that_have_come_to_train_apart_each_resume_from_their_own_copy(tmp_path):
    nodes = Nodes("aa")
    for step in (9, 14):
        nodes.start(train, tmp_path, with_local_sgd_from_step_four, {}, ("forward", step, [0]))
    assert assert_resumed(nodes, tmp_path, with_local_sgd_from_step_four, {}) == 14
    assert load_history(tmp_path, "job").overrides.remedies == ()
