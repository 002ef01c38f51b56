"""An exception that follows one batch costs that batch. Any other propagates, and loses no progress."""

import contextlib
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributions import Exponential
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import guard
from guard_agents.step import errors
from tests.support.ranks import on_ranks
from tests.support.training import NAN, Job, assert_same_bits, batches, mlp, mse, once


def misshapen(count, *places, seed=0):
    """These batches' targets do not fit the model's outputs, which shows after the forward pass."""
    return [(x, y[:5] if place in places else y) for place, (x, y) in enumerate(batches(count, seed))]


def strict_mse(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def job(model=None, **options):
    return Job(*[model] * bool(model), **{"loss": strict_mse, **options})


class Files(TensorDataset):
    def __init__(self, *corrupt, seed=0):
        super().__init__(*batches(1, seed, size=96)[0])
        self.corrupt = corrupt

    def __getitem__(self, index):
        if index in self.corrupt:
            raise OSError(f"file {index} is truncated")
        return super().__getitem__(index)


def skips(guarded):
    return [each.step for each in guarded.incidents if each.actions == ("skip",)]


@pytest.mark.parametrize("bad", [(0,), (4, 5), (11,)])
def test_a_batch_that_raises_is_skipped_without_a_trace(tmp_path, bad):
    expected, guarded = job().plain(misshapen(12), without=bad), job()
    assert_same_bits(guarded.guarded(tmp_path, misshapen(12, *bad)), expected)
    assert skips(guarded) == list(bad)
    assert "RuntimeError: The size of tensor a (24) must match" in guarded.incidents[0].message
    assert guarded.incidents[0].source.startswith("test_raising_batches.py:")


def test_the_activations_of_a_batch_that_did_not_fit_are_let_go(tmp_path):
    held = weakref.WeakSet()

    def loss(model, batch):
        activations = model(batch[0])
        if len(held) or len(batch[1]) == 5:
            held.add(activations)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9 GiB")
        return (activations - batch[1]).square().mean()

    expected, guarded = job().plain(misshapen(9), without={4}), job(loss=loss)
    assert_same_bits(guarded.guarded(tmp_path, misshapen(9, 4)), expected)
    assert "make the batches smaller" in guarded.incidents[0].message


def test_a_batch_that_fits_the_second_time_is_kept_and_no_host_is_blamed(tmp_path):
    def loss(model, batch):
        if guarded.run.index == 3 and is_first():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return strict_mse(model, batch)

    expected, guarded, is_first = job().plain(batches(6)), job(loss=loss), once()
    assert_same_bits(guarded.guarded(tmp_path, batches(6)), expected)
    assert [(each.actions, each.host) for each in guarded.incidents] == [(("retry",), None)]


def test_too_many_batches_that_raise_halt(tmp_path):
    guarded = job()
    with pytest.raises(guard.Halted, match=r"(?s)must match.*too many batches raise"):
        guarded.guarded(tmp_path, misshapen(40, *range(1, 40, 2)))
    assert "lower_lr" not in guarded.actions


@pytest.mark.parametrize("moment", ["before_update", "after_update"])
@pytest.mark.parametrize("repeats", [True, False])
def test_any_other_error_propagates_after_the_last_sound_state_is_saved(tmp_path, moment, repeats):
    def fail():
        if first.run.index == 7 and (is_first() or repeats):
            raise error

    first, error, is_first = job(), LookupError("no such key"), once()
    setattr(first, moment, fail)
    with pytest.raises(LookupError) as raised:
        first.guarded(tmp_path, batches(12))
    assert raised.value is error and error.__context__ is None and first.incidents == []
    expected, second = job().plain(batches(12)), job()
    assert_same_bits(second.guarded(tmp_path, batches(12)), expected)
    assert second.indices == list(range(7, 12))


@pytest.mark.parametrize("config", [{"on_step_error": "raise"}, {"mode": "observe"}])
def test_skipping_can_be_turned_off(tmp_path, config):
    with pytest.raises(RuntimeError, match="must match"):
        job().guarded(tmp_path / "step", misshapen(8, 4), config)
    with pytest.raises(OSError, match="file 50"):
        job().guarded(tmp_path / "loader", DataLoader(Files(50), 8), config)


def test_an_error_of_the_device_is_never_skipped(tmp_path):
    def loss(model, batch):
        calls.append(guarded.run.index)
        if len(batch[1]) == 5:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return mse(model, batch)

    guarded, calls = job(loss=loss), []
    with pytest.raises(RuntimeError, match="device-side"):
        guarded.guarded(tmp_path, misshapen(8, 4))
    assert calls == list(range(5))


@pytest.mark.parametrize(("kind", "workers"), [(DataLoader, 0), (DataLoader, 2), (StatefulDataLoader, 0)])
def test_samples_that_cannot_be_read_cost_their_batches_also_across_a_resume(tmp_path, kind, workers):
    def loader(*corrupt):
        return kind(Files(*corrupt), 8, num_workers=workers)

    expected = job().plain(loader(), steps=15, without={0, 6, 11, 12})
    job().guarded(tmp_path, loader(3, 50, 95), steps=8)
    resumed = job()
    assert_same_bits(resumed.guarded(tmp_path, loader(3, 50, 95), steps=15), expected)
    assert skips(resumed) == [0, 6, 11, 12]
    assert "loading the batch raised OSError: file 50 is truncated" in resumed.incidents[1].message


def test_an_unreadable_batch_does_not_disturb_the_diagnosis_of_the_one_before(tmp_path):
    files = Files(50)
    files.tensors[0][44] = NAN
    expected, guarded = job().plain(DataLoader(Files(), 8), without={5, 6}), job()
    assert_same_bits(guarded.guarded(tmp_path, DataLoader(files, 8)), expected)
    assert [each.kind for each in guarded.incidents] == ["non_finite", "step_error"]


class Stream(IterableDataset):
    def __init__(self, files):
        self.files = files

    def __iter__(self):
        return (self.files[index] for index in range(len(self.files)))


@pytest.mark.parametrize("files", [Files(*range(48, 96)), Stream(Files(50))], ids=["storage gone", "stream"])
def test_data_that_cannot_go_on_raises_after_a_save(tmp_path, files):
    with pytest.raises(OSError, match="is truncated"):
        job().guarded(tmp_path, DataLoader(files, 8))
    mended = DataLoader(Stream(Files()) if isinstance(files, Stream) else Files(), 8)
    expected, resumed = job().plain(mended), job()
    assert_same_bits(resumed.guarded(tmp_path, mended), expected)
    assert resumed.indices[0] == 6


def test_a_rate_that_is_learnt_past_zero_halts_one_step_before(tmp_path):
    class Waits(nn.Module):
        def __init__(self):
            super().__init__()
            self.rate = nn.Parameter(torch.tensor(0.605))

        def forward(self, x):
            return Exponential(self.rate, validate_args=True).rate + x.mean()

    guarded = Job(Waits, lambda each: torch.optim.SGD(each, 0.01), lambda model, batch: model(batch[0]))
    with pytest.raises(guard.Halted, match=r"`rate` of `Exponential` breaks the constraint GreaterThan"):
        guarded.guarded(tmp_path, batches(90), {"max_remedies": 0})
    assert 0 < guarded.bare.rate < 0.01


def test_all_ranks_skip_together(tmp_path):
    def averaged(model, batch):
        loss = strict_mse(model, batch)
        dist.all_reduce(loss.detach().clone())
        return loss

    def train(rank):
        def skipped(name, data, clean, without, **options):
            expected, guarded = job(**options).plain(clean, without=without), job(**options)
            assert_same_bits(guarded.guarded(tmp_path / name, data), expected)
            assert skips(guarded) == sorted(without), name

        clean, files = misshapen(10, seed=rank), DataLoader(Files(seed=rank), 8)
        skipped("one rank", misshapen(10, *[(0, 5), (6, 8)][rank], seed=rank), clean, {0, 5, 6, 8})
        skipped("own collective", misshapen(10, 5, seed=rank), clean, {5}, loss=averaged)
        skipped("sharded", misshapen(10, 5, seed=rank), clean, {5}, model=mlp, wrap=fully_shard)
        corrupt = DataLoader(Files(*[50] * rank, seed=rank), 8)
        skipped("loader", corrupt, files, {6}, loss=averaged)
        skipped("sharded loader", corrupt, files, {6}, model=mlp, wrap=fully_shard)
        with pytest.raises(RuntimeError if rank else guard.GuardError, match="must match"):
            job().guarded(tmp_path / "bug", misshapen(12, *range(4, 12 * rank), seed=rank))
        return job().watch(tmp_path / "bug").index

    assert on_ranks(2, train) == [4, 4]


@pytest.mark.slow
def test_a_rank_does_not_stand_in_for_the_scripts_own_collective(tmp_path):
    def train(rank):
        errors._RAISING_TOGETHER_SECONDS = 0.1
        guarded = job()
        guarded.after_update = lambda: dist.all_reduce(torch.ones(1))
        with pytest.raises(RuntimeError, match="must match") if rank else contextlib.suppress(RuntimeError):
            guarded.guarded(tmp_path, misshapen(10, *[5] * rank, seed=rank))
        dist.destroy_process_group()
        return guarded.indices

    assert on_ranks(2, train, may_die=True)[1] == list(range(5))


def test_a_batch_that_no_longer_loads_is_left_out_of_a_replay(tmp_path, caplog):
    def loss(model, batch):  # finite gradients, so the update lands and only a replay can take it back
        if guarded.run is not None and guarded.run.index == 5 and not files.corrupt:
            files.corrupt = (20,)
            return mse(model, batch) + NAN
        return mse(model, batch)

    files, steady = Files(), lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)
    expected = job(mlp, schedule=steady).plain(DataLoader(Files(), 8), without=(2,))
    guarded = job(mlp, loss=loss, schedule=steady)
    bits = guarded.guarded(tmp_path, DataLoader(files, 8), {"snapshot.memory": 0})
    assert_same_bits(bits[:2], expected[:2])
    assert "the batch of step 2 loaded before, but not for a replay" in caplog.text
