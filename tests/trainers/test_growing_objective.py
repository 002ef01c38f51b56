"""Under a trainer, the experiment on a rising loss shows in no bit, log or callback."""

import pytest

import guard
from tests.support import huggingface, lightning
from tests.support.trainers import bits, remedies

STEPS = 110
FROM_THE_START = {"snapshot.memory": 0}
pytestmark = pytest.mark.slow


def weight(step):
    return 1 + 3 * max(0, step - 55)


def assert_judged(run):
    assert not remedies(run) and "weights are not to blame" in run.incidents[0].message


def test_hugging_face(tmp_path):
    class Ramped(huggingface.transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * weight(self.state.global_step)

    def train(guarded):
        diary = huggingface.Diary()
        trainer = huggingface.make_trainer(
            tmp_path / str(guarded), kind=Ramped, callbacks=[diary], max_steps=STEPS, logging_steps=1
        )
        run = guarded and guard.attach(trainer, dir=tmp_path, config=FROM_THE_START)
        trainer.train()
        return run, (bits(trainer.model), diary.events, diary.logs)

    run, seen = train(guarded=True)
    assert_judged(run)
    assert seen == train(guarded=False)[1]


def test_lightning(tmp_path):
    class Ramped(lightning.Regressor):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * weight(self.global_step)

        def on_train_batch_end(self, outputs, *_):
            self.epoch_means["batch", self.global_step] = float(outputs["loss"])

    def train(guarded):
        module, trainer = Ramped(), lightning.make_trainer(tmp_path, max_epochs=STEPS // 22)
        run = guarded and guard.attach(trainer, dir=tmp_path, config=FROM_THE_START)
        trainer.fit(module, lightning.loader(shuffle=True))
        return run, (bits(module), module.epoch_means, trainer.logger.rows)

    run, seen = train(guarded=True)
    assert_judged(run)
    assert seen == train(guarded=False)[1]
