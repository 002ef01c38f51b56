"""Incidents reach a trainer's own loggers, and a skipped step's NaN does not."""

import math

import lightning
import pytest
import transformers
from torch.utils.tensorboard import SummaryWriter

import guard
from tests.support import huggingface
from tests.support.lightning import Regressor, loader, make_trainer
from tests.support.trackers import read_events, read_mlflow, read_wandb
from tests.support.trainers import BATCH, Samples

pytestmark = pytest.mark.slow

BAD_STEP, STEPS = 5, 9
GOOD_STEPS = [step for step in range(STEPS) if step != BAD_STEP]


def samples():
    return Samples(poisoned=[BAD_STEP * BATCH], size=STEPS * BATCH)


def not_finite(series):
    values = [(tag, value) for tag, points in series.items() for _, value in points]
    return {tag for tag, value in values if isinstance(value, float) and not math.isfinite(value)}


class LogsInItsStep(huggingface.InOrder):
    """At step 2 it has a NaN to report, as of a class that the batch lacks."""

    def compute_loss(self, model, inputs, **kwargs):
        loss = super().compute_loss(model, inputs, **kwargs)
        self.log({"own": loss.item()} | ({"recall": math.nan} if self.state.global_step == 2 else {}))
        return loss


def train_hugging_face(folder, callback):
    trainer = huggingface.make_trainer(
        folder, samples(), kind=LogsInItsStep, callbacks=[callback], num_train_epochs=1, logging_steps=1
    )
    guard.attach(trainer, dir=folder)
    trainer.train()
    return trainer


class LogsDirectly(Regressor):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        recall = {"recall": math.nan} if batch_idx == 2 else {}
        self.logger.log_metrics({"own": loss.detach(), **recall}, step=self.global_step)
        return loss


def fit_lightning(folder, logger):
    trainer = make_trainer(folder, max_epochs=1, logger=logger)
    guard.attach(trainer, dir=folder)
    trainer.fit(LogsDirectly(), loader(samples()))


@pytest.mark.parametrize("library", ["huggingface", "lightning"])
def test_tensorboard(tmp_path, library):
    own, prefix = SummaryWriter(tmp_path / "own"), "train/" * (library == "huggingface")
    with own, SummaryWriter(tmp_path / "other"):
        if library == "huggingface":
            trainer = train_hugging_face(tmp_path, transformers.integrations.TensorBoardCallback(own))
            history = [entry["step"] for entry in trainer.state.log_history if "own" in entry]
            assert history == GOOD_STEPS
        else:
            fit_lightning(tmp_path, lightning.pytorch.loggers.TensorBoardLogger(tmp_path / "own"))
    series = read_events(tmp_path / "own")
    assert series["guard/skips"] == [(BAD_STEP, 1)] and read_events(tmp_path / "other") == {}
    assert [step for step, _ in series[f"{prefix}own"]] == GOOD_STEPS
    assert not_finite(series) == {f"{prefix}recall"} and series[f"{prefix}recall"][0][0] == 2


@pytest.mark.extra
@pytest.mark.parametrize("library", ["huggingface", "lightning"])
def test_wandb(tmp_path, wandb, library):
    if library == "huggingface":
        train_hugging_face(tmp_path, transformers.integrations.WandbCallback())
        wandb.finish()
    else:
        logger = lightning.pytorch.loggers.WandbLogger(save_dir=tmp_path, offline=True, reinit="create_new")
        fit_lightning(tmp_path, logger)
        logger.experiment.finish()
    rows, alerts = read_wandb(tmp_path)
    (row,) = [row for row in rows if "guard/skips" in row]
    assert row["guard/step"] == BAD_STEP and [each.level for each in alerts] == ["WARN"]
    assert all(row.keys() & {"train/global_step", "trainer/global_step"} for row in rows)


@pytest.mark.extra
@pytest.mark.parametrize("library", ["huggingface", "lightning"])
def test_mlflow(tmp_path, mlflow, library):
    if library == "huggingface":
        train_hugging_face(tmp_path, transformers.integrations.MLflowCallback())
    else:
        fit_lightning(
            tmp_path, lightning.pytorch.loggers.MLFlowLogger(tracking_uri=mlflow.get_tracking_uri())
        )
    metrics, tags = read_mlflow(mlflow)
    assert metrics["guard/skips"] == [(BAD_STEP, 1)] and "Skipped" in tags["guard/last_incident"]
    assert not_finite(metrics) == {"recall"}
