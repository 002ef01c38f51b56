import lightning
import torch
import torchmetrics
from torch.utils.data import DataLoader

from tests.support.trainers import BATCH, Crash, Samples, network


class Regressor(lightning.LightningModule):
    def __init__(self, schedule=None):
        super().__init__()
        self.layers, self.schedule = network(linear=schedule is not None), schedule
        self.error = torchmetrics.MeanAbsoluteError()
        self.losses, self.epoch_means = [], {}

    def training_step(self, batch, batch_idx):
        batch = batch[0] if isinstance(batch, list) else batch
        guess = self.layers(batch["x"])
        loss = torch.nn.functional.mse_loss(guess, batch["labels"])
        self.error(guess, batch["labels"])
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=BATCH)
        self.log("error", self.error, on_step=False, on_epoch=True)
        self.losses.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.epoch_means[self.current_epoch] = (len(self.losses), float(torch.stack(self.losses).mean()))
        self.losses.clear()

    def validation_step(self, batch, batch_idx):
        loss = torch.nn.functional.mse_loss(self.layers(batch["x"]), batch["labels"])
        self.log("val_loss", loss, batch_size=BATCH, sync_dist=True)

    def configure_optimizers(self):
        if self.schedule is not None:
            optimizer = torch.optim.SGD(self.parameters(), lr=0.02)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        by_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        by_epoch = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return [optimizer], [{"scheduler": by_step, "interval": "step"}, {"scheduler": by_epoch}]


class TwoOptimizers(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.first, self.second = network(), network()

    def training_step(self, batch):
        for model, optimizer in zip((self.first, self.second), self.optimizers(), strict=True):
            optimizer.zero_grad()
            self.manual_backward(torch.nn.functional.mse_loss(model(batch["x"]), batch["labels"]))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(model.parameters(), lr=0.01) for model in (self.first, self.second)]


class Rows(lightning.pytorch.loggers.Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows, self.endings = [], []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def log_hyperparams(self, *_):
        pass

    def finalize(self, status):
        self.endings.append(status)

    def column(self, name):
        return [(step, metrics[name]) for step, metrics in self.rows if name in metrics]


class Diary(lightning.Callback):
    """Its hooks draw random numbers, so any change in their order shows in the bits."""

    def __init__(self, crash_at=None):
        self.events, self.crash_at = [], crash_at

    def note(self, event, trainer):
        torch.rand(1)
        self.events.append((event, trainer.global_step, trainer.current_epoch, trainer.fit_loop.batch_idx))
        if event == "train_batch_end" and trainer.global_step == self.crash_at:
            raise Crash


def _note(event):
    return lambda self, trainer, *_: self.note(event, trainer)


_EVENTS = "train_start train_epoch_start train_batch_start train_batch_end validation_end train_epoch_end"
for _event in _EVENTS.split():
    setattr(Diary, f"on_{_event}", _note(_event))


def loader(data=None, **options):
    return DataLoader(Samples() if data is None else data, batch_size=BATCH, **options)


def make_trainer(folder, callbacks=(), **arguments):
    saves = any(isinstance(each, lightning.pytorch.callbacks.Checkpoint) for each in callbacks)
    defaults = {"max_epochs": 2, "log_every_n_steps": 1, "enable_progress_bar": False, "logger": Rows()}
    return lightning.Trainer(
        accelerator="cpu",
        default_root_dir=folder,
        callbacks=list(callbacks),
        enable_checkpointing=saves,
        enable_model_summary=False,
        **(defaults | arguments),
    )
