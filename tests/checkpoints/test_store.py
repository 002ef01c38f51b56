import hashlib
import json
import random
import shutil
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

import guard
from guard.records import CheckpointState as State
from guard_agents.checkpoints.store import CheckpointUnreachable
from tests.support.checkpoints import flip_bit, identical, open_store, small_tree, write_ours


def save(store, step, tree=None, **options):
    return store.save(tree or small_tree(step), step=step, revision=0, **options).result()


@pytest.mark.parametrize("where", ["sweep[3] é", "memory://bucket/run"])
def test_a_checkpoint_goes_through_its_states(tmp_path, where):
    reports = []
    store = open_store(where if "://" in where else tmp_path / where, keep=1, reports=reports)
    for step in (1, 2):
        store.mark(save(store, step).name, State.HEALTHY)
    assert [(each.step, each.state) for each in store.list()] == [(2, State.HEALTHY)]
    assert identical(store.read(store.list()[0].name, {}), small_tree(2))
    store.close()
    assert [each.state for each in reports if each.step == 1] == ["written", "verified", "healthy", "deleted"]


def test_tensors_of_every_kind_come_back_exactly(tmp_path):
    base = torch.randn(2, 3, 4, 5)
    dtypes = torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64, torch.uint16
    state = {str(dtype): base.abs().to(dtype) for dtype in dtypes}
    state |= {"scalar": torch.tensor(3), "empty": torch.zeros(0, 2), "view": base[1, :, 2], "tied": base}
    state |= {"twin": base, "a.b": base + 1, "a": {"b": base + 2}, "expanded": torch.ones(1).expand(5)}
    state["channels_last"] = base.contiguous(memory_format=torch.channels_last)
    store = open_store(tmp_path)
    restored = store.read(save(store, 0, {"models": {"model": state}}).name, {})["models"]["model"]
    assert identical(restored, state)
    assert restored["tied"] is restored["twin"]
    assert restored["channels_last"].is_contiguous(memory_format=torch.channels_last)


def test_saving_is_silent_and_leaves_the_generators_alone(tmp_path, capfd):
    def generators():
        return torch.get_rng_state(), np.random.get_state(), random.getstate()

    before, store = generators(), open_store(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        store.read(save(store, 0).name, {})
    assert identical(generators(), before)
    assert not caught and capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("section", "value", "excused", "state"),
    [
        ("models", "nan", (), State.REJECTED),
        ("models", "inf", (), State.REJECTED),
        ("optimizers", "nan", ("model/x",), State.REJECTED),
        ("models", "-inf", (), State.VERIFIED),
        ("models", "3e38", (), State.VERIFIED),
        ("models", "inf", ("model/x",), State.VERIFIED),
        ("objects", "nan", (), State.VERIFIED),
    ],
)
def test_non_finite_state_is_rejected_unless_it_belongs(tmp_path, section, value, excused, state):
    tree = {section: {"model": {"x": torch.tensor([1.0, float(value), float(value)])}}}
    report = save(open_store(tmp_path), 0, tree, may_be_non_finite=excused)
    assert report.state is state
    assert ("model.x is not finite" in report.reason) == (state is State.REJECTED)
    assert [each.state for each in open_store(tmp_path).list()] == [state]


def test_an_unstorable_value_is_named_once_and_filled_from_the_live_tree(tmp_path, caplog):
    store = open_store(tmp_path)
    names = [save(store, step, {"run": {"hook": len, "n": step}}).name for step in (1, 2)]
    assert store.read(names[1], {"run": {"hook": abs, "n": 0}}) == {"run": {"hook": abs, "n": 2}}
    assert caplog.text.count("run.hook") == 1


def test_checkpoints_are_listed_in_the_order_of_writing(tmp_path):
    for step in (9, 3, 3):
        write_ours(tmp_path, small_tree(), step=step)
    assert [each.step for each in open_store(tmp_path).list()] == [9, 3, 3]


