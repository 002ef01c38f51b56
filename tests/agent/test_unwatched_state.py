"""What a module carries between steps is taken back with it, and an average that we lack is named."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from guard_agents.model.copies import find_copies
from guard_agents.model.watched import Watched
from tests.support.training import NAN, Job, assert_same_bits, batches, mlp, mse


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out, self.state = nn.LSTMCell(6, 4), nn.Linear(4, 1), None

    def forward(self, x):
        self.state = self.cell(x, self.state and tuple(each.detach() for each in self.state))
        return self.out(self.state[0])


class RunningMean(nn.Module):
    """Its count belongs to its sum, which is written to in place."""

    def __init__(self):
        super().__init__()
        self.out, self.total, self.count = nn.Linear(6, 1), torch.zeros(6), 0

    def forward(self, x):
        self.total += x.mean(0)
        self.count += 1
        return self.out(x - self.total / self.count)


class Memory(nn.Module):
    """It makes its attribute on first use."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(6, 1)

    def forward(self, x):
        recent = vars(self).setdefault("recent", [])
        recent[:] = [*recent[-2:], x.mean(0)]
        return self.out(x + sum(recent))


def poisoned(*places):
    data = batches(14)
    for place in places:
        data[place][0][1, 1] = NAN
    return data


@pytest.mark.parametrize("model", [Recurrent, RunningMean, Memory])
def test_a_skip_and_a_resume_leave_no_trace_in_it(tmp_path, model):
    expected = Job(model).plain(poisoned(), without={0, 5, 11})
    Job(model).guarded(tmp_path, poisoned(0, 5, 11), steps=9)
    job = Job(model)
    assert_same_bits(job.guarded(tmp_path, poisoned(0, 5, 11)), expected)
    assert job.actions == ["skip"] * 3


@pytest.mark.parametrize("model", [Recurrent, RunningMean, Memory])
def test_a_replay_from_a_restore_point_begins_with_it_as_it_was(tmp_path, model):
    def step(batch):
        loss = Job.step(job, batch)
        return loss * batch[2]  # it fails only after its update has landed

    data = [(x, y, NAN if place == 6 else 1) for place, (x, y) in enumerate(batches(10))]
    expected, job = Job(model).plain(data, without={6}), Job(model)
    job.step = step
    assert_same_bits(job.guarded(tmp_path, data), expected)


def test_state_outside_any_module_gets_advice(tmp_path):
    def loss(model, batch):
        held[0] = 0.9 * held[0] + 0.1 * batch[0].mean()
        return mse(model, batch) + 0 * held[0]

    job, held = Job(mlp, loss=loss), [torch.tensor(NAN)]
    with pytest.raises(Exception, match=r"keep it in `run\.state`"):
        job.guarded(tmp_path, poisoned())


class ShadowEMA:
    def __init__(self, model):
        self.shadows = [each.detach().clone() for each in model.parameters()]

    def parameters(self):
        return self.shadows

    def state_dict(self):
        return {"shadows": self.shadows}

    def load_state_dict(self, state):
        self.shadows[:] = state["shadows"]


@pytest.mark.parametrize(
    ("make", "how", "named"),
    [
        (copy.deepcopy, "forgotten", ["`Sequential`"]),
        (ShadowEMA, "watched", []),
        (copy.deepcopy, "frozen", []),
    ],
)
def test_an_average_is_named_once_it_has_been_left_behind(tmp_path, make, how, named):
    @torch.no_grad()
    def update():
        for average, weight in zip(averaged.parameters(), job.model.parameters(), strict=True):
            average.lerp_(weight, 0.0 if how == "frozen" else 0.1)

    job = Job(mlp)
    averaged, job.after_update = make(job.model), update
    job.extras = [averaged] * (how == "watched")
    job.guarded(tmp_path, poisoned(5))
    messages = [each.message for each in job.incidents if each.kind == "unwatched_state"]
    assert len(messages) == len(named) and all(map(str.__contains__, messages, named))


def test_the_search_for_copies_passes_over_a_compilers_symbolic_tensors():
    job = Job(mlp)
    mode = FakeTensorMode(shape_env=ShapeEnv())
    fakes = [mode.from_tensor(weight.detach(), static_shapes=False) for weight in job.bare.parameters()]
    copies = find_copies(Watched([job.model, job.optimizer]), in_containers=True)
    assert not any(tensor is fakes[0] for each in copies for tensor in each.tensors())
