"""The diagnosis of an epoch's last batch looks past its end, which a trainer never fetches."""

import pytest

import guard
from tests.support import huggingface
from tests.support.trainers import BATCH, SAMPLES, Samples


@pytest.mark.slow
def test_the_epoch_after_a_skipped_last_batch_is_trained(tmp_path):
    data = Samples(poisoned=[SAMPLES - 1])
    trainer = huggingface.make_trainer(tmp_path, data, kind=huggingface.InOrder)
    run = guard.attach(trainer, dir=tmp_path)
    trainer.train()
    steps = SAMPLES // BATCH
    assert [each.step for each in run.incidents] == [steps - 1, 2 * steps - 1]
    assert trainer.state.global_step == 2 * steps
