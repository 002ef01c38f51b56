"""What should move and does not, or the reverse, gets one warning. Its sound look-alikes get none."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.support.training import Job, assert_same_bits, batches, mlp, mse, stateful_mlp
from tests.support.unedited import exec_script


def warnings_of(make, folder, steps=28):
    """Of a guarded run, which has to end with the plain one's bits."""
    data = batches(steps)
    expected = make().plain(data)
    job = make()
    assert_same_bits(job.guarded(folder, data), expected)
    return [(str(each.kind), each.where) for each in job.incidents]


def slow_adam(parameters):
    return torch.optim.Adam(parameters, 1e-3)


def rounded(weight):
    return (weight * 32).round() / 32


@pytest.mark.parametrize("keeps_exact_weights", [False, True])
def test_weights_that_are_rounded_back_after_each_update(tmp_path, keeps_exact_weights):
    def make():
        job = Job(mlp, slow_adam)
        weight = job.bare.fc1.weight.data
        exact = weight.clone()

        def round_in_place():
            exact.copy_(weight)
            weight.copy_(rounded(weight))

        job.after_update = round_in_place
        if keeps_exact_weights:
            job.before_update = lambda: weight.copy_(exact)
        return job

    assert warnings_of(make, tmp_path) == [("lost_updates", "fc1.weight")] * (not keeps_exact_weights)


def test_a_matrix_of_which_only_one_element_is_trained(tmp_path):
    def make():
        job = Job(lambda: mlp(100), slow_adam)
        weight = job.bare.fc1.weight.data.view(-1)
        frozen = weight.clone()

        def put_back_the_rest():
            frozen[1] = weight[1]
            weight.copy_(frozen)

        job.after_update = put_back_the_rest
        return job

    assert warnings_of(make, tmp_path) == []


FOLLOWERS = {
    "average in bf16": (torch.bfloat16, 1e-3, True),
    "average in fp32": (torch.float32, 1e-3, False),
    "copy for inference": (torch.bfloat16, 1.0, False),
    "reference": (torch.bfloat16, None, False),
}


@pytest.mark.parametrize(
    ("name", "is_watched"), [*((name, True) for name in FOLLOWERS), ("average in bf16", False)]
)
def test_an_average_whose_updates_round_away(tmp_path, name, is_watched):
    dtype, share, is_lost = FOLLOWERS[name]
    job = Job(mlp, slow_adam)
    follower = copy.deepcopy(job.bare).requires_grad_(False).to(dtype)
    job.extras = [follower] * is_watched
    if is_watched:  # as an optimizer does that was given a whole learner, teacher and all
        job.optimizer.param_groups[0]["params"] += follower.parameters()

    def follow():
        for mine, weight in zip(follower.parameters(), job.bare.parameters(), strict=True):
            mine.lerp_(weight.detach().to(dtype), share)

    if share:
        job.after_update = follow
    job.guarded(tmp_path, batches(126))
    assert [each.kind for each in job.incidents] == ["lost_updates"] * is_lost


@pytest.mark.parametrize("statistics", ["forgotten", "copied", "frozen in both"])
def test_a_teacher_whose_batch_statistics_are_left_out(tmp_path, statistics):
    def make():
        job = Job(lambda: nn.Sequential(nn.BatchNorm1d(6), stateful_mlp()))
        teacher = copy.deepcopy(job.bare).requires_grad_(False).eval()
        job.loss = lambda model, batch: mse(model, batch) + mse(model, (batch[0], teacher(batch[0])))
        if statistics == "frozen in both":
            job.bare[0].eval()

        def follow():
            for mine, weight in zip(teacher.parameters(), job.bare.parameters(), strict=True):
                mine.lerp_(weight.detach(), 0.1)
            if statistics != "forgotten":
                for mine, buffer in zip(teacher.buffers(), job.bare.buffers(), strict=True):
                    mine.copy_(buffer)

        job.after_update = follow
        return job

    assert warnings_of(make, tmp_path) == [("lost_updates", None)] * (statistics == "forgotten")


def save(model, state):
    torch.save({"model": state}, io.BytesIO())


def load(model, state):
    model.load_state_dict(state)


def load_into_another(model, state):
    mlp().load_state_dict(state)


@pytest.mark.parametrize(
    ("taken_at", "keep", "use", "is_shared"),
    [
        ((1, 3), dict, save, True),
        ((1,), dict, load, True),
        ((1, 3), copy.deepcopy, save, False),
        ((1, 3), copy.deepcopy, load, False),
        ((1, 7), dict, save, False),
        ((1,), dict, save, False),
        ((1,), dict, load_into_another, False),
    ],
)
def test_a_remembered_state_that_is_no_copy(tmp_path, taken_at, keep, use, is_shared):
    job, kept = Job(mlp), {}

    def remember(index):
        if index in taken_at:
            kept["best"] = keep(job.bare.state_dict())

    job.guarded(tmp_path, batches(8), body=remember)
    use(job.bare, kept["best"])
    line = f"test_mistakes_in_what_moves.py:{remember.__code__.co_firstlineno + 2}"
    assert [(each.kind, each.source) for each in job.incidents] == [("shared_state", line)] * is_shared


def dataset():
    return TensorDataset(*batches(1, size=40)[0])


def distributed_loader(shuffle=True):
    return DataLoader(data := dataset(), 8, sampler=DistributedSampler(data, 1, 0, shuffle=shuffle))


def trains_on(loader, before_epoch=lambda loader, epoch: None):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    validation = distributed_loader()
    for epoch in range(3):
        before_epoch(loader, epoch)
        for batch in loader:
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
        with torch.no_grad():
            sum(mse(model, batch) for batch in validation)
    return model.state_dict()


ORDERS = {
    "epoch never set": (lambda: trains_on(distributed_loader()), True),
    "epoch set": (lambda: trains_on(distributed_loader(), lambda it, n: it.sampler.set_epoch(n)), False),
    "not asked to shuffle": (lambda: trains_on(distributed_loader(shuffle=False)), False),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ORDERS)
def test_a_sampler_whose_order_never_changes(tmp_path, name):
    script, repeats = ORDERS[name]
    ended = exec_script(script, tmp_path, plain=True)
    assert_same_bits(ended.result, ended.plain)
    assert [each.kind for each in ended.incidents] == ["same_order"] * repeats


@pytest.mark.parametrize("seed", [lambda epoch: 0, lambda epoch: epoch])
def test_a_seed_that_is_set_in_every_epoch(tmp_path, seed):
    def loader(epoch):
        torch.manual_seed(seed(epoch))
        return shuffled

    job, shuffled = Job(mlp), DataLoader(dataset(), 8, shuffle=True)
    job.guarded(tmp_path, loader, epochs=3)
    assert [each.kind for each in job.incidents] == ["same_order"] * (seed(1) == 0)


def test_an_epoch_that_is_trained_in_two_parts(tmp_path):
    job, loader = Job(mlp), DataLoader(data := dataset(), 4, sampler=DistributedSampler(data, 1, 0))
    run = job.watch(tmp_path)
    for steps in (4, 8, 20):
        list(run.train(job.step, loader, steps=steps))
    assert list(run.incidents) == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_can_still_be_scripted_and_pickled(tmp_path):
    job = Job(mlp)
    job.guarded(tmp_path, batches(2))
    torch.save(job.bare, io.BytesIO())
    assert_same_bits(dict(torch.jit.script(job.bare).state_dict()), dict(job.bare.state_dict()))
