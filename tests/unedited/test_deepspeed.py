"""A hand-written DeepSpeed loop that never imports the guard. `sharded/test_layouts.py` has each stage."""

from pathlib import Path

import pytest
import torch.distributed as dist

from tests.sharded.test_deepspeed import BF16, FP16, UNTESTED
from tests.support.faults import sgd
from tests.support.layouts import Zero
from tests.support.training import NAN, assert_same_bits
from tests.support.unedited import exec_script

pytestmark = [pytest.mark.slow, pytest.mark.extra]

ACCUMULATING = {"gradient_accumulation_steps": 2, "gradient_clipping": 0.5}


def told(ended):
    return [(each.step, each.kind, each.actions) for each in ended.incidents]


def test_a_rollback_sets_whole_checkpoints_aside_and_puts_latest_back(tmp_path):
    def script():
        job = Zero(3, sgd(0.05), **UNTESTED)
        latest = []
        for step, batch in enumerate(job.data(110)):
            for group in job.optimizer.param_groups:
                group["lr"] = 0.05 if step < 60 else 1.0
            job.step(batch)
            if step >= 60 and (tag := Path("saved/latest").read_text()) not in latest[-1:]:
                latest.append(tag)
            if step % 2 == 1 and step < 64:
                job.model.save_checkpoint("saved")
        job.model.load_checkpoint("saved")
        return latest, job.model.global_steps

    ended = exec_script(script, tmp_path, ranks=2)
    latest, resumed = ended.result
    assert "global_step62" in latest and resumed <= 60, ended.stderr
    assert not (tmp_path / "saved/global_step62").exists()
    assert len(list(tmp_path.glob("runs/job/rolled-back/step-62/global_step62.rejected/*"))) == 4


def test_overflows_accumulation_and_its_own_checkpoints_are_left_as_they_are(tmp_path):
    def script():
        job = Zero(2, **FP16, **ACCUMULATING)
        for batch in job.data(24):
            job.step(batch)
        job.model.save_checkpoint("saved", "last")
        job.model.load_checkpoint("saved")
        for batch in job.data(4):
            job.step(batch)
        return job.bits(), job.model.skipped_steps

    ended = exec_script(script, tmp_path, ranks=2, plain=True)
    assert_same_bits(ended.result[0], ended.plain[0])
    assert ended.result[1] > 0 and ended.incidents == []
    assert "(293 trainable parameters)" in ended.stderr and "unguarded" not in ended.stderr, ended.stderr


@pytest.mark.parametrize("stage", [1, 3])
def test_a_bad_update_changes_neither_weights_nor_moments(tmp_path, stage):
    def script():
        job, unchanged = Zero(stage, **BF16, **ACCUMULATING), []
        data = job.data(60)
        if dist.get_rank():
            data[20][0][2, 1] = NAN
        for step in range(30):
            before = job.bits()[:2]
            job.step(data[2 * step]), job.step(data[2 * step + 1])
            if step == 10:
                unchanged.append((before, job.bits()[:2]))
        return unchanged

    ended = exec_script(script, tmp_path, ranks=2)
    assert told(ended) == [(10, "non_finite", ("skip",))], ended.stderr
    for before, after in ended.result:
        assert_same_bits(before, after)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_divergence_is_rolled_back_while_the_engine_counts_on(tmp_path, stage):
    def script():
        job = Zero(stage, sgd(0.05), **UNTESTED)
        losses = []
        for step, batch in enumerate(job.data(110)):
            for group in job.optimizer.param_groups:
                group["lr"] = 0.05 if step < 60 else 1.0
            losses.append(job.step(batch).item())
        return losses, job.model.global_steps, job.scheduler.last_epoch + job.model.skipped_steps

    ended = exec_script(script, tmp_path, ranks=2)
    losses, *counts = ended.result
    assert {"rollback", "lower_lr"} <= set(ended.actions) and counts == [110, 110], ended.stderr
    assert sum(losses[-10:]) < sum(losses[:10]), ended.stderr
