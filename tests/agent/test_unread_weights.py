"""Past its first steps a run reads its weights only where arithmetic cannot vouch for them."""

import pytest
import torch

from guard_agents.step import checks, vigilance
from tests.support.ranks import on_ranks
from tests.support.training import NAN, Job, assert_same_bits, batches, mlp, mse, once


@pytest.fixture(autouse=True)
def as_for_a_large_model(monkeypatch):
    monkeypatch.setattr(vigilance, "_ELEMENTS", 0)


def renormalising(job):
    job.after_update = lambda: job.bare.fc1.weight.data.mul_(0.999)


@pytest.mark.parametrize(
    ("optimizer", "edit", "is_read"),
    [
        (torch.optim.AdamW, None, False),
        (lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9), None, False),
        (lambda parameters: torch.optim.Adam(parameters, eps=1e-30), None, True),
        (torch.optim.RMSprop, None, True),
        (torch.optim.AdamW, renormalising, True),
    ],
)
def test_whose_weights_are_read(tmp_path, monkeypatch, optimizer, edit, is_read):
    counts, norms = [], checks.norms
    monkeypatch.setattr(
        checks, "norms", lambda tensors, device: counts.append(len(tensors)) or norms(tensors, device)
    )
    job = Job(mlp, optimizer)
    edit and edit(job)
    job.guarded(tmp_path, batches(30))
    assert set(counts[:8]) == {4}
    assert set(counts[12:]) == ({4} if is_read else set())


@pytest.mark.parametrize(
    ("write", "action"),
    [(lambda weight: weight.detach().mul_(NAN), "retry"), (lambda weight: weight.data.mul_(NAN), "rollback")],
    ids=["seen by its version", "seen by the next loss"],
)
def test_a_write_to_unread_weights_is_still_taken_back(tmp_path, write, action):
    job, is_first = Job(mlp), once()
    job.after_update = lambda: job.run.index == 20 and is_first() and write(job.bare.fc1.weight)
    assert_same_bits(job.guarded(tmp_path, batches(30)), Job(mlp).plain(batches(30)))
    assert job.actions == [action]


def test_a_write_that_comes_back_is_traced_to_its_own_step(tmp_path):
    job = Job(mlp)
    job.after_update = lambda: job.run.index == 40 and job.bare.fc1.weight.data.mul_(NAN)
    job.guarded(tmp_path, batches(50), {"checkpoint.every": 1000, "snapshot.memory": 0})
    assert (job.incidents[-1].step, job.incidents[-1].phase, job.incidents[-1].actions) == (
        40,
        "optimizer",
        ("skip",),
    )


def test_the_replay_names_the_rank_of_a_spike(tmp_path):
    def scenario(rank):
        vigilance._ELEMENTS = 0
        job = Job(
            mlp,
            loss=lambda model, batch: mse(model, batch) * (1e6 if (rank, job.run.index) == (1, 20) else 1),
        )
        job.guarded(tmp_path, batches(30, rank))
        return [(each.kind, each.rank, each.actions) for each in job.incidents]

    assert on_ranks(2, scenario)[0] == [("gradient_spike", 1, ("skip",))]
