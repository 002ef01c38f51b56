"""A healthy guarded run ends with the bits of the plain loop, and hears nothing from the guard."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

import guard
from tests.support.ranks import on_ranks
from tests.support.training import (
    NAN,
    Augmented,
    Job,
    assert_same_bits,
    batches,
    layers,
    mlp,
    mse,
    mse_under_fp16,
)


def assert_invisible(make_job, folder, make_data, config=None, **options):
    expected = make_job().plain(make_data(), **options)
    job = make_job()
    assert_same_bits(
        job.guarded(folder, make_data(), config or {"checkpoint.every": 25}, **options), expected
    )
    assert job.incidents == []
    assert job.indices == list(range(len(job.indices)))


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda p: torch.optim.SGD(p, lr=0.03, momentum=0.9),
        lambda p: torch.optim.AdamW(p, lr=1e-2, fused=True),
        lambda p: torch.optim.RMSprop(p, lr=1e-3, foreach=True),
        lambda p: torch.optim.Adafactor(p),
    ],
)
def test_with_any_optimizer(tmp_path, optimizer):
    assert_invisible(lambda: Job(optimizer=optimizer), tmp_path, lambda: batches(20), steps=50)


@pytest.mark.parametrize("fused", [False, True])
def test_with_a_scaler_that_overflows(tmp_path, fused):
    def job():
        return Job(mlp, lambda p: torch.optim.Adam(p, 1e-2, fused=fused), mse_under_fp16, scale=2.0**24)

    assert_invisible(job, tmp_path, lambda: batches(60), steps=60)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}, {"batch_size": None}],
    ids=str,
)
def test_with_a_shuffled_loader(tmp_path, options):
    def loader():
        dataset = batches(8) if "batch_size" in options else Augmented()
        return DataLoader(dataset, **{"batch_size": 16, "shuffle": True, **options})

    assert_invisible(Job, tmp_path, loader, epochs=3)


def test_with_masks_of_minus_inf_and_missing_targets(tmp_path):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = layers(fc1=nn.Linear(6, 4))
            self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))
            self.register_buffer("lowest_seen", torch.tensor(torch.inf))

        def forward(self, x):
            return (self.net(x) + self.mask).softmax(1)[:, :1]

    def loss(model, batch):
        known = ~batch[1].isnan()
        return (model(batch[0])[known] - batch[1][known]).square().mean()

    def data():
        return [(x, y.index_fill(0, torch.tensor([2]), NAN)) for x, y in batches(40)]

    assert_invisible(lambda: Job(Masked, loss=loss), tmp_path, data, steps=40)


@pytest.mark.parametrize("seed", range(3))
def test_with_warm_restarts(tmp_path, seed):
    def job():
        return Job(mlp, schedule=lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 70), seed=seed)

    assert_invisible(job, tmp_path, lambda: batches(300, seed), {"mode": "repair"}, steps=300)


@pytest.mark.parametrize("seed", range(3))
def test_with_pruning_stages_in_the_loop_body(tmp_path, seed):
    def body_of(job):
        return lambda index: index % 60 == 59 and prune.l1_unstructured(job.bare.fc1, "weight", 0.3)

    plain = Job(mlp, seed=seed)
    expected = plain.plain(batches(240, seed), body=body_of(plain))
    job = Job(mlp, seed=seed)
    assert_same_bits(job.guarded(tmp_path, batches(240, seed), body=body_of(job)), expected)
    assert job.actions == []


def test_with_an_announced_shift(tmp_path):
    data = batches(80) + [(x, 300 * y) for x, y in batches(80, seed=1)]
    expected = Job(mlp).plain(data)
    job = Job(mlp)
    bits = job.guarded(tmp_path, data, body=lambda index: index == 79 and job.run.expect_change("a new mix"))
    assert_same_bits(bits, expected)
    assert job.incidents == []


def test_with_lbfgs(tmp_path):
    class Searching(Job):
        def step(self, batch):
            def closure():
                self.optimizer.zero_grad()
                (loss := mse(self.model, batch)).backward()
                return loss

            return self.optimizer.step(closure)

    def job():
        return Searching(mlp, lambda p: torch.optim.LBFGS(p, 0.5, max_iter=3, line_search_fn="strong_wolfe"))

    assert_invisible(job, tmp_path, lambda: batches(1, size=200), steps=30)


def test_steps_carry_loss_metrics_and_epoch(tmp_path):
    job, ends, inside = Job(), [], []

    def step(group):
        inside.append((job.run.index, job.run.epoch, len(group)))
        loss = job.step(group[0])
        return {"loss": loss, "twice": 2 * loss.item(), "logits": torch.zeros(3)}

    steps = list(
        job.watch(tmp_path).train(step, batches(5), epochs=2, accumulate=2, on_epoch_end=ends.append)
    )
    assert inside == [(0, 0, 2), (1, 0, 2), (2, 0, 1), (3, 1, 2), (4, 1, 2), (5, 1, 1)]
    assert [(each.index, each.epoch) for each in steps] == [each[:2] for each in inside]
    assert all(each.metrics == {"twice": 2 * each.loss} for each in steps)
    assert ends == [0, 1]


def test_a_second_call_goes_on_with_other_data(tmp_path):
    plain = Job()
    plain.plain(batches(10))
    expected = plain.plain(batches(7, seed=1))
    job = Job()
    run = job.watch(tmp_path)
    indices = [step.index for data in (batches(10), batches(7, seed=1)) for step in run.train(job.step, data)]
    assert indices == list(range(17))
    assert_same_bits(job.bits(), expected)


def test_an_unnamed_run_is_new_each_time(tmp_path):
    for _ in range(2):
        job = Job()
        assert len(list(guard.watch(*job.objects, dir=tmp_path).train(job.step, batches(3)))) == 3


def on_each_rank(rank, folder):
    def loader():
        dataset = Augmented(192)
        return DataLoader(dataset, batch_size=16, sampler=DistributedSampler(dataset))

    assert_invisible(Job, folder, loader, {"checkpoint.every": 5}, epochs=3)


@pytest.mark.parametrize("world_size", [2, 3])
def test_on_several_ranks(tmp_path, world_size):
    assert len(on_ranks(world_size, on_each_rank, tmp_path)) == world_size


def with_unequal_data(rank, folder, sized):
    data = batches(5 + 2 * rank, seed=rank)
    job = Job()
    job.guarded(folder, data if sized else lambda epoch: iter(data), epochs=2)
    return job.indices


@pytest.mark.parametrize("sized", [True, False])
def test_ranks_with_unequal_data_end_together(tmp_path, sized):
    assert on_ranks(2, with_unequal_data, tmp_path, sized) == [list(range(10))] * 2
