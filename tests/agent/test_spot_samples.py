"""A reader that keeps its views gives what a fresh sample would, whatever the script does to the tensors."""

import weakref

import pytest
import torch
from torch import nn

from guard_agents.tensors import spot_samples
from guard_agents.tensors.spot_samples import SpotReader, spot_sample

CHANGES = {
    "in place": lambda weight: weight.data.add_(1),
    "new data": lambda weight: setattr(weight, "data", weight.data + 1),
    "fewer rows": lambda weight: setattr(weight, "data", weight.data[:3]),
    "cast": lambda weight: setattr(weight, "data", weight.data.bfloat16()),
    "swapped": lambda weight: torch.utils.swap_tensors(weight, nn.Parameter(torch.ones(40, 9))),
    "shared": lambda weight: weight.share_memory_().data.add_(1),
}


def warm_reader(tensors):
    reader = SpotReader()
    for _ in range(3):
        reader.read(tensors)
    return reader


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    "other", [torch.ones(5), torch.ones(3, dtype=torch.cfloat), torch.eye(3).to_sparse()]
)
def test_it_follows_a_change(change, other):
    tensors = [nn.Parameter(torch.randn(40, 9)), other]
    reader, before = warm_reader(tensors), spot_sample(tensors)
    CHANGES[change](tensors[0])
    sample, sizes = reader.read(tensors)
    assert torch.equal(sample, spot_sample(tensors)) and not torch.equal(sample, before)
    assert sum(sizes) == len(sample)


def test_it_reads_no_freed_memory():
    weight = nn.Parameter(torch.randn(40, 9))
    reader = warm_reader([weight])
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError):
        reader.read([weight])


def test_it_reads_no_freed_memory_whose_address_is_in_use_again():
    weight = nn.Parameter(torch.randn(40, 9))
    reader, old = warm_reader([weight]), weight.untyped_storage()
    heir = torch.UntypedStorage(0)
    if not hasattr(heir, "_swap_data_ptr_"):
        pytest.skip("this torch cannot hand memory from one storage to another")
    heir._swap_data_ptr_(old)
    weight.data = torch.empty(0).set_(heir, 0, (40, 9), (9, 1))
    assert torch.equal(reader.read([weight])[0], spot_sample([weight]))


def test_it_keeps_no_large_tensor_alive(monkeypatch):
    monkeypatch.setattr(spot_samples, "_MOST_BYTES_HELD", 1000)
    weight = nn.Parameter(torch.randn(40, 9))
    reader, memory = warm_reader([weight]), weakref.ref(weight.untyped_storage())
    weight.data = torch.zeros(1)
    assert memory() is None and reader.read([weight])[1] == [1]


@pytest.mark.parametrize(
    "other",
    [
        torch.randn(300, 7).T,
        torch.randn(200).expand(3, 200),
        torch.empty(0, 4),
        torch.tensor(2.0),
        torch.randn(500, dtype=torch.float64),
        torch.randn(500, dtype=torch.cfloat).conj().imag,
    ],
)
def test_kept_views_read_what_fresh_ones_do(other):
    for tensors in ([nn.Parameter(torch.randn(40, 9)), other], [other]):
        assert torch.equal(warm_reader(tensors).read(tensors)[0], spot_sample(tensors))


def test_a_sample_stays_as_it_was_read():
    weight = torch.ones(5)
    sample, _ = warm_reader([weight]).read([weight])
    weight.zero_()
    assert sample.tolist() == [1.0] * 5
