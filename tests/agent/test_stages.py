"""Scripts that call `train` more than once, and notebooks that run a cell again."""

import contextlib
import gc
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
