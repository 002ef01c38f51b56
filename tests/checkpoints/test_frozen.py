"""A frozen base is stored once, and nothing is lost by that."""

import shutil
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

import guard
from guard.records import CheckpointState as State
from guard_agents.loading.check import check
from guard_agents.model.watched import Watched
from guard_agents.step.finiteness import FinitenessCheck
from tests.support.checkpoints import FaultyStorage, flip_bit, identical, open_store, small_tree
from tests.support.ranks import on_ranks
from tests.support.training import Job, assert_same_bits, batches, layers

CONFIG = {"checkpoint.every": 4, "checkpoint.keep": 2}
BASE_BYTES = 4 * (600 * 600 + 8 * 600)


def with_frozen_base():
    """`wide` gets a file of its own, and the rest of the base shares one."""
    base = {"up": nn.Linear(6, 600), "act": nn.Tanh(), "wide": nn.Linear(600, 600)}
    return layers(**{name: each.requires_grad_(False) for name, each in base.items()}, head=nn.Linear(600, 1))


def job(seed=0):
    return Job(with_frozen_base, lambda parameters: torch.optim.Adam(parameters, lr=1e-4), seed=seed)


def frozen_files(folder):
    return sorted(folder.glob("**/frozen/*"), key=lambda file: file.stat().st_size)


def bytes_on_disk(folder):
    return sum(
        {file.stat().st_ino: file.stat().st_size for file in folder.glob("**/checkpoints/*/*")}.values()
    )


def tree_with_base(seed, base_seed=0):
    tree = small_tree(seed)
    tree["models"]["model"]["base"] = small_tree(base_seed, size=8192)["models"]["model"]["weight"]
    return tree


def save(store, step, tree):
    report = store.save(tree, step=step, revision=0, frozen=["model/base"]).result()
    store.mark(report.name, State.HEALTHY)
    return report


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_stores_its_base_once_and_a_copy_of_it_resumes(tmp_path, world_size):
    def train(rank, folder, steps):
        trained, data = job(), batches(14, rank)
        bits = trained.guarded(folder, data, CONFIG, steps=steps)
        assert_same_bits(bits, job().plain(data, steps))
        return trained.indices[0], trained.incidents

    def start(*arguments):
        return train(0, *arguments) if world_size == 1 else on_ranks(world_size, train, *arguments)[0]

    assert start(tmp_path / "first", 9) == (0, [])
    assert BASE_BYTES < bytes_on_disk(tmp_path / "first") < 1.2 * BASE_BYTES
    shutil.move(shutil.copytree(tmp_path / "first", tmp_path / "copy"), tmp_path / "moved")
    shutil.rmtree(tmp_path / "first")
    written = {file: file.stat().st_mtime_ns for file in frozen_files(tmp_path)}
    assert start(tmp_path / "moved", 14) == (9, [])
    assert {file: file.stat().st_mtime_ns for file in frozen_files(tmp_path)} == written


def test_a_checkpoint_that_is_copied_out_alone_is_whole(tmp_path):
    weights = job().guarded(tmp_path / "runs", batches(5), CONFIG)[0]
    alone = shutil.copytree(max(tmp_path.glob("runs/job/checkpoints/step-*")), tmp_path / "best")
    shutil.rmtree(tmp_path / "runs")
    model, wanted = with_frozen_base(), {"models": {"model": {"wide.weight": torch.zeros(600, 600)}}}
    guard.load(alone, model)
    assert_same_bits(dict(model.state_dict()), weights)
    assert_same_bits(load_file(guard.export(alone, tmp_path / "model.safetensors")), weights)
    with warnings.catch_warnings(action="ignore"):
        dcp.load(wanted, checkpoint_id=alone)
    assert torch.equal(wanted["models"]["model"]["wide.weight"], weights["wide.weight"])


def test_without_links_a_checkpoint_says_what_it_needs(tmp_path):
    store = open_store(FaultyStorage.url(tmp_path / "checkpoints"))
    first, second = (save(store, step, tree_with_base(step)) for step in (1, 2))
    assert first.size > 8192 * 16 > 10 * second.size
    assert identical(store.read(second.name, {}), tree_with_base(2))
    store.close()
    alone = shutil.copytree(tmp_path / "checkpoints" / second.name, tmp_path / "elsewhere" / "best")
    assert "copy that folder along with it" in check(alone).inspections[0].errors[0].message


