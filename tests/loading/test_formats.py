import argparse
import enum
import json
import os
import pickle
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import guard
from guard.records import CheckpointState
from guard_agents.loading.inspection import inspect_checkpoint
from tests.support.checkpoints import flip_bit, identical, mlp, outputs, saved, tree_of, write_ours

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Config(dict):
    pass


class Mode(enum.Enum):
    FAST = 1


class Payload:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def as_safetensors(folder, state):
    save_file(dict(state), folder / "weights.bin")
    return folder / "weights.bin"


def as_hub_shards(folder, state):
    weight_map = {key: f"model-0000{1 + ('fc2' in key)}-of-00002.safetensors" for key in state}
    for name in set(weight_map.values()):
        save_file({key: value for key, value in state.items() if weight_map[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def as_dcp(folder, state):
    dcp.save({"app": {"model": state}, "step": 3, "args": argparse.Namespace(a=1)}, checkpoint_id=folder)
    return folder


def as_zipped_again(folder, state):
    with zipfile.ZipFile(saved(folder, state)) as old, zipfile.ZipFile(folder / "z.pt", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return folder / "z.pt"


def as_views_of_one_buffer(folder, state):
    parts = torch.cat([value.t().flatten() for value in state.values()]).split(
        [v.numel() for v in state.values()]
    )
    return saved(folder, {k: p.view(v.t().shape).t() for (k, v), p in zip(state.items(), parts, strict=True)})


def as_lightning(folder, state):
    extras = Config(mode=Mode.FAST, root=Path("a"), loss=nn.MSELoss(), seen=defaultdict(list), act=torch.relu)
    callbacks = {"ModelCheckpoint": {"best_model_score": torch.tensor(float("inf"))}}
    weights = {f"net.{key}": value for key, value in state.items()}
    return saved(
        folder, {"state_dict": weights, "hyper_parameters": extras, "callbacks": callbacks}, "a.ckpt"
    )


WRITERS = {
    "bare": saved,
    "nested": lambda folder, state: saved(folder, {"model_state_dict": state, "loss": torch.tensor(0.1)}),
    "mixed": lambda folder, state: saved(folder, {**state, "epoch": 3}),
    "numpy": lambda folder, state: saved(
        folder, {"net": state, "rng": np.random.get_state(), "x": np.float32(1)}
    ),
    "protocol 5": lambda folder, state: saved(
        folder, {"net": state, "a": np.ones(3), "b": b""}, pickle_protocol=5
    ),
    "parameters": lambda folder, state: saved(
        folder, {key: nn.Parameter(value) for key, value in state.items()}
    ),
    "legacy": lambda folder, state: saved(folder, state, _use_new_zipfile_serialization=False),
    "zipped again": as_zipped_again,
    "views": as_views_of_one_buffer,
    "lightning": as_lightning,
    "safetensors": as_safetensors,
    "hub": as_hub_shards,
    "dcp": as_dcp,
    "ours": lambda folder, state: write_ours(folder, {"models": {"model": dict(state)}}),
}


def refusal(path):
    model = mlp(1)
    with pytest.raises(guard.CheckpointError) as caught:
        guard.load(path, model)
    assert identical(model.state_dict(), mlp(1).state_dict())
    return str(caught.value).replace(str(path), "")


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_loads_and_checks_as_healthy(tmp_path, kind):
    path, model = WRITERS[kind](tmp_path, mlp(0).state_dict()), mlp(1)
    assert guard.load(path, model).warnings == []
    assert torch.equal(outputs(model), outputs(mlp(0)))
    assert {finding.severity for finding in inspect_checkpoint(path).findings} == {"info"}


@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind != "ours"])
def test_nan_is_found_in_every_format(tmp_path, kind):
    state = mlp().state_dict()
    state["fc2.weight"][1, 1] = float("nan")
    path = WRITERS[kind](tmp_path, state)
    assert "fc2.weight: is not finite: it holds 1 NaN" in refusal(path)
    assert [finding.code for finding in inspect_checkpoint(path).errors] == ["non_finite"]


@pytest.mark.parametrize("kind", ["bare", "legacy", "safetensors", "hub", "dcp", "ours"])
@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_truncation_is_named(tmp_path, kind, share):
    path = WRITERS[kind](tmp_path, mlp().state_dict())
    file = path if path.is_file() else min([*path.glob("*.distcp"), *path.glob("*.safetensors")])
    os.truncate(file, int(file.stat().st_size * share))
    assert "truncated" in refusal(path)
    assert "truncated" in inspect_checkpoint(path).errors[0].message


@pytest.mark.parametrize("kind", ["bare", "views", "dcp", "ours"])
def test_changed_tensor_bytes_fail_their_checksum(tmp_path, kind):
    state = mlp().state_dict()
    path = WRITERS[kind](tmp_path, state)
    file = path if path.is_file() else next(path.glob("*.distcp"))
    flip_bit(file, 8 * file.read_bytes().index(state["fc1.bias"].numpy().tobytes()))
    assert "checksum" in refusal(path)
    assert "checksum" in inspect_checkpoint(path).errors[0].message


@pytest.mark.parametrize(
    ("kind", "lost", "cause"),
    [
        ("hub", "model-00002-of-00002.safetensors", "shards are missing: model-00002"),
        ("dcp", "__0_0.distcp", "__0_0.distcp is missing"),
        ("dcp", ".metadata", "incomplete"),
        ("ours", "__0_0.distcp", "__0_0.distcp is missing"),
        ("ours", "manifest.json", "incomplete"),
    ],
)
def test_a_missing_file_is_named(tmp_path, kind, lost, cause):
    path = WRITERS[kind](tmp_path, mlp().state_dict())
    (path / lost).unlink()
    assert cause in refusal(path)
    assert cause in inspect_checkpoint(path).errors[0].message


def test_a_header_that_claims_more_than_the_file_holds_is_refused(tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}).encode()
    for content in (len(header).to_bytes(8, "little") + header, (2**60).to_bytes(8, "little") + header):
        (tmp_path / "huge.safetensors").write_bytes(content)
        assert "claims" in refusal(tmp_path / "huge.safetensors")
    assert "more than the file holds" in refusal(saved(tmp_path, {"w": torch.ones(1).expand(2**40)}))


def test_what_is_not_a_checkpoint_is_named(tmp_path):
    (tmp_path / "pointer.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS" in refusal(tmp_path / "pointer.bin")
    assert "does not exist" in refusal(tmp_path / "absent.pt")
    assert "no model weights" in refusal(saved(tmp_path, {"epoch": 1}))
    assert "meta device" in refusal(saved(tmp_path, mlp().to("meta").state_dict()))


@pytest.mark.parametrize(
    "wrap", [lambda model: model, lambda model: {"model": model, "loss": torch.ones(())}]
)
def test_a_pickled_model_is_refused_with_advice(tmp_path, wrap):
    assert "torch.save(model.state_dict(), path)" in refusal(saved(tmp_path, wrap(mlp())))


def test_no_code_from_a_file_runs(tmp_path):
    marker = tmp_path / "ran"
    for payload in (
        Payload(os.mkdir, str(marker)),
        Payload(Path.touch, marker),
        Payload(open, str(marker), "w"),
    ):
        for zipped in (True, False):
            content = {"model": mlp().state_dict(), "extra": payload}
            assert "would run code" in refusal(
                saved(tmp_path, content, _use_new_zipfile_serialization=zipped)
            )
    folder = as_dcp(tmp_path / "dcp", mlp().state_dict())
    (folder / ".metadata").write_bytes(pickle.dumps(Payload(os.mkdir, str(marker))))
    assert "would run code" in refusal(folder)
    assert not inspect_checkpoint(folder).healthy and not marker.exists()


def test_a_checkpoint_that_its_run_rejected_is_refused(tmp_path):
    assert "rejected it: the loss rose" in refusal(
        write_ours(tmp_path, tree_of(mlp()), CheckpointState.REJECTED)
    )


@pytest.fixture(scope="module", params=["bare", "legacy", "safetensors", "dcp"])
def pristine(request, tmp_path_factory):
    return request.param, WRITERS[request.param](tmp_path_factory.mktemp("pristine"), mlp().state_dict())


@settings(max_examples=60)
@given(data=st.data())
def test_a_flipped_bit_never_crashes_a_reader_and_never_passes_a_checksum(pristine, data):
    kind, path = pristine
    file = path if path.is_file() else data.draw(st.sampled_from(sorted(path.iterdir())))
    bit, model = data.draw(st.integers(0, 8 * file.stat().st_size - 1)), mlp(1)
    flip_bit(file, bit)
    try:
        inspect_checkpoint(path)
        guard.load(path, model)
        assert kind != "bare" or identical(model.state_dict(), mlp(0).state_dict())
    except guard.CheckpointError:
        assert identical(model.state_dict(), mlp(1).state_dict())
    finally:
        flip_bit(file, bit)
