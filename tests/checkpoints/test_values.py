import argparse
import dataclasses
import datetime
import enum
import json
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from guard_agents.checkpoints.values import ABSENT, Decoder, Encoder
from tests.support.checkpoints import identical

Point = namedtuple("Point", "x y")


class Stage(enum.Enum):
    WARM_UP = 1


@dataclasses.dataclass(frozen=True)
class Best:
    loss: float
    stage: Stage


def round_trip(value, like=ABSENT):
    tensors = []
    encoder = Encoder(lambda tensor, _: tensors.append(tensor) or len(tensors) - 1)
    text = json.dumps(encoder.encode(value), allow_nan=False)
    return Decoder(lambda index, *_: tensors[index]).decode(json.loads(text), like)


keys = (
    st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.tuples(st.integers(), st.text())
)
atoms = (
    keys | st.floats() | st.complex_numbers() | st.datetimes() | st.fractions() | st.sets(keys, max_size=3)
)
trees = st.recursive(
    atoms,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=10,
)


@given(trees)
def test_plain_values_come_back_exactly(value):
    assert identical(round_trip(value), value)


@pytest.mark.parametrize(
    "value",
    [
        Counter({30: 1, 80: 2}),
        OrderedDict(b=1, a=2),
        [10**5000, -0.0, "\ud800", {"tensor": 0}],
        bytes(range(256)) * 40,
        bytearray(b"ab"),
        np.arange(3000, dtype=">f4").reshape(50, 60).T,
        np.zeros((0, 3)),
        np.array([(1, 2.0)], dtype=[("a", "i2"), ("b", "f8")]),
        [np.float64(0.1), np.bool_(True), np.str_("é"), np.str_(""), np.dtype("int8")],
        [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), Path("a/b"), range(1, 9, 2)],
        [datetime.timedelta(1, 2, 3), argparse.Namespace(lr=0.1), Point(1, (2,)), Best(0.5, Stage.WARM_UP)],
    ],
    ids=lambda value: type(value).__name__,
)
def test_richer_values_come_back_exactly(value):
    assert identical(round_trip(value), value)


def test_containers_keep_their_behaviour():
    counts, recent = round_trip([defaultdict(list, a=[1]), deque([1, 2], maxlen=2)])
    assert (counts["a"], counts["new"]) == ([1], [])
    assert (list(recent), recent.maxlen) == ([1, 2], 2)


def test_generators_go_on_where_they_were():
    def draw(python, legacy, modern, generator):
        return python.random(), legacy.rand(), modern.random(), torch.rand(1, generator=generator).item()

    live = [random.Random(1), np.random.RandomState(2), np.random.default_rng(3), torch.Generator()]
    draw(*live)
    assert draw(*round_trip(live)) == draw(*live)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_tensors_come_back():
    dense = torch.eye(3)
    coo, csr = round_trip([dense.to_sparse(), dense.to_sparse_csr()])
    assert (coo.layout, csr.layout) == (torch.sparse_coo, torch.sparse_csr)
    assert torch.equal(coo.to_dense(), dense) and torch.equal(csr.to_dense(), dense)


def test_what_cannot_be_stored_is_taken_from_the_live_value():
    cycle = []
    cycle.append(cycle)
    stored = {"schedule": [len, 1], "gone": len, "cycle": cycle, "nested": defaultdict(lambda: 1)}
    live = {"schedule": [abs, 2], "cycle": ["live"], "nested": defaultdict(lambda: 7)}
    restored = round_trip(stored, live)
    assert restored == {"schedule": [abs, 1], "cycle": ["live"], "nested": {}}
    assert restored["nested"]["x"] == 7


def test_a_class_named_in_a_checkpoint_is_never_called(tmp_path):
    node = {"instance": ["io", "FileIO", [str(tmp_path / "made"), "w"]]}
    assert Decoder(None).decode(node) == [str(tmp_path / "made"), "w"]
    assert not list(tmp_path.iterdir())