@pytest.mark.parametrize("linked", [True, False])
def test_a_frozen_file_goes_with_the_last_checkpoint_that_needs_it(tmp_path, linked):
    folder = tmp_path / "checkpoints"
    store, counts = open_store(folder if linked else FaultyStorage.url(folder), keep=2), []
    for step, base_seed in enumerate([0, 0, 1, 1]):
        save(store, step, tree_with_base(step, base_seed))
        for report in store.list():
            assert identical(store.read(report.name, {}), tree_with_base(report.step, report.step // 2))
        counts.append(len(frozen_files(tmp_path)))
    store.close()
    assert counts == [1, 1, 2, 1]


def test_no_frozen_file_goes_while_a_manifest_cannot_be_read(tmp_path):
    store = open_store(tmp_path, keep=1)
    unreadable = save(store, 0, tree_with_base(0)).name
    store.list()
    flip_bit(tmp_path / unreadable / "manifest.json", 900)
    store.list()
    for step in (1, 2):
        save(store, step, tree_with_base(step, base_seed=1))
    store.close()
    assert len(frozen_files(tmp_path)) == 2


@pytest.mark.parametrize("damage", ["flipped", pytest.param("truncated", marks=pytest.mark.slow)])
def test_damage_in_mid_run_is_found_and_repaired_for_all_checkpoints(tmp_path, damage):
    def spoil(index):
        if index == 8:  # the save of step 4 has ended by now
            file = frozen_files(tmp_path)[-1]
            flip_bit(file, 8 * 5000) if damage == "flipped" else file.open("r+b").truncate(5000)

    trained = job()
    trained.guarded(tmp_path, batches(14), CONFIG, spoil)
    (incident,) = trained.incidents
    assert incident.kind == "checkpoint_damaged" and "written anew" in incident.message
    assert all(each.healthy for each in check(tmp_path / "job").inspections)


def test_a_run_that_was_copied_without_its_base_resumes_once_that_is_there(tmp_path):
    data, url = batches(10), FaultyStorage.url(tmp_path)
    job().guarded(url, data, CONFIG, steps=6)
    frozen = frozen_files(tmp_path)[0].parent
    away = frozen.rename(tmp_path / "away")
    with pytest.raises(guard.CheckpointError, match="copy that folder along"):
        job(seed=1).guarded(url, data, CONFIG)
    away.rename(frozen)
    (resumed := job(seed=1)).guarded(url, data, CONFIG)
    assert resumed.indices[0] == 6


def test_a_resume_takes_a_damaged_base_from_the_script_only_if_it_is_the_same(tmp_path):
    data = batches(10)
    job().guarded(tmp_path / "same", data, CONFIG, steps=6)
    flip_bit(frozen_files(tmp_path)[-1], 8 * 5000)
    assert {each.errors[0].code for each in check(tmp_path / "same/job").inspections} == {
        "damaged",
        "none_healthy",
    }
    shutil.copytree(tmp_path / "same", tmp_path / "other")

    resumed = job()
    assert_same_bits(resumed.guarded(tmp_path / "same", data, CONFIG), job().plain(data))
    assert resumed.indices[0] == 6 and "taken from the model" in resumed.incidents[0].message
    assert all(each.healthy for each in check(tmp_path / "same/job").inspections)

    other = job(seed=1)
    other.guarded(tmp_path / "other", data, CONFIG, steps=1)
    assert other.indices == [0] and "is damaged" in other.incidents[0].message


@pytest.mark.parametrize("memory", [None, pytest.param(0, marks=pytest.mark.slow)])
@pytest.mark.parametrize("steps_that_write", [{5}, range(14)], ids=["once", "always"])
def test_a_write_behind_autograds_back_is_kept(tmp_path, memory, steps_that_write):
    def writing():
        made = job()

        def after_update():
            if made.scheduler.last_epoch in steps_that_write:
                made.bare.wide.weight.detach().numpy()[3, 4] += 0.5

        made.after_update = after_update
        return made

    data, config = batches(14), CONFIG | {"snapshot.memory": memory}
    writing().guarded(tmp_path, data, config, steps=9)
    assert_same_bits(writing().guarded(tmp_path, data, config), writing().plain(data))


def test_a_step_checks_a_frozen_weight_of_the_optimizer_only_once_it_has_thawed():
    made = job()
    finiteness = FinitenessCheck(Watched(made.objects))

    def checked():
        return {key.removeprefix("model/") for key, _ in finiteness.changed_by_a_step(lambda: True)}

    assert checked() == {"head.weight", "head.bias"}
    made.bare.up.bias.requires_grad_()
    made.bare.wide.bias.add_(1)
    assert checked() == {"head.weight", "head.bias", "up.bias", "wide.bias"}
