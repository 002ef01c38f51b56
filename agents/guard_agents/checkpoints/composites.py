"""Takes apart, and puts together again, the values that are made of simpler ones."""

import argparse
import random
import types
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from guard_agents.torch_internals.serialization import coo_parts, quantized_tensor

_BIT_GENERATORS = {
    kind.__name__: kind
    for kind in (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)
}


class CompositeCodec(NamedTuple):
    matches: Callable[[Any], bool]
    split: Callable[[Any], Any]
    join: Callable[[Any], Any]


def _exactly(kind: type) -> Callable[[Any], bool]:
    return lambda value: type(value) is kind


def _split_array(array: Any) -> list[Any]:
    return [np.lib.format.dtype_to_descr(array.dtype), array.shape, array.tobytes()]


def _join_array(parts: list[Any]) -> Any:
    description, shape, content = parts
    dtype = np.lib.format.descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("an array of objects cannot be made from bytes")
    return np.ndarray(shape, dtype, bytearray(content)) if content else np.zeros(shape, dtype)


def _join_random(state: Any) -> random.Random:
    generator = random.Random(0)
    generator.setstate(state)
    return generator


def _join_bit_generator(state: dict[str, Any]) -> Any:
    generator = _BIT_GENERATORS[state["bit_generator"]](0)
    generator.state = state  # type: ignore[assignment]
    return generator


def _join_random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_join_bit_generator(state))
    generator.set_state(state)
    return generator


def _split_quantized(tensor: torch.Tensor) -> list[Any]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return [tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()]
    per_channel = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return [tensor.int_repr(), *per_channel, tensor.q_per_channel_axis()]


def _layout(layout: torch.layout) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, torch.Tensor) and value.layout is layout


COMPOSITES: dict[str, CompositeCodec] = {
    "set": CompositeCodec(_exactly(set), list, set),
    "frozenset": CompositeCodec(_exactly(frozenset), list, frozenset),
    "bytearray": CompositeCodec(_exactly(bytearray), bytes, bytearray),
    "deque": CompositeCodec(
        _exactly(deque), lambda queue: [list(queue), queue.maxlen], lambda parts: deque(*parts)
    ),
    "slice": CompositeCodec(
        _exactly(slice), lambda s: [s.start, s.stop, s.step], lambda parts: slice(*parts)
    ),
    "namespace": CompositeCodec(
        _exactly(argparse.Namespace), vars, lambda fields: argparse.Namespace(**fields)
    ),
    "simple_namespace": CompositeCodec(
        _exactly(types.SimpleNamespace), vars, lambda fields: types.SimpleNamespace(**fields)
    ),
    "random": CompositeCodec(_exactly(random.Random), random.Random.getstate, _join_random),
    "numpy_array": CompositeCodec(
        lambda value: type(value) is np.ndarray and not value.dtype.hasobject, _split_array, _join_array
    ),
    "numpy_scalar": CompositeCodec(
        lambda value: isinstance(value, np.generic) and not value.dtype.hasobject,
        lambda scalar: _split_array(np.asarray(scalar)),
        lambda parts: _join_array(parts)[()],
    ),
    "numpy_dtype": CompositeCodec(
        lambda value: isinstance(value, np.dtype), np.lib.format.dtype_to_descr, np.lib.format.descr_to_dtype
    ),
    "numpy_generator": CompositeCodec(
        lambda value: (
            type(value) is np.random.Generator and type(value.bit_generator) in _BIT_GENERATORS.values()
        ),
        lambda generator: generator.bit_generator.state,
        lambda state: np.random.Generator(_join_bit_generator(state)),
    ),
    "numpy_random_state": CompositeCodec(
        _exactly(np.random.RandomState),
        lambda generator: generator.get_state(legacy=False),
        _join_random_state,
    ),
    "torch_generator": CompositeCodec(
        _exactly(torch.Generator),
        lambda generator: [generator.device, generator.get_state()],
        lambda parts: torch.Generator(parts[0]).set_state(parts[1]),
    ),
    "sparse_coo": CompositeCodec(
        _layout(torch.sparse_coo),
        lambda tensor: [*coo_parts(tensor), tensor.shape, tensor.is_coalesced()],
        lambda parts: torch.sparse_coo_tensor(
            *parts[:3], is_coalesced=parts[3], check_invariants=True, device="cpu"
        ),
    ),
    "sparse_csr": CompositeCodec(
        _layout(torch.sparse_csr),
        lambda tensor: [tensor.crow_indices(), tensor.col_indices(), tensor.values(), tensor.shape],
        lambda parts: torch.sparse_csr_tensor(*parts, check_invariants=True, device="cpu"),
    ),
    "quantized": CompositeCodec(
        lambda value: isinstance(value, torch.Tensor) and value.is_quantized,
        _split_quantized,
        lambda parts: quantized_tensor(*parts),
    ),
}
