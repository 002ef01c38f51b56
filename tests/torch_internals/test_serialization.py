import io
import pkgutil

import pytest
import torch

from guard_agents.torch_internals import serialization


@pytest.mark.parametrize("name", serialization.PICKLED_BUILDERS)
def test_torch_still_has_the_function_that_its_pickles_name(name):
    assert callable(pkgutil.resolve_name(name))


def test_torch_save_still_names_the_builders_that_we_know():
    torch.save([torch.nn.Parameter(torch.ones(2)), torch.eye(2).to_sparse()], file := io.BytesIO())
    for name in (b"_rebuild_parameter\n", b"_rebuild_tensor_v2\n", b"_rebuild_sparse_tensor\n"):
        assert name in file.getvalue()


def test_a_pickled_module_is_told_by_its_fields():
    assert vars(torch.nn.ReLU()).keys() >= serialization.PICKLED_MODULE_FIELDS


@pytest.mark.filterwarnings("ignore")
def test_quantized_tensors_are_made_from_their_integers():
    integers = torch.tensor([[2, 4]], dtype=torch.int8)
    assert serialization.quantized_tensor(integers, 0.5, 0).dequantize().tolist() == [[1, 2]]
    per_channel = torch.tensor([1.0, 2.0], dtype=torch.float64), torch.tensor([0, 1]), 1
    assert serialization.quantized_tensor(integers, *per_channel).dequantize().tolist() == [[2, 6]]


def test_an_uncoalesced_tensor_gives_its_parts():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,), check_invariants=True)
    assert [part.tolist() for part in serialization.coo_parts(sparse)] == [[[1, 1]], [2, 3]]


def test_dcp_records_a_chunk_by_file_offset_and_length():
    location = serialization.dcp_location("data", 3, 5)
    assert (location.relative_path, location.offset, location.length) == ("data", 3, 5)
