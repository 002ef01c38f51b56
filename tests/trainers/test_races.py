"""Under a trainer, a race cures a harmed run, and shows in no bit, log or callback of a healthy one."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, StackDataset

import guard
from tests.support import damage, huggingface, lightning
from tests.support.trainers import bits, remedies, seed_all

STEPS = 90
pytestmark = pytest.mark.slow


def dataset():
    inputs, labels = damage.samples(32 * 22)
    return StackDataset(x=inputs, labels=labels)


def under_hugging_face(folder, network, rate, guarded):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, x, labels):
            return {"loss": damage.cross_entropy(self.net, (x, labels))}

    seed_all()
    model, diary = Model(), huggingface.Diary()
    arguments = huggingface.transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        learning_rate=rate,
        per_device_train_batch_size=16,
        gradient_accumulation_steps=2,
        logging_steps=7,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = huggingface.transformers.Trainer(model, arguments, train_dataset=dataset(), callbacks=[diary])
    run = guarded and guard.attach(trainer, dir=folder)
    trainer.train()
    return run, model.net, (bits(model), diary.events, diary.logs, huggingface.history(trainer))


def under_lightning(folder, network, rate, guarded):
    class Module(lightning.lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch, batch_idx):
            loss = damage.cross_entropy(self.net, (batch["x"], batch["labels"]))
            self.log("loss", loss, on_epoch=True, batch_size=32)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), rate)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    seed_all()
    module, rows = Module(), lightning.Rows()
    trainer = lightning.make_trainer(folder, max_epochs=STEPS // 22, logger=rows, log_every_n_steps=1)
    run = guarded and guard.attach(trainer, dir=folder)
    trainer.fit(module, DataLoader(dataset(), 32, shuffle=True))
    return run, module.net, (bits(module), rows.column("loss_step"), rows.column("loss_epoch"))


@pytest.mark.parametrize("train", [under_hugging_face, under_lightning])
def test_a_healthy_run_wins_its_race_unchanged(tmp_path, train):
    run, _, seen = train(tmp_path / "guarded", damage.Fading, damage.SOUND_RATE, guarded=True)
    (sign,) = [incident for incident in run.incidents if incident.kind == "damage"]
    assert not remedies(run) and "trial runs" in sign.message
    assert seen == train(tmp_path / "plain", damage.Fading, damage.SOUND_RATE, guarded=False)[2]


@pytest.mark.parametrize("train", [under_hugging_face, under_lightning])
def test_dying_units_are_cured(tmp_path, train):
    run, net, _ = train(tmp_path, damage.classifier, damage.DEADLY_RATE, guarded=True)
    assert remedies(run)[0][1:] == ("rollback", "lower_lr") and damage.held_out_loss(net) < 0.8
