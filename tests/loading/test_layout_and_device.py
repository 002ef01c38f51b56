import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn

import guard
from guard_agents.loading.check import check
from tests.support.checkpoints import identical, open_store, saved, tree_of, write_ours

FORMATS = [torch.contiguous_format, torch.channels_last]


def convnet(memory_format, hidden=4):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, hidden, 3), nn.Conv2d(hidden, 2, 3)).to(memory_format=memory_format)
    return model, torch.optim.Adam(model.parameters(), 0.01, fused=True)


def train(model, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.linspace(-1, 1, 384).view(2, 3, 8, 8).sin()).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("hidden", [4, 6], ids=["same size", "shrunk"])
@pytest.mark.parametrize(("before", "after"), [FORMATS, FORMATS[::-1]])
def test_a_fused_optimizer_goes_on_in_another_memory_format(tmp_path, before, after, hidden):
    model, optimizer = convnet(before)
    train(model, optimizer)
    loaded, its_optimizer = convnet(after, hidden)
    file = saved(tmp_path, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    guard.load(file, loaded, its_optimizer)
    for layer in loaded:
        assert layer.weight.is_contiguous(memory_format=after)
        assert its_optimizer.state[layer.weight]["exp_avg"].stride() == layer.weight.stride()
    train(model, optimizer)
    train(loaded, its_optimizer)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_the_default_device_moves_none_of_our_tensors(tmp_path):
    model, optimizer = convnet(torch.contiguous_format)
    train(model, optimizer)
    state = model.state_dict()
    extras = {"coo": torch.eye(2).to_sparse(), "csr": torch.eye(2).to_sparse_csr(), "blob": bytes(5000)}
    save_file(state, tmp_path / "model.safetensors")
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    paths = [tmp_path / "model.safetensors", tmp_path / "dcp"]
    paths.append(saved(tmp_path, {"model": state, "optimizer": optimizer.state_dict()}))
    fresh = [convnet(torch.channels_last, hidden=6) for _ in range(4)]
    sparse = nn.Module()
    sparse.register_buffer("coo", extras["coo"] * 2)
    sparse_file = saved(tmp_path, {"coo": extras["coo"]}, "sparse.pt")
    with torch.device("meta"):
        ours = write_ours(tmp_path / "ours", tree_of(model, optimizer) | {"objects": extras})
        restored = open_store(ours.parent).read(ours.name, {})["objects"]
        for path, (target, its_optimizer) in zip([*paths, ours], fresh, strict=True):
            assert check(path, against=ours).inspections[0].healthy
            guard.load(path, target, its_optimizer)
            guard.export(path, tmp_path / "exported.safetensors")
        guard.load(sparse_file, sparse)
    assert all(identical(target.state_dict(), state) for target, _ in fresh)
    torch.testing.assert_close(load_file(tmp_path / "exported.safetensors"), state, rtol=0, atol=0)
    for tensor in (restored["coo"], restored["csr"], sparse.coo):
        assert torch.equal(tensor.to_dense(), torch.eye(2))
