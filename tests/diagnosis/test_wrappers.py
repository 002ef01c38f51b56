"""Diagnosis sees through DDP, activation checkpointing and `torch.compile`, and leaves no trace."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.support.faults import around, first_of_skips, halt_at_once, halt_of, line_of, root_of_squares
from tests.support.ranks import on_ranks
from tests.support.training import NAN, Job, assert_same_bits, batches, mse, once


def magnitude(x):
    return x.square().sqrt()


def unit_length(x):
    return x / x.norm(dim=1, keepdim=True)


class Recomputed(torch.nn.Module):
    def __init__(self, model, reentrant):
        super().__init__()
        self.model, self.reentrant = model, reentrant

    def forward(self, x):
        return checkpoint(self.model[1:], self.model.fc1(x), use_reentrant=self.reentrant)


def with_a_checkpoint_wrapper(model):
    model.act = checkpoint_wrapper(model.act)
    return model


def with_a_blank_sample(blank=True, seed=0):
    data = batches(8, seed)
    data[4][0][2] *= not blank
    return data


FAULTS = pytest.mark.parametrize(("activation", "phase"), [(magnitude, "backward"), (unit_length, "forward")])


@FAULTS
@pytest.mark.parametrize(
    ("wrap", "where"),
    [
        (lambda model: Recomputed(model, reentrant=False), "model.act"),
        (lambda model: Recomputed(model, reentrant=True), "model.act"),
        (with_a_checkpoint_wrapper, "act"),
        (lambda model: torch.compile(model, backend="aot_eager"), "act"),
    ],
    ids=["checkpoint", "reentrant checkpoint", "checkpoint wrapper", "compile"],
)
def test_a_wrapped_model(tmp_path, wrap, where, activation, phase):
    def job():
        return Job(around(activation, bias=False), wrap=wrap)

    incident = first_of_skips(job, tmp_path, with_a_blank_sample(), (4,))
    assert (incident.phase, incident.where, incident.source) == (phase, where, line_of(activation, "return"))


@pytest.mark.slow
@pytest.mark.extra
def test_a_whole_step_that_inductor_compiled(tmp_path):
    def job():
        made = Job(around(magnitude, bias=False))
        made.loss = torch.compile(mse)
        return made

    incident = first_of_skips(job, tmp_path, with_a_blank_sample(), (4,))
    assert (incident.phase, incident.where, incident.operation) == ("backward", "act", "sqrt")


def test_the_rank_of_a_backward_fault_is_found_although_ddp_spreads_it(tmp_path):
    def scenario(rank):
        def job():
            wrap = lambda model: DistributedDataParallel(with_a_checkpoint_wrapper(model))  # noqa: E731
            return Job(around(magnitude, bias=False), wrap=wrap)

        skipped = first_of_skips(job, tmp_path / "skip", with_a_blank_sample(rank == 1, rank), (4,))
        halted = halt_at_once(Job(around(root_of_squares)), tmp_path / "halt", batches(8, rank))
        return skipped, halted

    first, second = on_ranks(2, scenario)
    assert first == second
    assert [(each.phase, each.where) for each in first] == [("backward", "act")] * 2
    assert (first[0].rank, first[1].source) == (1, line_of(root_of_squares, "sqrt"))


@pytest.mark.parametrize("phase", ["loss", "backward"])
def test_a_transient_fault_is_retried_and_put_down_to_its_rank(tmp_path, phase):
    def scenario(rank):
        data, first_time = batches(10, rank), once()
        expected = Job().plain(data)

        def glitchy(model, batch):
            loss = mse(model, batch)
            glitch = NAN if rank == 1 and job.run.index == 6 and first_time() else 1.0
            if phase == "backward":
                loss.register_hook(lambda gradient: gradient * glitch)
            return loss * glitch if phase == "loss" else loss

        job = Job(loss=glitchy)
        assert_same_bits(job.guarded(tmp_path, data), expected)
        assert job.indices == list(range(10))
        return job.incidents

    (incident,), _ = on_ranks(2, scenario)
    assert (incident.step, incident.rank, incident.actions) == (6, 1, ("retry",))
    assert incident.host
    assert "suspect its hardware" in incident.message


def test_a_step_that_does_not_repeat_never_blames_its_host(tmp_path):
    unwatched = torch.Generator().manual_seed(0)

    def noisy(model, batch):
        return mse(model, batch) + 0.01 * (torch.rand((), generator=unwatched) - 0.05).log()

    job = Job(loss=noisy)
    job.guarded(tmp_path, batches(120))
    retried = [each for each in job.incidents if each.actions == ("retry",)]
    assert len(retried) >= 3
    assert all(each.host is None and "random generator" in each.message for each in retried)
    assert "faulty_host" not in [each.kind for each in job.incidents]


def test_transient_faults_that_keep_coming_halt(tmp_path):
    seen = set()

    def fails_the_first_time(model, batch):
        is_new = job.run.index not in seen
        seen.add(job.run.index)
        return mse(model, batch) * (NAN if is_new else 1)

    job = Job(loss=fails_the_first_time)
    assert "at random" in halt_of(job, tmp_path, batches(40), {"repro.max_size": 0}).message
    assert job.actions == ["retry"] * 20 + ["halt"]


@pytest.mark.parametrize("error", [KeyError("label"), AssertionError("a wrong shape"), ValueError("got nan")])
def test_an_error_with_no_bad_value_behind_it_propagates_unchanged(tmp_path, error):
    def loss(model, batch):
        if job.run.index == 3:
            raise error
        return mse(model, batch)

    job = Job(loss=loss)
    with pytest.raises(type(error)) as raised:
        job.guarded(tmp_path, batches(6))
    assert raised.value is error
    assert job.incidents == []
