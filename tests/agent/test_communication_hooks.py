"""DDP's PowerSGD hook carries a part of each gradient into the next step."""

from functools import partial

from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from guard_agents.diagnosis import recompute
from tests.support.ranks import on_ranks
from tests.support.training import NAN, Job, assert_same_bits, batches, mlp


def compressing(model):
    wrapper = DistributedDataParallel(model)
    wrapper.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook)
    return wrapper


compressed_job = partial(Job, mlp, wrap=compressing)


def test_no_step_of_a_healthy_run_is_repeated(tmp_path):
    def train(rank):
        data = batches(24, rank)
        recompute.DEFAULT_EVERY = 5
        bits = compressed_job().guarded(tmp_path, data)
        assert_same_bits(bits, compressed_job().plain(data))

    on_ranks(2, train)


def test_a_bad_batch_does_not_stay_in_the_hook_and_a_resume_says_that_it_is_inexact(tmp_path):
    def train(rank):
        data = batches(24, rank)
        if rank == 1:
            data[10][0][0] = NAN
        compressed_job().guarded(tmp_path, data, steps=20)
        job = compressed_job()
        job.guarded(tmp_path, data)
        return [(incident.kind, incident.actions) for incident in job.incidents]

    assert on_ranks(2, train)[0] == [("non_finite", ("skip",)), ("inexact_resume", ())]
