"""When diagnosis cannot run, or has little to go on, a bad batch still costs only that batch."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

import guard
from tests.support.ranks import on_ranks
from tests.support.training import NAN, Job, assert_same_bits, batches, layers, mlp, mse


def poisoned(count, *places, seed=0):
    data = batches(count, seed)
    for place in places:
        data[place][0][3, 2] = NAN
    return data


def without_weight(count, *places):
    """The inputs are sound, so only other batches can show that the fault is the batch's."""
    return [(x, y, torch.tensor(float(place not in places))) for place, (x, y) in enumerate(batches(count))]


def weighted_mean(model, batch):
    return mse(model, batch) * batch[2] / batch[2]


class Attends(nn.Module):
    def forward(self, hidden):
        heads = hidden.detach().view(1, 1, -1, 8)
        return hidden + flex_attention(heads, heads, heads).view_as(hidden)


class RoundsToFloat8(nn.Module):
    def forward(self, hidden):
        return hidden + (hidden.to(torch.float8_e4m3fn).float() - hidden).detach()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("middle", [Attends, RoundsToFloat8])
def test_the_probe_sees_past_operations_that_it_cannot_read(tmp_path, middle):
    def job():
        return Job(lambda: layers(fc1=nn.Linear(6, 24), middle=middle(), fc2=nn.Linear(24, 1)))

    expected, guarded = job().plain(poisoned(8, 5), without={5}), job()
    assert_same_bits(guarded.guarded(tmp_path, poisoned(8, 5)), expected)
    is_traced = middle is RoundsToFloat8 or hasattr(TorchDispatchMode, "supports_higher_order_operators")
    assert [(each.step, each.phase) for each in guarded.incidents] == [(5, "input" if is_traced else "loss")]


def short_of_memory_under_the_probe(model, batch):
    loss = mse(model, batch)
    if _get_current_dispatch_mode() is not None:
        raise torch.OutOfMemoryError("tried to allocate 3 GiB")
    return loss


@pytest.mark.parametrize(("wrap", "on"), [(None, {1}), (None, {0, 1}), (fully_shard, {0, 1})])
def test_an_experiment_that_raises_is_inconclusive_on_all_ranks(tmp_path, wrap, on):
    def train(rank):
        loss = short_of_memory_under_the_probe if rank in on else mse
        data = poisoned(10, *[6] * (rank == 0), seed=rank)
        expected, job = Job(mlp, wrap=wrap).plain(data, without={6}), Job(mlp, loss=loss, wrap=wrap)
        assert_same_bits(job.guarded(tmp_path, data), expected)
        return [(each.step, each.actions, each.message) for each in job.incidents]

    ((step, actions, message),), other = on_ranks(2, train)
    assert (step, actions) == (6, ("skip",)) and other == [(step, actions, message)]
    assert "could not run (OutOfMemoryError: tried to allocate 3 GiB)" in message


def test_a_sharded_job_that_would_go_on_is_never_probed(tmp_path):
    def train(rank):
        data = batches(45, seed=rank)
        data[40][1].mul_(1e6)
        job = Job(mlp, loss=short_of_memory_under_the_probe if rank else mse, wrap=fully_shard)
        job.guarded(tmp_path, data)
        return job.indices[-1], [(each.step, each.actions) for each in job.incidents]

    assert on_ranks(2, train) == [(44, [(40, ("skip",))])] * 2


def test_a_batch_is_skipped_when_no_replay_can_run(tmp_path):
    calls = []

    def refuses_every_replay(model, batch):
        calls.append(job.run.index)
        if job.run.index <= max(calls[:-1], default=-1) or len(calls) - calls.index(calls[-1]) > 1:
            del calls[-1]
            raise MemoryError
        return weighted_mean(model, batch)

    data = without_weight(8, 7)
    expected, job = Job(loss=weighted_mean).plain(data, without={7}), Job(loss=refuses_every_replay)
    assert_same_bits(job.guarded(tmp_path, data), expected)
    assert job.actions == ["skip"]
    assert "pass" not in job.incidents[0].message


def test_an_error_of_the_device_is_not_taken_for_an_obstacle(tmp_path):
    def fails_under_the_probe(model, batch):
        if _get_current_dispatch_mode() is not None:
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        return mse(model, batch)

    with pytest.raises(RuntimeError, match="ECC"):
        Job(loss=fails_under_the_probe).guarded(tmp_path, poisoned(8, 5))


@pytest.mark.parametrize("bad", [(29,), (28, 29), (27, 28, 29), (0,), (0, 29)])
@pytest.mark.parametrize("is_resumed", [False, True])
def test_bad_batches_at_the_edges_of_an_epoch(tmp_path, bad, is_resumed):
    data, left_out = without_weight(30, *bad), {place + start for place in bad for start in (0, 30)}
    expected = Job(loss=weighted_mean).plain(data, steps=40, without=left_out)
    if is_resumed:
        Job(loss=weighted_mean).guarded(tmp_path, data, steps=bad[0] or 30)
    job = Job(loss=weighted_mean)
    assert_same_bits(job.guarded(tmp_path, data, steps=40), expected)
    assert set(job.actions) == {"skip"}


def test_a_fault_on_every_batch_of_a_tiny_dataset_still_halts(tmp_path):
    job = Job(loss=weighted_mean)
    before = job.bits()[0]
    with pytest.raises(guard.Halted):
        job.guarded(tmp_path, without_weight(1, 0), steps=100)
    assert_same_bits(job.bits()[0], before)
