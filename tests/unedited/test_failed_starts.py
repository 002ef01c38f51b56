"""An unedited script whose guard cannot start trains as it would alone, unless only the guard resumes it."""

import contextlib
import os
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import guard
from guard.runs.assignment import Assignment
from guard.runs.run_folder import RunFolder
from guard_agents.control.lease import Lease
from tests.support.trainers import Samples, bits, network, seed_all
from tests.support.unedited import exec_script

pytestmark = pytest.mark.slow

FAULTS = [
    ("engine.assembly._core", guard.GuardError),
    ("engine.assembly._core", KeyError),
    ("control.leader.Leader._make_folder", guard.GuardError),
    ("control.leader.Leader._make_folder", KeyError),
    ("restore.storage_tier.StorageTier.open", KeyError),
    ("engine.resume.SavedRun.newest", guard.CheckpointError),
    ("frontends.resumes.check.ResumeCheck.recognise", KeyError),
    ("engine.resume.Resumer.finish_resuming", guard.CheckpointError),
    ("engine.session.Session.guarding", KeyError),
]


def hugging_face(folder, resume=None):
    import transformers

    from guard_agents.frontends.unedited import trainers
    from tests.support.huggingface import Diary, make_trainer

    class Drawing(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            torch.rand(1)

        on_epoch_begin = on_train_begin

    trainers.install_huggingface(transformers.trainer)
    diary = Diary()
    options = {"save_strategy": "steps", "save_steps": 5, "callbacks": [Drawing(), diary]}
    trainer = make_trainer(folder, Samples(jitter=0.1, size=32), **options)
    trainer.train(resume and f"{resume}/checkpoint-5")
    return bits(trainer.model), [event for event in diary.events if event[0] != "epoch_begin"]


def lightning(folder, resume=None):
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.trainer import trainer as module

    from guard_agents.frontends.unedited import trainers
    from tests.support.lightning import Diary, Regressor, loader, make_trainer

    warnings.simplefilter("ignore")
    trainers.install_lightning(module)
    model = Regressor()
    diary = Diary()
    saves = ModelCheckpoint(folder, "{step}", every_n_train_steps=5, save_top_k=-1)
    data = loader(Samples(jitter=0.1, size=32), shuffle=True, generator=torch.Generator().manual_seed(3))
    trainer = make_trainer(folder, [diary, saves])
    trainer.fit(model, data, loader(Samples(size=8)), ckpt_path=resume and f"{resume}/step=5.ckpt")
    return bits(model), [event for event in diary.events if event[0].endswith("_end")]


def accelerated_loop(folder=None):
    from accelerate import Accelerator

    model = network()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    data = torch.utils.data.DataLoader(Samples(jitter=0.1, size=32), 4, shuffle=True)
    model, optimizer, data = accelerator.prepare(model, torch.optim.Adam(model.parameters()), data)
    for batch in data:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.mse_loss(model(batch["x"]), batch["labels"]))
            optimizer.step()
            optimizer.zero_grad()
    return bits(model)


def failing(target, error):
    os.environ.pop("GUARD_BARRIER", None)

    def fail(*_, **__):
        raise error("injected")

    return mock.patch(f"guard_agents.{target}", fail)


@contextlib.contextmanager
def another_job_has_the_run():
    lease = Lease(RunFolder("runs", "job"), "another", 0)
    if Assignment.from_environment() and not (dist.is_initialized() and dist.get_rank()):
        Path("runs/job").mkdir(parents=True)
        lease.acquire()
    try:
        yield
    finally:
        lease.release()


def in_one_group():
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # the group exists, so nobody calls it


@pytest.mark.parametrize(("train", "ranks"), [(hugging_face, 1), (hugging_face, 2), (lightning, 1)])
def test_a_trainer_has_the_plain_bits_wherever_the_start_fails(tmp_path, train, ranks):
    def script():
        in_one_group()
        ends = {}
        side = "guarded" if Assignment.from_environment() else "plain"
        for place, (target, error) in enumerate(FAULTS):
            for resume in (None, "plain/0-None"):
                with failing(target, error):
                    ends[target, error.__name__, resume] = train(f"{side}/{place}-{resume}", resume)
        return ends

    ended = exec_script(script, tmp_path, plain=True, ranks=ranks)
    assert [case for case, end in ended.result.items() if end != ended.plain[case]] == []
    assert ended.stderr.count("goes on unguarded") == 2 * len(FAULTS)


@pytest.mark.parametrize(("target", "error"), [FAULTS[place] for place in (1, 2, 4, 6, 8)])
def test_an_accelerated_loop_has_the_plain_bits_wherever_the_start_fails(tmp_path, target, error):
    def script():
        with failing(target, error):
            return accelerated_loop()

    ended = exec_script(script, tmp_path, plain=True)
    assert ended.result == ended.plain and "goes on unguarded" in ended.stderr


@pytest.mark.parametrize(("train", "ranks"), [(hugging_face, 1), (hugging_face, 2), (lightning, 1)])
def test_a_trainer_is_refused_under_a_live_name(tmp_path, train, ranks):
    def script():
        in_one_group()
        with another_job_has_the_run(), pytest.raises(guard.GuardError, match="already live"):
            train("out")

    ended = exec_script(script, tmp_path, ranks=ranks)
    assert "is not started" in ended.stderr and not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("train", [hugging_face, lightning])
def test_a_trainer_that_resumes_by_itself_goes_on_under_a_live_name(tmp_path, train):
    def resumed():
        with another_job_has_the_run():
            return train("second", resume="first")

    def plain():
        train("first")
        return resumed()

    ended = exec_script(resumed, tmp_path, plain=plain)
    assert ended.result == ended.plain
    assert "from step 5 the Trainer goes on unguarded: the run 'job' is already live" in ended.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_loop_goes_on_under_a_live_name(tmp_path, ranks):
    def script():
        in_one_group()
        seed_all()
        with another_job_has_the_run():
            return accelerated_loop()

    ended = exec_script(script, tmp_path, plain=True, ranks=ranks)
    assert ended.result == ended.plain and "goes on unguarded: the run 'job' is already live" in ended.stderr


def test_a_callbacks_own_error_is_not_taken_for_the_guards(tmp_path):
    def script():
        import transformers

        from guard_agents.frontends.unedited import trainers
        from tests.support.huggingface import make_trainer

        class Failing(transformers.TrainerCallback):
            def on_epoch_begin(self, *_, **__):
                raise KeyError("the script's")

        os.environ.pop("GUARD_BARRIER")
        trainers.install_huggingface(transformers.trainer)
        with pytest.raises(KeyError, match="the script's"):
            make_trainer("out", callbacks=[Failing()]).train()

    assert "unguarded" not in exec_script(script, tmp_path).stderr


@pytest.mark.parametrize("train", [hugging_face, lightning])
def test_a_trainer_whose_saved_run_no_longer_fits_has_the_plain_bits(tmp_path, train):
    def other_model():
        with mock.patch(
            f"tests.support.{train.__name__.replace('_', '')}.network", lambda linear: network(True)
        ):
            train("first")

    exec_script(other_model, tmp_path)
    ended = exec_script(lambda: train("second"), tmp_path, plain=True)
    assert ended.result == ended.plain and "goes on unguarded: cannot resume" in ended.stderr
