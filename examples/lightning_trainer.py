"""Trains a linear autoencoder on scikit-learn's digits with Lightning, through two faults.

Run: python examples/lightning_trainer.py [--poison] [--diverge] [--unguarded] [--devices 2]
"""

import argparse
import os

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

import guard


class Autoencoder(lightning.LightningModule):
    def __init__(self, peak_lr: float) -> None:
        super().__init__()
        self.peak_lr = peak_lr
        self.layers = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 64))

    def reconstruction_error(self, images: torch.Tensor) -> torch.Tensor:
        return (self.layers(images) - images).square().sum(1).mean()

    def training_step(self, images: torch.Tensor) -> torch.Tensor:
        loss = self.reconstruction_error(images)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, images: torch.Tensor) -> None:
        self.log("val_loss", self.reconstruction_error(images), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.peak_lr)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=150)
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    parser.add_argument("--poison", action="store_true", help="put a NaN into one image")
    parser.add_argument("--diverge", action="store_true", help="warm up to a learning rate that is too high")
    parser.add_argument("--unguarded", action="store_true")
    options = parser.parse_args(arguments)

    lightning.seed_everything(0, verbose=False)
    images = torch.tensor(load_digits().data).float() / 16
    if options.poison:
        images[700, 30] = torch.nan
    trainer = lightning.Trainer(
        max_steps=200,
        devices=options.devices,
        default_root_dir="outputs/lightning",
        log_every_n_steps=10,
        enable_progress_bar=False,
    )

    if not options.unguarded:
        guard.attach(trainer)
    model = Autoencoder(peak_lr=0.2 if options.diverge else 0.05)
    trainer.fit(model, DataLoader(images[:1600], 16, shuffle=True), DataLoader(images[1600:], 64))
    if trainer.is_global_zero:
        print(f"validation loss: {trainer.callback_metrics['val_loss']:.3f}")


if __name__ == "__main__":
    main()
