"""Scripts that call `train` more than once, and notebooks that run a cell again."""

import contextlib
import gc
import random
import shutil
import threading

import pytest
import torch

import guard
from tests.support.training import Job, assert_same_bits, batches, mlp, once


class Killed(BaseException):
    pass


def job_killed_at(place):
    def before_update():
        if job.run.index == place:
            raise Killed

    job = Job()
    job.before_update = before_update
    return job


def two_stages(job, run):
    list(run.train(job.step, batches(12), steps=10))
    job.optimizer.param_groups[0]["lr"] *= 0.1
    list(run.train(job.step, batches(12, seed=3), steps=20))


def an_outer_epoch_loop(job, run):
    data = batches(6)
    for _ in range(4):
        list(run.train(job.step, data))


def epochs_and_then_other_data(job, run):
    list(run.train(job.step, batches(4), epochs=3))
    list(run.train(job.step, batches(9, seed=3)))


@pytest.mark.parametrize(
    ("script", "length"), [(two_stages, 20), (an_outer_epoch_loop, 24), (epochs_and_then_other_data, 21)]
)
@pytest.mark.parametrize("place", [7, 11, 13, 19])
def test_a_script_resumes_in_the_stage_where_it_was_killed(tmp_path, script, length, place):
    def bits_after(folder, killed_at=None):
        job = job_killed_at(killed_at)
        with contextlib.suppress(Killed):
            script(job, job.watch(folder, {"checkpoint.every": 6}))
            assert job.run.index == length
        return job.bits()

    bits_after(tmp_path, place)
    assert_same_bits(bits_after(tmp_path), bits_after(tmp_path / "whole"))


def test_the_set_up_after_watch_sees_what_it_saw_at_the_first_start(tmp_path):
    def start(killed_at):
        job = job_killed_at(killed_at)
        job.extras = [own := torch.Generator().manual_seed(3)]
        job.after_update = lambda: torch.rand(1, generator=own)
        run = job.watch(tmp_path, {"checkpoint.every": 4})
        seen = run.index, [torch.rand(1), random.random(), own.get_state()], job.bare.fc1.weight.clone()
        with contextlib.suppress(Killed):
            list(run.train(job.step, batches(8)))
        return *seen, job.bare.fc1.weight

    _, numbers, weights, _ = start(killed_at=5)
    index, numbers_again, weights_again, result = start(None)
    assert index == 4
    assert_same_bits([numbers_again, weights_again], [numbers, weights])
    index, numbers_again, weights_again, _ = start(None)  # it has ended, so the script gets its result
    assert index == 8
    assert_same_bits([numbers_again, weights_again], [numbers, result])


def three_stages(folder, killed_at=None):
    """The first is left early, and the second has another head. Returns what the script saw between them."""
    job, seen = job_killed_at(killed_at), []
    run = job.watch(folder, {"checkpoint.every": 2, "checkpoint.keep": 1})
    for step in run.train(job.step, batches(9), steps=100):
        if step.index == 3:
            break
    seen.append([run.index, job.bits()])
    job.bare.fc2.reset_parameters()
    list(run.train(job.step, batches(9, seed=1), steps=7))
    seen.append([run.index, job.bits()])
    with contextlib.suppress(Killed):
        list(run.train(job.step, batches(9, seed=2), steps=16))
    return [*seen, job.bits()]


def test_the_code_after_a_finished_stage_gets_that_stages_state_or_is_refused(tmp_path):
    whole = three_stages(tmp_path / "whole")
    three_stages(tmp_path, killed_at=15)
    assert_same_bits(three_stages(tmp_path), whole)
    assert_same_bits(three_stages(tmp_path), whole)
    for checkpoint in (tmp_path / "job/checkpoints").glob("step-00000004-*"):
        shutil.rmtree(checkpoint)
    with pytest.raises(guard.CheckpointError, match="ended at step 4"):
        three_stages(tmp_path)


def test_a_script_may_leave_out_its_finished_stages_itself(tmp_path):
    def script(folder, killed_at=None):
        job = job_killed_at(killed_at)
        run = job.watch(folder, {"checkpoint.every": 2})
        with contextlib.suppress(Killed):
            for steps in (3, 6, 9):
                if run.index < steps:
                    list(run.train(job.step, batches(9, seed=steps), steps=steps))
        return job.bits()

    script(tmp_path, killed_at=5)
    assert_same_bits(script(tmp_path), script(tmp_path / "whole"))


def test_a_limit_that_is_already_spent_is_explained(tmp_path):
    job = Job()
    job.guarded(tmp_path, batches(4), epochs=3)
    with pytest.raises(guard.UsageError, match="for 3 more, pass epochs=6"):
        list(job.run.train(job.step, batches(5), epochs=3))


def test_other_data_may_have_a_higher_loss(tmp_path):
    job = Job(mlp)
    job.guarded(tmp_path, batches(150))
    list(job.run.train(job.step, [(x, y + torch.randn_like(y)) for x, y in batches(100)]))
    assert job.incidents == []


def test_after_a_break_the_next_call_finishes_the_epoch(tmp_path):
    job, data = Job(), batches(12)
    for step in job.watch(tmp_path).train(job.step, data):
        if step.index == 5:
            break
    assert [step.index for step in job.run.train(job.step, data)] == list(range(6, 12))


def test_after_an_interrupted_step_its_batch_comes_again(tmp_path):
    def step(batch):
        if job.run.index == 5 and is_first():
            raise KeyboardInterrupt
        return job.step(batch)

    job, data, is_first = Job(), batches(12), once()
    with pytest.raises(KeyboardInterrupt):
        list(job.watch(tmp_path).train(step, data))
    list(job.run.train(step, data))
    assert_same_bits(job.bits(), Job().plain(data))


def test_weights_swapped_in_for_an_evaluation_are_not_saved(tmp_path):
    job = Job()
    for step in job.watch(tmp_path, {"checkpoint.every": 5}).train(job.step, batches(12)):
        if step.index == 7:
            torch.nn.init.zeros_(job.bare.fc1.weight)
            break
    assert_same_bits(Job().guarded(tmp_path, batches(12)), Job().plain(batches(12)))


def test_watching_again_replaces_a_run_that_is_not_training(tmp_path):
    job = Job()
    first = job.watch(tmp_path)
    job.guarded(tmp_path, batches(3))
    assert (first.index, job.run.index) == (0, 3)


def test_a_run_that_is_collected_on_another_thread_lets_its_name_go(tmp_path):
    job = Job()
    job.itself = job
    job.watch(tmp_path)
    del job
    collector = threading.Thread(target=gc.collect)
    collector.start()
    collector.join()
    for closer in [thread for thread in threading.enumerate() if thread.name == "guard-close"]:
        closer.join()
    assert Job().watch(tmp_path).index == 0
