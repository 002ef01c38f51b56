"""Copies of the state go to pinned memory, which goes back, and fingerprints take few kernels."""

import gc
import threading

import pytest
import torch
from torch import nn

from guard.config.schema import SnapshotConfig
from guard_agents.comm.collectives import Collectives
from guard_agents.model.state_tree import live_tree
from guard_agents.model.watched import Watched
from guard_agents.restore.host_copy import host_copy, size_of
from guard_agents.restore.memory_tier import Reach
from guard_agents.restore.snapshotter import Snapshotter
from guard_agents.tensors.fingerprint import fingerprints
from guard_agents.tensors.stored_fingerprint import stored_fingerprint
from tests import imitation
from tests.support.device_job import on_each_device, on_gpus

MIB = 1 << 20
ROW = 1021


def counted(length, dtype, device="cpu"):
    return (torch.arange(length) * 7919 % 1009).to(device, dtype)


def snapshots_of(model, memory=None):
    """Return the snapshotter, and a function that takes the snapshot of a step."""
    watched = Watched([model])
    snapshotter = Snapshotter(SnapshotConfig(memory=memory), watched, Collectives(watched.device))
    return snapshotter, lambda step: snapshotter.take(step, live_tree(watched), Reach())


def stack_of_layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(300, 300) for _ in range(9))).cuda()


@on_each_device
def test_copies_are_pinned_and_keep_their_fingerprints(device):
    tensors = [torch.randn(1100, 1000, device=device).to(kind) for kind in (torch.float32, torch.bfloat16)]
    tensors += [tensors[0].t(), tensors[1] > 0, tensors[1][0, 0], tensors[1][:0]]
    copies = host_copy({"tensors": tensors})["tensors"]
    assert fingerprints(copies) == fingerprints(tensors)
    assert device != "cuda" or all(copy.is_pinned() for copy in copies[:-1])


@on_each_device
def test_the_fingerprints_in_files_stay_what_they_were(device):
    cases = [(5000, torch.float32), (ROW * 1024 + 7, torch.bfloat16), (2_300_000, torch.uint8)]
    found = [stored_fingerprint(counted(length, dtype).to(device)) for length, dtype in cases]
    assert found == [8584434661823741952, -9196852700343934130, 5020140085262367940]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32])
@pytest.mark.parametrize("length", [ROW, 3 * ROW + 5, (ROW + 2) * ROW + 5])
def test_flipped_bits_and_moved_values_change_a_fingerprint(dtype, length):
    original = counted(length, dtype)
    top_bit = torch.iinfo(dtype).min or 128
    variants = [original, original ^ top_bit, original.roll(1), original.roll(ROW + 3)]
    for places in ([0], [-1], [length // 2], [1, 2], [3, min(3 + ROW, length - 1)]):
        variants.append(original.clone())
        variants[-1][places] ^= top_bit
    assert len(set(fingerprints(variants))) == len(variants)


@pytest.mark.imitation
def test_a_fingerprint_takes_no_more_kernels_or_memory_for_more_bytes():
    def cost(elements):
        tensors = [torch.zeros(elements, dtype=torch.bfloat16, device="cuda") for _ in range(3)]
        fingerprints(tensors[:1])
        torch.cuda.reset_peak_memory_stats()
        before = imitation.counts()
        fingerprints(tensors)
        after = imitation.counts()
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < MIB
        return after.kernels - before.kernels, after.waits - before.waits

    kernels, waits = cost(2 * MIB)
    assert cost(16 * MIB) == (kernels, waits) and kernels <= 3 * 4 + 12 and waits == 1


@pytest.mark.imitation
def test_a_snapshot_waits_once_and_pins_what_it_needs_until_any_thread_drops_it():
    def work(rank):
        model = stack_of_layers()
        snapshotter, take = snapshots_of(model)
        before = imitation.counts()
        with imitation.waits() as waits:
            size = size_of(take(0))
        after = imitation.counts()
        assert len(waits) == 1 and after.bytes_to_pageable == before.bytes_to_pageable
        assert size <= after.pinned_bytes - before.pinned_bytes < 1.01 * size
        dropper = threading.Thread(target=snapshotter.tier.give_way)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            dropper.start()
            dropper.join()
            model[0].weight.detach().add_(1)
        assert imitation.counts().pinned_bytes <= before.pinned_bytes
        return imitation.contexts()

    def on_the_second_gpu(rank):
        torch.distributed.destroy_process_group()
        return rank and work(rank)

    assert on_gpus(2, on_the_second_gpu)[1] == [1]


@pytest.mark.imitation
def test_replicas_go_to_shared_memory_that_is_pinned_and_given_back():
    def work(rank):
        model = stack_of_layers()
        snapshotter, take = snapshots_of(model, memory=5 * MIB)
        before = imitation.counts().pinned_bytes
        for step in range(4):
            model[0].weight.data += 1
            weight = take(step)["models"]["model"]["0.weight"]
            assert weight.is_pinned() and weight.equal(model[0].weight.cpu())
        assert snapshotter.tier.kept[-1].image.segment is not None
        del weight
        snapshotter.tier.clear()
        gc.collect()
        return imitation.counts().pinned_bytes - before

    assert max(on_gpus(2, work)) < 4096
