"""A skipped batch leaves no trace: the run ends as a plain one that never saw it."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from tests.support.first_pass import FIRST_LAYERS, flow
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
    once,
)


def poisoned(count, *places, value=NAN, part=0, seed=0):
    data = batches(count, seed)
    for place in places:
        data[place][part][3] = value
    return data


def assert_skips(make_job, folder, make_data, places, config=None, body=None, **options):
    expected = make_job().plain(make_data(), without=places, body=body, **options)
    job = make_job()
    assert_same_bits(job.guarded(folder, make_data(), config, body, **options), expected)
    assert job.indices == [index for index in range(len(job.indices) + len(places)) if index not in places]
    assert [(incident.step, incident.actions) for incident in job.incidents] == [
        (p, ("skip",)) for p in places
    ]
    return job.incidents[0]


def loss_that_lands(model, batch):
    """NaN with finite gradients, which is seen only after the update."""
    x, y = batch
    return mse(model, (x, y.nan_to_num())) + 0 * y.sum()


def draw_numbers(index):
    return torch.rand(index % 3), random.random()


@pytest.mark.parametrize("places", [(0,), (17,), (29,), (11, 12)])
def test_a_nan_batch(tmp_path, places):
    incident = assert_skips(Job, tmp_path, lambda: poisoned(30, *places), places)
    assert (incident.phase, incident.where, incident.rank) == ("input", None, 0)
    assert "`batch[0]` holds NaN in row 3 of 24" in incident.message


def test_an_extreme_but_finite_gradient(tmp_path):
    incident = assert_skips(Job, tmp_path, lambda: poisoned(60, 40, value=-1e5, part=1), (40,))
    assert incident.kind == "gradient_spike"


def test_under_a_scaler_with_clipping(tmp_path):
    class Clipping(Job):
        def before_update(self):
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)

    incident = assert_skips(
        lambda: Clipping(loss=mse_under_fp16, scale=256.0), tmp_path, lambda: poisoned(30, 9, value=6e4), (9,)
    )
    assert (incident.phase, incident.where) == ("forward", "fc1")


@pytest.mark.parametrize("memory", ["1GiB", 0])
def test_an_update_that_landed_is_replayed_away(tmp_path, memory):
    def data():
        return poisoned(12, 7, part=1)

    config = {"snapshot.memory": memory}
    assert_skips(lambda: Job(loss=loss_that_lands), tmp_path, data, (7, 19), config, draw_numbers, epochs=2)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_a_replay_through_a_shuffled_loader(tmp_path, options):
    class FailsAt(Job):
        def step(self, batch):
            loss = super().step(batch)
            return loss + NAN if self.run and self.run.index == 9 else loss

    def loader():
        return DataLoader(Augmented(), batch_size=16, shuffle=True, **options)

    assert_skips(FailsAt, tmp_path, loader, (9,), body=draw_numbers, epochs=3)


def test_an_average_that_is_updated_behind_autograd(tmp_path):
    class Averaging(Job):
        def __init__(self):
            super().__init__()
            self.extras = [copy.deepcopy(self.bare).requires_grad_(False)]

        def after_update(self):
            for average, weight in zip(self.extras[0].parameters(), self.bare.parameters(), strict=True):
                average.data.lerp_(weight.data, 0.01)

    assert_skips(Averaging, tmp_path, lambda: poisoned(30, 20), (20,))


def test_weights_that_are_updated_by_hand(tmp_path):
    class ByHand(Job):
        def step(self, batch):
            self.model.zero_grad()
            (loss := mse(self.model, batch)).backward()
            for parameter in self.model.parameters():
                parameter.data -= 0.05 * parameter.grad
            return loss

    assert_skips(ByHand, tmp_path, lambda: poisoned(20, 8), (8,))


def test_two_optimizers_commit_together_or_not_at_all(tmp_path):
    class Pair(Job):
        def __init__(self):
            super().__init__()
            second = mlp()
            self.extras = [second, torch.optim.Adam(second.parameters())]

        def step(self, batch):
            first = super().step((batch[0], batch[1].nan_to_num()))
            model, optimizer = self.extras
            optimizer.zero_grad()
            (second := mse(model, batch)).backward()
            optimizer.step()
            return first + second

    assert_skips(Pair, tmp_path, lambda: poisoned(20, 13, part=1), (13,))


def probabilities():
    return layers(fc1=nn.Linear(6, 8), norm=nn.BatchNorm1d(8), fc2=nn.Linear(8, 1), out=nn.Sigmoid())


def bce(model, batch):
    return F.binary_cross_entropy(model(batch[0]), (batch[1] > 0).float())


def test_a_loss_that_raises_on_nan(tmp_path):
    incident = assert_skips(lambda: Job(probabilities, loss=bce), tmp_path, lambda: poisoned(20, 5), (5,))
    assert (incident.kind, incident.phase) == ("step_error", "input")


def test_a_last_batch_too_short_for_its_statistic(tmp_path):
    def data():
        return [*batches(14), batches(1, size=1)[0]]

    def standardised(model, batch):
        output = model(batch[0])
        return F.mse_loss(output / output.std(), batch[1])

    incident = assert_skips(lambda: Job(mlp, loss=standardised), tmp_path / "a", data, (14, 29, 44), epochs=3)
    assert (incident.phase, incident.operation) == ("loss", "std")
    assert "drop_last" in assert_skips(Job, tmp_path / "b", data, (14, 29), epochs=2).message


def test_a_step_that_writes_to_its_batch_and_to_the_runs_state(tmp_path):
    job, first_time, seen = Job(), once(), []

    def step(batch):
        job.run.state["samples"] = job.run.state.get("samples", 0) + len(batch["x"])
        x = batch.pop("x").mul_(2)
        seen.append(x.clone())
        return job.step((x * NAN if job.run.index == 8 and first_time() else x, batch["y"]))

    list(job.watch(tmp_path).train(step, [{"x": x, "y": y} for x, y in batches(10)]))
    assert job.actions == ["retry"]
    assert all(torch.equal(again, seen[8]) for again in seen[9:-1])
    assert job.run.state == {"samples": 240}


def test_the_epoch_ends_although_its_last_batch_was_skipped(tmp_path):
    job, ends = Job(), []
    job.guarded(tmp_path, poisoned(12, 11), steps=24, on_epoch_end=ends.append)
    assert ends == [0, 1]


def test_a_one_shot_stream_goes_on_forward(tmp_path):
    job = Job(loss=loss_that_lands)
    job.guarded(tmp_path, iter(poisoned(30, 10, part=1)), {"snapshot.time_share": 1e-9}, steps=30)
    (incident,) = job.incidents
    assert "skip" in incident.actions
    assert ("cannot be rewound" in incident.message) == ("rollback" in incident.actions)
    assert len(job.indices) == 29
    assert all(parameter.isfinite().all() for parameter in job.model.parameters())


def skip_on_rank_one(rank, folder, place, options):
    def data():
        return poisoned(16, *([place] if rank == 1 else []), seed=rank, **options.get("poison", {}))

    def job():
        wrap = lambda model: DistributedDataParallel(model, **options.get("ddp", {}))  # noqa: E731
        return Job(wrap=wrap, **options.get("job", {}))

    incident = assert_skips(job, folder, data, (place,))
    return incident.rank, incident.id


@pytest.mark.parametrize(
    ("world_size", "place", "options"),
    [
        (2, 9, {}),
        (2, 9, {"ddp": {"gradient_as_bucket_view": True, "find_unused_parameters": True}}),
        (2, 12, {"poison": {"value": 1e6, "part": 1}}),
        (2, 9, {"poison": {"part": 1}, "job": {"loss": loss_that_lands}}),
        (2, 9, {"job": {"model": probabilities, "loss": bce}}),
        (2, 0, {"job": {"model": probabilities, "loss": bce}}),
        (3, 0, {}),
        (3, 9, {"job": {"model": probabilities, "loss": bce}}),
    ],
)
def test_a_bad_batch_on_one_rank_is_skipped_by_all(tmp_path, world_size, place, options):
    results = on_ranks(world_size, skip_on_rank_one, tmp_path, place, options)
    assert {rank for rank, _ in results} == {1}
    assert len(set(results)) == 1


@pytest.mark.parametrize("first_layer", sorted(FIRST_LAYERS.keys() - {"lazy"}))
@pytest.mark.parametrize("places", [[0], [0, 1]])
def test_a_layer_that_initialises_itself_does_so_from_the_first_good_batch(tmp_path, first_layer, places):
    assert_skips(lambda: Job(lambda: flow(first_layer)), tmp_path, lambda: poisoned(12, *places), places)


def in_one_buffer(data):
    """Yield each batch in the same tensors, as a loader with a staging buffer does."""
    slots = [torch.empty_like(part) for part in data[0]]
    for batch in data:
        yield [slot.copy_(part) for slot, part in zip(slots, batch, strict=True)]


def test_batches_that_are_read_ahead_outlive_a_reused_buffer(tmp_path):
    assert_skips(Job, tmp_path, lambda: in_one_buffer(poisoned(20, 8, 9, 10)), [8, 9, 10])
