"""The digest that decides whether a survivor's model may stand in for a lost rank's."""

import pytest
import torch

from guard_agents.failover.digest import quick_digest

WRITES = {
    "one element": lambda weight: weight[17, 5].mul_(3),
    "two signs": lambda weight: weight[17, 5:7].neg_(),
    "two rows swapped": lambda weight: weight.copy_(weight[[1, 0, *range(2, len(weight))]]),
    "rolled within the rows": lambda weight: weight.copy_(weight.roll(1, 1)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("write", WRITES)
def test_it_shows_a_write_through_data(dtype, write):
    weight = (1000 * torch.randn(300, 200, generator=torch.Generator().manual_seed(0))).to(dtype)
    tensors = [torch.tensor(3.0), torch.ones(4, dtype=torch.bool), torch.empty(0), weight]
    before = quick_digest(tensors)()
    assert quick_digest([tensor.clone() for tensor in tensors])() == before
    WRITES[write](weight.data)
    assert quick_digest(tensors)() != before


def test_it_shows_two_counts_that_have_changed_places():
    weight = torch.ones(3, 2)
    counts = [torch.tensor(3.0), torch.tensor(4.0)]
    assert quick_digest([weight, *counts])() != quick_digest([weight, *reversed(counts)])()
