"""`recompute_every` finds a rank whose results are wrong but finite, and harms no healthy run."""

import random

from tests.support.ranks import on_ranks
from tests.support.training import Job, assert_same_bits, batches, mse

EVERY_FIVE = {"recompute_every": 5}


def test_a_healthy_run_keeps_its_bits_and_a_failing_rank_is_named(tmp_path):
    def scenario(rank):
        data, luck = batches(60, rank), random.Random(0)
        expected, healthy = Job().plain(data), Job()
        assert_same_bits(healthy.guarded(tmp_path / "healthy", data, EVERY_FIVE), expected)

        def wrong_backward(model, batch):
            loss = mse(model, batch)
            if rank == 1 and failing.run.index > 20:
                loss.register_hook(lambda gradient: gradient * (1 + 1e-4 * luck.random()))
            return loss

        failing = Job(loss=wrong_backward)
        failing.guarded(tmp_path / "failing", data, EVERY_FIVE)
        return healthy.incidents, failing.incidents

    (none, (incident,)), _ = on_ranks(2, scenario)
    assert none == []
    assert (incident.kind, incident.rank, incident.step) == ("faulty_host", 1, 30)
    assert "last clean check was at step 20" in incident.message


def test_a_scripts_own_randomness_is_told_once_and_ends_the_checks(tmp_path):
    luck, calls = random.Random(0), []

    def noisy(model, batch):
        calls.append(job.run.index)
        return mse(model, batch) * (1 + 0.01 * luck.random())

    job = Job(loss=noisy)
    job.guarded(tmp_path, batches(30), EVERY_FIVE)
    assert [(each.kind, each.host, each.count) for each in job.incidents] == [("not_repeatable", None, 1)]
    assert len(calls) == 32
