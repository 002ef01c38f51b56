"""An unedited script's own checkpoints, whoever writes them, around a rollback."""

import contextlib
import copy
import gzip
import io
import json
import os
import pickle
import shutil
import sys
import tempfile
import threading
import zipfile
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from guard.runs.run_folder import RunFolder
from tests.support.training import NAN, batches, mlp, mse
from tests.support.unedited import exec_script

pytestmark = pytest.mark.slow

ONSET = 100
EVERY = 10


def train(save, *, fault=True, steps=170, wrap=lambda model: model):
    """Call `save` every ten steps, and return right after a rollback, as a killed job would."""
    torch.manual_seed(0)
    model = mlp()
    model.register_buffer("saved_at", torch.zeros(()))
    wrap(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step, batch in enumerate(batches(steps), start=1):
        optimizer.param_groups[0]["lr"] = 1.5 if fault and step > ONSET else 0.01
        optimizer.zero_grad()
        mse(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if optimizer.state[model.fc2.bias]["step"] < step:
            return step
        if step % EVERY == 0:
            model.saved_at.fill_(step)
            save(model, optimizer, step)
    assert not fault
    return None


def newest(pattern, key=str):
    return max(Path().glob(pattern), key=key)


def by_time(path):
    return path.stat().st_mtime_ns


def step_in(state):
    return int(state["saved_at"])


def in_two_formats(model, optimizer, step):
    Path("state").mkdir(exist_ok=True)
    safetensors.torch.save_file(model.state_dict(), "state/model.safetensors")
    torch.save(optimizer.state_dict(), "state/optimizer.bin")
    Path("state/position.json").write_text(json.dumps({"step": step, "epoch": 0}))


def load_two_formats():
    step = step_in(safetensors.torch.load_file("state/model.safetensors"))
    assert torch.load("state/optimizer.bin")["state"][0]["step"] == step
    return step


def load_with_position():
    step = load_two_formats()
    assert json.loads(Path("state/position.json").read_text())["step"] == step
    return step


def by_swapping_folders(model, optimizer, step):
    Path("draft").mkdir()
    torch.save(model.state_dict(), "draft/model.pt")
    Path("draft/note.txt").write_text(f"after step {step}")
    shutil.rmtree("last", ignore_errors=True)
    Path("draft").rename("last")


def load_swapped():
    step = step_in(torch.load("last/model.pt"))
    assert Path("last/note.txt").read_text() == f"after step {step}"
    return step


def through_a_buffer(model, optimizer, step):
    buffer = io.BytesIO()
    torch.save({key: value.half() for key, value in model.state_dict().items()}, buffer)
    Path("last.pt").write_bytes(buffer.getvalue())


def to_a_large_open_file(model, optimizer, step):
    with Path("last.pt").open("wb") as file:
        torch.save({**model.state_dict(), "replay": torch.zeros(1 << 16)}, file)


def into_a_zip(model, optimizer, step):
    with zipfile.ZipFile(f"model_{step}_steps.zip", "w") as archive, archive.open("policy.pth", "w") as file:
        torch.save(model.state_dict(), file)


def load_zip():
    with zipfile.ZipFile(newest("model_*", by_time)) as archive:
        return step_in(torch.load(io.BytesIO(archive.read("policy.pth"))))


def through_gzip(model, optimizer, step):
    with gzip.open("last.pt.gz", "wb") as file:
        torch.save(model.state_dict(), file)
    shutil.copyfile("last.pt.gz", "best.pt.gz")


def load_gzip():
    assert Path("best.pt.gz").read_bytes() == Path("last.pt.gz").read_bytes()
    return step_in(torch.load(io.BytesIO(gzip.decompress(Path("last.pt.gz").read_bytes()))))


def by_pickle(model, optimizer, step):
    Path("last.pkl").write_bytes(pickle.dumps(model.state_dict()))


def by_numpy(model, optimizer, step):
    np.savez("last.npz", **{key: value.numpy() for key, value in model.state_dict().items()})


def by_renaming(model, optimizer, step):
    torch.save(model.state_dict(), "last.tmp")
    if Path("last.pt").exists():
        Path("last.pt").replace("previous.pt")
    Path("last.tmp").replace("last.pt")


def in_a_thread(model, optimizer, step):
    thread = threading.Thread(target=torch.save, args=(model.state_dict(), f"{step:04}.pt"))
    thread.start()
    thread.join()


def keeping_one(model, optimizer, step):
    """It removes by the name that it remembers, and fails if that is missing."""
    Path("draft").mkdir()
    torch.save(model.state_dict(), "draft/model.pt")
    Path("draft/config.json").write_text("{}")
    Path("draft").rename(f"step-{step:04}")
    if step > EVERY:
        shutil.rmtree(f"step-{step - EVERY:04}")


def load_folder():
    assert (newest("step-*") / "config.json").exists()
    return step_in(torch.load(newest("step-*") / "model.pt"))


def in_parts_over_steps(model, optimizer, step):
    """As OLMo-core saves: threads fill the folder while training goes on, and a marker goes first."""
    folder = Path(f"step-{step:04}")
    folder.mkdir()
    torch.save({"step": step}, folder / "trainer.pt")
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    parts = [
        partial(torch.save, weights, folder / "model.pt"),
        partial(torch.save, copy.deepcopy(optimizer.state_dict()), folder / "optimizer.pt"),
        partial((folder / "config.json").write_text, "{}"),
    ]

    def write_next_part(*_):
        if parts:
            thread = threading.Thread(target=parts.pop(0))
            thread.start()
            thread.join()

    model.register_forward_pre_hook(write_next_part)
    for old in sorted(Path().glob("step-*"))[:-2]:
        (old / "config.json").unlink()
        shutil.rmtree(old)


def load_parts():
    assert len(list(newest("step-*").iterdir())) == 4
    return load_folder()


def with_pointers(model, optimizer, step):
    Path(f"step-{step}").mkdir()
    torch.save(model.state_dict(), f"step-{step}/model.pt")
    Path("latest").write_text(f"step-{step}")
    Path("iteration.txt").write_text(f"{step}\n")
    Path("link").unlink(missing_ok=True)
    Path("link").symlink_to(f"step-{step}")


def load_by_pointers():
    step = step_in(torch.load("link/model.pt"))
    assert (Path("latest").read_text(), Path("iteration.txt").read_text()) == (f"step-{step}", f"{step}\n")
    assert not Path(f"step-{step + EVERY}").exists()
    return step


def by_accelerate(model, optimizer, step):
    from accelerate.checkpointing import save_accelerator_state
    from accelerate.state import PartialState

    PartialState(cpu=True)
    Path("state").mkdir(exist_ok=True)
    save_accelerator_state("state", [model.state_dict()], [optimizer], [], [], 0, step)


def load_accelerate():
    step = load_two_formats()
    assert torch.load("state/random_states_0.pkl", weights_only=False)["step"] == step
    return step


def by_dcp(model, optimizer, step):
    import torch.distributed.checkpoint as dcp

    dcp.save(model.state_dict(), checkpoint_id="state", no_dist=True)


def load_dcp(folder):
    import torch.distributed.checkpoint as dcp

    state = {"saved_at": torch.zeros(()), **mlp().state_dict()}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return step_in(state)


LAYOUTS = {
    "two formats": (in_two_formats, load_with_position),
    "swapped folders": (by_swapping_folders, load_swapped),
    "buffer": (through_a_buffer, lambda: step_in(torch.load("last.pt"))),
    "open file": (to_a_large_open_file, lambda: step_in(torch.load(newest("last*", by_time)))),
    "zip": (into_a_zip, load_zip),
    "gzip and a copy": (through_gzip, load_gzip),
    "pickle": (by_pickle, lambda: step_in(pickle.loads(Path("last.pkl").read_bytes()))),
    "numpy": (by_numpy, lambda: step_in(np.load("last.npz"))),
    "renamed": (by_renaming, lambda: step_in(torch.load("last.pt"))),
    "thread": (in_a_thread, lambda: step_in(torch.load(newest("0*")))),
    "rotation": (keeping_one, load_folder),
    "in parts": (in_parts_over_steps, load_parts),
    "pointers": (with_pointers, load_by_pointers),
    "accelerate": (by_accelerate, load_accelerate),
    "dcp in place": (by_dcp, lambda: load_dcp("state")),
}


def write_outputs(step):
    with Path("log.txt").open("a") as log:
        log.write(f"{step}\n")
    for folder in [Path(), *Path().glob("state")]:
        (folder / "metrics.json").write_text(json.dumps({"step": step, "loss": 0.5}))
    torch.save({"images": torch.ones(4, 3), "step": step}, f"samples-{step}.pt")


def for_each_layout(home, work):
    """Do the work in a folder of its own for each layout. Return what it returned or raised."""
    results = {}
    for name in LAYOUTS:
        (home / name).mkdir(parents=True)
        os.chdir(home / name)
        try:
            results[name] = work(*LAYOUTS[name])
        except Exception as error:
            results[name] = error
    return results


@pytest.fixture(scope="module")
def rolled_back(tmp_path_factory):
    home = tmp_path_factory.mktemp("layouts")

    def work(save, load):
        def save_and_log(model, optimizer, step):
            save(model, optimizer, step)
            write_outputs(step)

        return train(save_and_log) - 1, load()

    return home, exec_script(lambda: for_each_layout(home, work), home).result


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_newest_save_after_a_rollback_is_the_last_sound_one(rolled_back, layout):
    home, results = rolled_back
    reached, resumed = results[layout]
    assert resumed == ONSET
    logged = list(range(EVERY, reached + 1, EVERY))
    assert (home / layout / "log.txt").read_text().split() == list(map(str, logged))
    assert all((home / layout / f"samples-{step}.pt").exists() for step in logged)
    for metrics in (home / layout).rglob("metrics.json"):
        assert json.loads(metrics.read_text())["step"] == logged[-1]
    assert list((home / layout).rglob("*.rejected")) and not list(home.rglob(".guard-*"))
    (run,) = (home / layout / "runs").iterdir()
    (rollback,) = [each for each in RunFolder(run.parent, run.name).read_record().incidents if each.actions]
    assert str(home / layout) in rollback.message and f"step {ONSET}." in rollback.message


@pytest.mark.extra
def test_a_healthy_script_lists_the_same_files_at_every_save(tmp_path):
    def work(save, load):
        listings = []

        def save_and_list(model, optimizer, step):
            save(model, optimizer, step)
            files = [path for path in Path().rglob("*") if path.parts[0] != "runs"]
            listings.append(
                sorted((str(path), path.lstat().st_mode, path.lstat().st_nlink) for path in files)
            )

        train(save_and_list, fault=False, steps=35)
        return listings, load()

    ended = exec_script(
        lambda: for_each_layout(tmp_path / "guarded", work),
        tmp_path,
        plain=lambda: for_each_layout(tmp_path / "plain", work),
    )
    assert ended.result == ended.plain
    assert not list(tmp_path.glob("guarded/*/runs/*/checkpoints/step-*"))


def test_a_script_may_still_read_and_remove_what_was_set_aside(tmp_path):
    def script():
        def save(model, optimizer, step):
            Path(f"step-{step}").mkdir()
            safetensors.torch.save_file(model.state_dict(), f"step-{step}/model.safetensors")
            torch.save(model.state_dict(), f"best-{step}.pt")

        train(save)
        step = ONSET + EVERY
        assert not list(Path().glob(f"*-{step}*"))
        read = [torch.load(f"best-{step}.pt"), safetensors.torch.load_file(f"step-{step}/model.safetensors")]
        Path(f"best-{step}.pt").unlink()
        shutil.rmtree(f"step-{step}")
        shutil.rmtree(f"step-{step + EVERY}")
        return list(map(step_in, read))

    assert exec_script(script, tmp_path).result == [ONSET + EVERY] * 2
    assert not list(tmp_path.glob("*-110*"))
    assert len(list(tmp_path.glob("runs/job/rolled-back/step-1[12]0/step-*/model.safetensors"))) == 2


@pytest.mark.parametrize("is_async", [pytest.param(False, marks=pytest.mark.extra), True])
def test_the_folders_of_all_ranks_go_and_come_back_whole(tmp_path, is_async):
    def script():
        import torch.distributed.checkpoint as dcp

        group = dist.new_group()
        pending = []

        def wait():
            for upload in pending:
                upload.result()
            dist.barrier()

        def save(model, optimizer, step):
            wait()
            for folder in sorted(Path().glob("step-*"))[:-1] if dist.get_rank() == 0 else ():
                shutil.rmtree(folder)
            dist.barrier()
            write = dcp.async_save if is_async else dcp.save
            response = write(model.state_dict(), checkpoint_id=f"step-{step:04}", process_group=group)
            pending[:] = [response] if is_async else []

        train(save, wrap=fully_shard)
        wait()

    ended = exec_script(script, tmp_path, ranks=2)
    assert load_dcp(max(tmp_path.glob("step-*"))) == ONSET, ended.stderr
    assert load_dcp(max(tmp_path.glob("runs/job/rolled-back/*/*"))) > ONSET


def test_checkpoints_on_another_volume_get_no_folder_of_the_guards_among_them(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as volume:
        out = Path(volume, "project", "out")
        out.mkdir(parents=True)
        if out.stat().st_dev == tmp_path.stat().st_dev:
            pytest.skip("there is no second volume")

        def script():
            def save(model, optimizer, step):
                with contextlib.chdir(out):
                    keeping_one(model, optimizer, step)
                assert [path.name for path in out.iterdir()] == [f"step-{step:04}"]

            train(save)

        exec_script(script, tmp_path)
        assert [path.name for path in out.iterdir()] == [f"step-{ONSET:04}"]
        assert list(Path(volume).glob("**/.guard-*/rolled-back/*/step-*.rejected/model.pt"))


def test_a_file_from_before_the_run_comes_back_when_every_rank_has_overwritten_it(tmp_path):
    torch.save({**mlp().state_dict(), "saved_at": torch.tensor(-1)}, tmp_path / "last.pt")

    def script():
        def save(model, optimizer, step):
            if step > ONSET:
                torch.save(model.state_dict(), "last.pt")
                dist.all_reduce(torch.zeros(1))

        def average_by_hand(model):
            for weight in model.parameters():
                weight.register_post_accumulate_grad_hook(lambda weight: dist.all_reduce(weight.grad))

        train(save, wrap=average_by_hand)

    ended = exec_script(script, tmp_path, ranks=2)
    assert step_in(torch.load(tmp_path / "last.pt")) == -1, ended.stderr
    assert step_in(torch.load(tmp_path / "last.pt.rejected")) > ONSET


def test_a_value_that_is_not_finite_costs_its_whole_save(tmp_path):
    def script():
        def save(model, optimizer, step):
            torch.save(optimizer.state_dict(), "optimizer.pt")
            factor = NAN if step == 20 else 1
            torch.save({key: value * factor for key, value in model.state_dict().items()}, "model.pt")

        train(save, fault=False, steps=25)

    exec_script(script, tmp_path)
    assert step_in(torch.load(tmp_path / "model.pt")) == 10
    assert torch.load(tmp_path / "optimizer.pt")["state"][0]["step"] == 10


def test_a_run_that_ends_in_a_rise_adds_no_file_to_the_scripts_own(tmp_path):
    def save_and_change_the_task(model, optimizer, step):
        torch.save(model.state_dict(), "last.pt")
        if step == ONSET:
            model.register_forward_hook(lambda module, inputs, output: output + 10)

    exec_script(lambda: train(save_and_change_the_task, fault=False, steps=ONSET + 20), tmp_path)
    assert [path.name for path in tmp_path.glob("last*")] == ["last.pt"]
    (kept,) = tmp_path.glob("runs/job/last-good/*/last.pt")
    assert ONSET - EVERY <= step_in(torch.load(kept)) <= ONSET


def test_after_a_jump_of_the_rate_the_last_sound_file_is_left_in_sight(tmp_path):
    def script():
        with pytest.raises(AssertionError):  # no rollback comes in time
            train(lambda model, *_: torch.save(model.state_dict(), "last.pt"), steps=ONSET + 20)

    exec_script(script, tmp_path)
    assert step_in(torch.load(tmp_path / "last.pt.last-good")) == ONSET


def test_a_run_that_ends_in_a_rise_leaves_the_last_sound_save(tmp_path):
    def script():
        with pytest.raises(AssertionError):  # no rollback comes in time
            train(in_two_formats, steps=ONSET + 20)

    exec_script(script, tmp_path)
    assert step_in(safetensors.torch.load_file(tmp_path / "state/model.safetensors")) == ONSET + 20
    (kept,) = tmp_path.glob("runs/job/last-good/*")
    assert step_in(safetensors.torch.load_file(kept / "model.safetensors")) == ONSET
    assert len(list(kept.iterdir())) == 3


def test_a_halt_names_the_checkpoint_to_resume_from(tmp_path):
    ended = exec_script(lambda: train(keeping_one), tmp_path, config={"mode": "halt"})
    assert ended.result.incident.message == next(each for each in ended.incidents if each.actions).message
    assert str(max(tmp_path.glob("step-*"))) in ended.result.incident.message
    assert step_in(torch.load(max(tmp_path.glob("step-*")) / "model.pt")) == ONSET


def test_the_mode_observe_moves_nothing(tmp_path):
    def script():
        with pytest.raises(AssertionError):
            train(keeping_one, steps=ONSET + 50)

    exec_script(script, tmp_path, config={"mode": "observe"})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["runs", "step-0150"]
    assert not list(tmp_path.glob("runs/job/*/*/*.pt"))


RECIPE = """
from guard_agents.restore.writers import CheckpointWriter, Listing


class VaultWriter(CheckpointWriter):
    def list(self, written, model):
        if written.suffix != ".vault":
            return None
        return Listing([written, written.with_suffix(".index")])

    def validate(self, path):
        import vault

        return None if vault.is_whole(path) else "its checksum is wrong"
"""


def test_a_new_writer_takes_one_file(tmp_path):
    """This is the recipe in docs/contributing.md, for a compressed format that nothing else could read."""

    def script():
        import zlib

        from guard_agents import adapters, libraries

        Path("vault.py").write_text(RECIPE)
        adapters.__path__.append(str(tmp_path))
        libraries.ADAPTED += ("vault",)
        vault = sys.modules["vault"] = ModuleType("vault")
        vault.is_whole = lambda path: bool(zlib.decompress(Path(path).read_bytes()))

        def save(model, optimizer, step):
            Path("last.vault").write_bytes(zlib.compress(pickle.dumps(model.state_dict()).hex().encode()))
            Path("last.index").write_text(f"step {step}")

        train(save)

    ended = exec_script(script, tmp_path)
    assert (tmp_path / "last.index").read_text() == f"step {ONSET}", ended.stderr


def test_an_incident_tells_of_the_safe_checkpoint_in_the_past(tmp_path):
    def script():
        train(lambda model, optimizer, step: torch.save(model.state_dict(), "last.pt"))

    ended = exec_script(script, tmp_path)
    recorded = "\n".join(incident.message for incident in ended.incidents)
    assert "that is safe to resume from is" in ended.stderr and "is safe" not in recorded
    assert "that was safe to resume from at that time was" in recorded
