"""Both trainers skip a batch that raises, in the model or in the loader, as they skip one of NaN."""

import pytest
import torch

import guard
from tests.support import huggingface, lightning
from tests.support.trainers import Samples, bits, remedies

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
BAD = 45


class Corrupt(Samples):
    def __getitem__(self, place):
        if place == BAD:
            raise OSError("cannot identify image file")
        return super().__getitem__(place)


def too_large():
    samples = Samples()
    samples.x[BAD] = 100
    return samples


def refuse_large(module, inputs):
    if inputs[0].max() > 50:
        raise torch.OutOfMemoryError("Tried to allocate 80 GiB")


def with_huggingface(folder, data):
    options = {"kind": huggingface.InOrder, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    trainer = huggingface.make_trainer(folder, data, **options)
    trainer.model.layers.register_forward_pre_hook(refuse_large)
    run = guard.attach(trainer, dir=folder)
    trainer.train()
    return run, bits(trainer.model)


def with_lightning(folder, data):
    model = lightning.Regressor()
    model.layers.register_forward_pre_hook(refuse_large)
    trainer = lightning.make_trainer(folder, max_epochs=1, accumulate_grad_batches=2, limit_val_batches=0)
    run = guard.attach(trainer, dir=folder)
    trainer.fit(model, lightning.loader(data))
    return run, bits(model)


@pytest.mark.parametrize("train", [with_huggingface, with_lightning])
def test_the_batch_is_skipped_and_the_error_quoted(tmp_path, train):
    _, expected = train(tmp_path / "nan", Samples(poisoned=[BAD]))
    for data, quote in ((Corrupt(), "cannot identify image file"), (too_large(), "allocate 80 GiB")):
        run, ended_with = train(tmp_path / quote, data)
        assert remedies(run) == [(5, "skip")] and quote in run.incidents[0].message
        assert ended_with == expected
