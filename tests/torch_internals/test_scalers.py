"""A GradScaler's state, taken with no read from the device."""

import torch

from guard_agents.torch_internals.optimizers import scales_left_on_device


def test_the_state_holds_tensors_only_inside_the_block():
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(torch.ones(()))
    usual = scaler.state_dict()
    with scales_left_on_device([scaler]):
        unread = scaler.state_dict()
    assert {key for key, value in unread.items() if torch.is_tensor(value)} == {"scale", "_growth_tracker"}
    assert unread == usual == scaler.state_dict()
    assert type(scaler.get_scale()) is float
