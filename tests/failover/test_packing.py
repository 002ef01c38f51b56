"""What is packed on every step comes back as it was, and cannot bring code with it."""

import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from guard import CheckpointError
from guard_agents.failover.packing import Packer, unpack
from tests.support.training import assert_same_bits

tensors = st.builds(
    lambda shape, dtype: (
        torch.arange(int(np.prod(shape))).reshape(shape).to(dtype).permute(*range(len(shape))[::-1])
        if shape
        else torch.tensor(3, dtype=dtype)
    ),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([torch.bool, torch.int64, torch.bfloat16, torch.float32, torch.complex64]),
)
leaves = st.none() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary() | tensors
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text() | st.integers(), inner, max_size=3)
        | st.dictionaries(st.text(), inner, max_size=3).map(OrderedDict)
    ),
    max_leaves=8,
)


@given(trees)
def test_a_tree_comes_back(tree):
    assert_same_bits(unpack(Packer().pack(tree), None), tree)


def test_what_cannot_be_packed_is_taken_from_the_live_state():
    packed = Packer().pack({"rate": np.float32(0.5), "schedule": lambda step: 1})
    assert unpack(packed, {"schedule": abs}) == {"rate": np.float32(0.5), "schedule": abs}


def test_no_name_is_looked_up():
    with pytest.raises(CheckpointError, match=r"builtins\.print"):
        unpack(pickle.dumps(print), None)
