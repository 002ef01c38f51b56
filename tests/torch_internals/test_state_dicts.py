import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp.fully_sharded_data_parallel import FSDP_WRAPPED_MODULE
from torch.nn.utils import parametrizations, prune

from guard_agents.torch_internals import state_dicts


def test_wrappers_put_the_known_parts_into_names():
    layer = nn.Linear(1, 1)
    wrappers = nn.DataParallel(layer), torch.compile(layer, backend="eager"), checkpoint_wrapper(layer)
    parts = {name for wrapper in wrappers for name, _ in wrapper.named_children()}
    assert parts | {FSDP_WRAPPED_MODULE} == state_dicts.WRAPPER_PARTS


@pytest.mark.filterwarnings("ignore")
def test_entries_that_are_no_tensors_have_the_known_keys():
    class Counted(nn.Module):
        def get_extra_state(self):
            return 1

    assert list(Counted().state_dict()) == [state_dicts.EXTRA_STATE]
    assert any(
        key.endswith(state_dicts.PACKED_PARAMS) for key in torch.ao.nn.quantized.Linear(1, 1).state_dict()
    )


def test_spectral_norm_has_the_known_keys():
    keys = parametrizations.spectral_norm(nn.Linear(2, 2, bias=False)).state_dict()
    assert set(keys) == {f"parametrizations.weight.{key}" for key in state_dicts.SPECTRAL_NORM_KEYS.values()}


def test_families_of_layers_are_recognised():
    layers = nn.ConvTranspose1d(1, 1, 1), nn.BatchNorm2d(1), nn.InstanceNorm1d(1), nn.LayerNorm(1)
    assert list(map(state_dicts.is_convolution, layers)) == [True, False, False, False]
    assert list(map(state_dicts.is_batch_or_instance_norm, layers)) == [False, True, True, False]


@pytest.mark.filterwarnings("ignore")
def test_an_observer_has_its_own_loader():
    assert state_dicts.has_own_loader(torch.ao.quantization.PerChannelMinMaxObserver())
    assert not state_dicts.has_own_loader(nn.BatchNorm1d(1))


def test_unsaved_buffers_are_told_from_saved_ones():
    layer = nn.BatchNorm1d(1)
    layer.register_buffer("cache", None, persistent=False)
    assert state_dicts.is_unsaved_buffer(layer, "cache")
    assert not state_dicts.is_unsaved_buffer(layer, "running_mean")


def test_pruning_adds_a_hook_and_keeps_an_rnns_order():
    rnn = nn.GRU(2, 2)
    order = list(rnn.state_dict())
    prune.identity(rnn, "weight_ih_l0")
    assert state_dicts.rnn_weight_names(rnn) == order
    assert list(map(type, state_dicts.forward_pre_hooks(rnn))) == [prune.Identity]


def test_weight_norm_gives_the_layers_bits():
    layer = parametrizations.weight_norm(nn.Linear(5, 3))
    stored = layer.parametrizations.weight
    assert torch.equal(state_dicts.weight_norm(stored.original1, stored.original0, 0), layer.weight)
