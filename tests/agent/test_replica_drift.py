"""Two replicas get the same gradients for a long time, and round their updates differently."""

import pytest
import torch

from guard_agents.audits.drift import Drift, sketch


def plainly(weight, update, luck):
    return (weight.float() * 0.9999 - update).to(weight.dtype)


def in_another_order(weight, update, luck):
    return (weight.float() - (1e-4 * weight.float() + update)).to(weight.dtype)


def with_a_half_precision_update(weight, update, luck):
    return plainly(weight, update.bfloat16().float(), luck)


def stochastically(weight, update, luck):
    bits = plainly(weight.float(), update, luck).view(torch.int32)
    bits = (bits + torch.randint(2**16, bits.shape, generator=luck, dtype=torch.int32)) & -(2**16)
    return bits.view(torch.float32).to(weight.dtype)


@pytest.mark.parametrize(
    ("dtype", "apply", "corruption"),
    [
        (torch.float32, in_another_order, 1e-3),
        (torch.float32, with_a_half_precision_update, 0.05),
        (torch.float16, in_another_order, 0.2),
        (torch.bfloat16, in_another_order, 1.0),
        (torch.bfloat16, stochastically, 50.0),
    ],
)
def test_thousands_of_steps_of_rounding_are_explained_and_a_corruption_is_not(dtype, apply, corruption):
    luck, drift = torch.Generator().manual_seed(0), Drift()
    mine = theirs = (0.1 * torch.randn(32, 16, generator=luck)).to(dtype)
    drift.accept(None, mine, trained=False)
    for step in range(1, 3001):
        update = 1e-3 * torch.randn(32, 16, generator=luck)
        mine = plainly(mine, update, luck)
        theirs = apply(theirs, update, luck)
        if step % 100 == 0:
            gap = sketch(mine) - sketch(theirs)
            assert drift.explains(gap, mine, step, step - 100), step
            drift.accept(gap, mine, trained=True)
    assert not torch.equal(mine, theirs)
    theirs[3, 3] += corruption
    assert not drift.explains(sketch(mine) - sketch(theirs), mine, 3010, 3000)


def test_a_slight_change_of_a_whole_tensor_is_not_explained_where_replicas_were_equal():
    weight, drift = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)), Drift()
    drift.accept(None, weight, trained=True)
    weight = weight + 0.01
    assert not drift.explains(sketch(weight) - sketch(weight * 1.001), weight, 200, 100)