@pytest.mark.parametrize("file", ["manifest.json", "state.json"])
def test_a_checkpoint_with_an_unreadable_record_is_listed_as_rejected(tmp_path, file):
    flip_bit(write_ours(tmp_path, small_tree(), step=7) / file, 800)
    (report,) = open_store(tmp_path).list()
    assert (report.step, report.state) == (7, State.REJECTED)
    assert f"{file} is damaged" in report.reason


def test_a_damaged_checkpoint_does_not_count_as_the_healthy_one_to_keep(tmp_path):
    sound, damaged = (write_ours(tmp_path, small_tree(), step=step) for step in (1, 2))
    (damaged / "manifest.json").unlink()
    store = open_store(tmp_path, keep=1)
    save(store, 3)
    store.close()
    assert [each.state for each in store.list()] == [State.HEALTHY, State.REJECTED, State.VERIFIED]
    assert sound.exists()


def test_checkpoints_of_a_later_release_are_refused_and_never_deleted(tmp_path):
    folders = [write_ours(tmp_path, small_tree(), step=step) for step in range(4)]
    content = json.dumps({"version": 3}).encode()
    sealed = b'{"sha256":"%s","content":%s}\n' % (hashlib.sha256(content).hexdigest().encode(), content)
    for folder in folders:
        (folder / "manifest.json").write_bytes(sealed)
    store = open_store(tmp_path)
    with pytest.raises(guard.CheckpointError, match="version 3: upgrade"):
        store.read(folders[0].name, {})
    save(store, 9)
    store.close()
    assert all(folder.exists() for folder in folders)


def test_data_from_another_checkpoint_of_the_same_layout_is_noticed(tmp_path):
    first, second = (write_ours(tmp_path, small_tree(seed)) for seed in (1, 2))
    shutil.copy(first / "__0_0.distcp", second)
    with pytest.raises(guard.CheckpointError, match="checksum"):
        open_store(tmp_path).read(second.name, {})


def test_a_mark_that_cannot_be_recorded_holds_and_deletes_nothing(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("guard_agents.checkpoints.storage.draft_name", ".{}.draft".format)
    store = open_store(tmp_path, keep=1)
    store.mark(save(store, 1).name, State.HEALTHY)
    newer = save(store, 2).name
    obstacle = tmp_path / newer / ".state.json.draft"
    obstacle.mkdir()
    store.mark(newer, State.HEALTHY)
    store.read(newer, {})  # queues behind the tidying
    assert store.list()[-1].state is State.HEALTHY and "could not record" in caplog.text
    assert [each.state for each in open_store(tmp_path).list()] == [State.HEALTHY, State.VERIFIED]
    obstacle.rmdir()
    save(store, 3)
    store.close()
    assert [each.step for each in open_store(tmp_path).list()] == [2, 3]


def test_torch_alone_can_read_the_tensors(tmp_path):
    tree = small_tree(5)
    wanted = {"models": {"model": {"weight": torch.zeros(8, 4)}}}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(wanted, checkpoint_id=write_ours(tmp_path, tree))
    assert torch.equal(wanted["models"]["model"]["weight"], tree["models"]["model"]["weight"])


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return write_ours(tmp_path_factory.mktemp("pristine"), small_tree())


@settings(max_examples=150)
@given(data=st.data(), truncate=st.booleans())
def test_any_flipped_bit_or_truncation_is_refused(pristine, data, truncate):
    file = data.draw(st.sampled_from(sorted(pristine.iterdir())))
    original = file.read_bytes()
    bit = data.draw(st.integers(0, 8 * len(original) - 1))
    store = open_store(pristine.parent)
    try:
        file.write_bytes(original[: bit // 8]) if truncate else flip_bit(file, bit)
        with pytest.raises(guard.CheckpointError):
            guard.load(pristine, torch.nn.Linear(4, 8))
        if file.name == "state.json":
            assert store.list()[0].state is State.REJECTED
            assert identical(store.read(pristine.name, {}), small_tree())
        else:
            with pytest.raises(guard.CheckpointError, match=r"damaged|truncated") as refusal:
                store.read(pristine.name, {})
            assert not isinstance(refusal.value, CheckpointUnreachable)
    finally:
        file.write_bytes(original)
        store.close()
