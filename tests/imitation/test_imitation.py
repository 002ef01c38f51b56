"""The imitation behaves as CUDA and NCCL do, where other tests rely on that."""

import os
import threading

import pytest
import torch
import torch.distributed as dist

from tests import imitation
from tests.support.device_job import on_gpus

pytestmark = pytest.mark.imitation


def test_tensors_of_two_devices_do_not_mix():
    assert (torch.ones(3, device="cuda") * torch.tensor(2.0)).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device="cuda") + torch.ones(3)
    imitation.refusals.pop()


def test_reads_and_blocking_copies_are_waits_and_queued_work_is_not():
    with imitation.waits() as waits:
        values = torch.ones(3).to("cuda", non_blocking=True).cumsum(0)
        assert waits == []
        values.sum().item()
        values.nonzero()
        values.to("cpu")
        torch.tensor([1.0], device="cuda")
    assert len(waits) == 4


def test_a_copy_to_pinned_memory_arrives_only_when_the_host_has_waited():
    target, copied = torch.zeros(3, pin_memory=True), torch.cuda.Event()
    target.copy_(torch.ones(3, device="cuda"), non_blocking=True)
    copied.record()
    assert target.sum() == 0
    with imitation.waits() as waits:
        assert copied.query()
    assert target.sum() == 3 and len(waits) == 1


def test_a_device_runs_out_of_memory():
    torch.cuda.empty_cache()
    with imitation.device_memory(imitation.counts().device_bytes + (1 << 30)):
        held = torch.empty(900 << 20, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty_like(held)


def test_noise_changes_last_bits_whatever_the_seed():
    def product():
        torch.manual_seed(0)
        return torch.randn(16, 16, device="cuda") @ torch.randn(16, 16, device="cuda")

    with imitation.noise():
        first, second = product(), product()
    assert product().equal(product()) and not first.equal(second)
    torch.testing.assert_close(first, second, rtol=2e-7, atol=0)


def test_a_graph_does_its_work_at_each_replay_and_not_at_the_capture():
    total, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = 2 * total.add_(1)
    for _ in range(3):
        graph.replay()
    assert (total.tolist(), doubled.tolist()) == ([3, 3], [6, 6])


def test_a_poll_from_another_thread_breaks_a_capture():
    def capture(rank):
        event = torch.cuda.current_stream().record_event()
        with pytest.raises(RuntimeError, match="capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            poller = threading.Thread(target=event.query)
            poller.start()
            poller.join()
        dist.destroy_process_group()

    on_gpus(1, capture)


def test_collectives_give_their_results_and_one_with_a_dead_rank_leaves_its_stream_stuck():
    def work(rank):
        values = torch.full((300_000,), rank + 1.0, device="cuda")
        gathered = values.new_empty(600_000)
        dist.all_gather_into_tensor(gathered, values)
        dist.reduce_scatter_tensor(values, gathered, dist.ReduceOp.AVG)
        dist.all_reduce(values)
        assert values.unique().tolist() == [3]
        if rank == 0:
            os._exit(0)
        dist.all_reduce(values)
        return torch.cuda.current_stream().query(), imitation.contexts(), imitation.counts().communicators

    assert on_gpus(2, work, may_die=True)[1] == (False, [1], 1)
