"""The state of every global random generator that a step may draw from."""

import array
import ctypes
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch

CPU = torch.device("cpu")
_MT19937_BYTES = 4 * 625


class _NumpyState:
    """NumPy takes longer to hand out its state than the others together, and most steps leave it alone."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._last: tuple[bytes | None, Any] = (None, None)

    def state(self) -> Any:
        generator: Any = np.random.mtrand.get_bit_generator()
        if type(generator) is not np.random.MT19937:
            return np.random.get_state(legacy=False)
        words, (known, state) = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES), self._last
        if words != known or state["has_gauss"]:  # a second normal draw changes nothing else
            self._last = words, np.random.get_state(legacy=False)
        return self._last[1]


_NUMPY = _NumpyState()
_OTHER_GPUS: dict[torch.device, list[int]] = {}
"""By a model's first device. The remaining GPUs are left alone, since other threads may train there."""


def note_spread(device: torch.device, weights: Iterable[torch.Tensor]) -> None:
    """Have every capture for `device` include the generators of the other GPUs that these weights lie on."""
    gpus = {weight.device for weight in weights if weight.is_cuda}
    _OTHER_GPUS[device] = sorted(gpu.index for gpu in gpus - {device})


class RngState(NamedTuple):
    """torch's, Python's and NumPy's global generators at one moment."""

    cpu: torch.Tensor
    python: Any
    numpy: Any
    accelerator: torch.Tensor | None
    """That of the model's device, or that of the current GPU if the weights are offloaded to the host."""
    other_gpus: Sequence[tuple[int, torch.Tensor]] = ()
    """Those of the further GPUs that the model is spread over, each after its index."""

    @classmethod
    def capture(cls, device: torch.device) -> Self:
        if device.type != "cpu":
            on_device = torch.get_device_module(device).get_rng_state(device)
        else:
            on_device = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        others = [(index, torch.cuda.get_rng_state(index)) for index in _OTHER_GPUS.get(device, ())]
        return cls(torch.get_rng_state(), random.getstate(), _NUMPY.state(), on_device, others)

    def restore(self, device: torch.device) -> None:
        torch.set_rng_state(self.cpu)
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        _NUMPY.forget()
        if self.accelerator is None:
            return
        for index, state in self.other_gpus:
            if index in _OTHER_GPUS.get(device, ()):  # after a restart, the model may lie elsewhere
                torch.cuda.set_rng_state(state, index)
        if device.type != "cpu":
            torch.get_device_module(device).set_rng_state(self.accelerator, device)
        elif torch.cuda.device_count():
            torch.cuda.set_rng_state(self.accelerator)

    def sharing(self, other: "RngState", *, thoroughly: bool) -> Self:
        """The same, with the parts of `other` that are equal. Python's alone takes 20 kB."""
        shared = self._replace(python=other.python) if self.python == other.python else self
        if thoroughly and to_bytes(self.cpu) == to_bytes(other.cpu):
            shared = shared._replace(cpu=other.cpu)
        return shared

    def to_plain(self) -> dict[str, Any]:
        """Compact and free of tensors, for a checkpoint or for another process."""
        version, words, gauss = self.python
        return {
            "cpu": to_bytes(self.cpu),
            "python": (version, array.array("I", words).tobytes(), gauss),
            "numpy": {
                **self.numpy,
                "state": {
                    key: value.astype("<u4").tobytes() if key == "key" else value
                    for key, value in self.numpy["state"].items()
                },
            },
            "accelerator": None if self.accelerator is None else to_bytes(self.accelerator),
            "other_gpus": [(index, to_bytes(state)) for index, state in self.other_gpus],
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        version, words, gauss = plain["python"]
        numpy_state = {
            key: np.frombuffer(value, "<u4") if key == "key" else value
            for key, value in plain["numpy"]["state"].items()
        }
        return cls(
            from_bytes(plain["cpu"]),
            (version, tuple(array.array("I", words)), gauss),
            {**plain["numpy"], "state": numpy_state},
            plain["accelerator"] and from_bytes(plain["accelerator"]),
            [(index, from_bytes(state)) for index, state in plain.get("other_gpus", ())],
        )


def to_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def from_bytes(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


@contextmanager
def preserved_rng(device: torch.device) -> Iterator[None]:
    before = RngState.capture(device)
    try:
        yield
    finally:
        before.restore(device)


def save(device: torch.device) -> dict[str, Any]:
    return RngState.capture(device).to_plain()


def load(device: torch.device, plain: dict[str, Any]) -> None:
    RngState.from_plain(plain).restore(device)
