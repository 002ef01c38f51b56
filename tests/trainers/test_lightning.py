import math
import os
import signal
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    Callback,
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
)
from lightning.pytorch.plugins import MixedPrecision, TorchCheckpointIO

import guard
from tests.support.lightning import Diary, Regressor, TwoOptimizers, loader, make_trainer
from tests.support.trainers import (
    TOO_STEEP_AT,
    Crash,
    Samples,
    Stream,
    bits,
    is_finite,
    network,
    remedies,
    too_steep,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def shuffled(**options):
    return loader(Samples(jitter=0.1, **options), shuffle=True)


def validation():
    return loader(Samples(size=16))


def scaled_fp16():
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**20))
    return {"plugins": [plugin], "gradient_clip_val": 1.0}


HEALTHY = {
    "plain": lambda: (shuffled(), {"enable_progress_bar": True}),
    "accumulation": lambda: (shuffled(), {"accumulate_grad_batches": 3, "val_check_interval": 7}),
    "own generator": lambda: (
        loader(shuffle=True, generator=torch.Generator().manual_seed(3)),
        {"max_epochs": 3},
    ),
    "limits": lambda: (shuffled(), {"limit_train_batches": 9, "max_steps": 22, "max_epochs": 5}),
    "stream": lambda: (loader(Stream(Samples(jitter=0.1))), {"accumulate_grad_batches": 4}),
    "two loaders": lambda: ([shuffled(), shuffled(size=40)], {"reload_dataloaders_every_n_epochs": 1}),
    "bf16": lambda: (shuffled(), {"precision": "bf16-mixed"}),
    "fp16": lambda: (shuffled(), scaled_fp16()),
    "changing accumulation": lambda: (
        shuffled(),
        {"callbacks": [GradientAccumulationScheduler({0: 4, 1: 2})]},
    ),
    "early stop": lambda: (shuffled(), {"callbacks": [EarlyStopping("val_loss", 10, 1)], "max_epochs": 9}),
}


def saved(folder):
    return sorted(int(path.stem.split("=")[1]) for path in folder.glob("step=*.ckpt"))


@pytest.mark.parametrize("setting", HEALTHY)
def test_a_healthy_run_has_the_same_bits_events_and_logs(tmp_path, setting):
    def fit(guarded):
        model, diary, (data, arguments) = Regressor(), Diary(), HEALTHY[setting]()
        trainer = make_trainer(tmp_path, [diary, *arguments.pop("callbacks", [])], **arguments)
        run = guarded and guard.attach(trainer, dir=tmp_path)
        trainer.fit(model, data, validation())
        assert not (run and run.incidents)
        return diary.events, trainer.logger.rows, bits(model), trainer.fit_loop.state_dict()

    assert fit(guarded=True) == fit(guarded=False)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_poisoned_sample_is_skipped_and_reaches_no_metric(tmp_path, accumulate):
    def fit(guarded):
        model, trainer = Regressor(), make_trainer(tmp_path, accumulate_grad_batches=accumulate)
        run = guarded and guard.attach(trainer, dir=tmp_path)
        trainer.fit(model, loader(Samples(poisoned=[41])), validation())
        return model, trainer, run

    (plain_model, plain, _), (model, trainer, run) = fit(guarded=False), fit(guarded=True)
    per_epoch, bad = math.ceil(22 / accumulate), 10 // accumulate
    assert not is_finite(plain_model) and is_finite(model)
    assert remedies(run) == [(bad, "skip"), (per_epoch + bad, "skip")]
    assert (run.incidents[0].phase, run.incidents[0].samples) == ("input", (41,))
    assert trainer.global_step == plain.global_step
    assert trainer.optimizers[0].param_groups[0]["lr"] == plain.optimizers[0].param_groups[0]["lr"]
    assert all(math.isfinite(value) for _, metrics in trainer.logger.rows for value in metrics.values())
    logged = [step for step, _ in trainer.logger.column("loss_step")]
    assert logged == [step for step in range(2 * per_epoch) if step % per_epoch != bad]
    for (count, mean), (_, logged_mean) in zip(
        model.epoch_means.values(), trainer.logger.column("loss_epoch"), strict=True
    ):
        assert count == 22 - accumulate and mean == pytest.approx(logged_mean)
    assert trainer.logger.endings == ["success"]


def test_a_divergence_is_rolled_back_across_epochs(tmp_path):
    def fit(folder, guarded):
        saver = ModelCheckpoint(folder, "{step}", monitor="val_loss", save_top_k=2)
        model, trainer = Regressor(too_steep), make_trainer(tmp_path, [saver], max_epochs=7)
        run = guarded and guard.attach(trainer, dir=tmp_path)
        trainer.fit(model, shuffled(), validation())
        return trainer, saver, run

    plain, _, _ = fit(tmp_path / "plain", guarded=False)
    trainer, saver, run = fit(tmp_path / "out", guarded=True)

    assert not plain.callback_metrics["val_loss"] < 10 and trainer.callback_metrics["val_loss"] < 1
    assert any({"rollback", "lower_lr"} <= set(remedy) for remedy in remedies(run))
    assert (trainer.global_step, trainer.current_epoch) == (154, 7)
    steps = [step for step, _ in trainer.logger.column("loss_step")]
    assert steps == sorted(set(steps)) and steps[-1] == 153
    assert trainer.logger.endings == ["success"]
    assert {str(path) for path in (tmp_path / "out").glob("*.ckpt")} == set(saver.best_k_models)


@pytest.mark.skipif(not hasattr(lightning.pytorch.callbacks, "WeightAveraging"), reason="it came in 2.6")
def test_a_rollback_takes_the_averaged_weights_with_it(tmp_path):
    trainer = make_trainer(tmp_path, [lightning.pytorch.callbacks.WeightAveraging()], max_epochs=7)
    run = guard.attach(trainer, dir=tmp_path)
    trainer.fit(model := Regressor(too_steep), shuffled())

    assert any("rollback" in remedy for remedy in remedies(run))
    assert trainer.validate(model, validation(), verbose=False)[0]["val_loss"] < 1


@pytest.mark.parametrize(("data", "crash_at"), [("shuffled", 7), ("shuffled", 12), ("stream", 16)])
def test_a_crashed_run_resumes_exactly(tmp_path, caplog, data, crash_at):
    def fit(name, crash_at=None):
        model, diary = Regressor(), Diary(crash_at)
        trainer = make_trainer(tmp_path, [diary], accumulate_grad_batches=2)
        run = guard.attach(trainer, name, tmp_path, {"checkpoint": {"every": 11 if crash_at == 12 else 3}})
        batches = shuffled(poisoned=[41]) if data == "shuffled" else loader(Stream(Samples([41], jitter=0.1)))
        trainer.fit(model, batches, validation())
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        return (remedies(run), bits(model), metrics, trainer.global_step), len(diary.events)

    with pytest.raises(Crash):
        fit("broken", crash_at)
    (resumed, fewer_events), (whole, all_events) = fit("broken"), fit("whole")
    assert resumed == whole and fewer_events < all_events
    assert "has finished" not in caplog.text
    assert fit("whole")[0][1] == whole[1]
    assert "whole has finished this training already" in caplog.text


def test_manual_optimisation_skips_for_all_optimizers_and_counts_as_lightning_does(tmp_path):
    def fit(data, guarded):
        model, trainer = TwoOptimizers(), make_trainer(tmp_path, max_epochs=1)
        run = guarded and guard.attach(trainer, dir=tmp_path)
        trainer.fit(model, data)
        return bits(model), trainer.global_step, run and remedies(run)

    batches = list(loader(Samples(poisoned=[41])))
    without, _, _ = fit(torch.utils.data.DataLoader(batches[:10] + batches[11:], None), guarded=False)
    assert fit(torch.utils.data.DataLoader(batches, None), guarded=True) == (without, 44, [(20, "skip")])


def test_lightnings_own_checkpoint_and_a_second_fit_go_on_as_without_the_guard(tmp_path):
    saver = ModelCheckpoint(tmp_path / "first")
    make_trainer(tmp_path, [saver], max_epochs=1).fit(Regressor(), shuffled())

    def fit(guarded):
        model, trainer = Regressor(), make_trainer(tmp_path)
        _ = guarded and guard.attach(trainer, "later", tmp_path)
        trainer.fit(model, shuffled(), ckpt_path=saver.best_model_path)
        trainer.fit_loop.max_epochs = 3
        trainer.fit(model, shuffled())
        return trainer.logger.rows, bits(model), trainer.global_step

    assert fit(guarded=True) == fit(guarded=False)


def test_what_lightning_loads_from_its_checkpoint_is_no_edit_of_the_script(tmp_path):
    def fit(crash_at=None, resume_from=None):
        saver = ModelCheckpoint(tmp_path / "out", "saved", enable_version_counter=False)
        trainer = make_trainer(tmp_path, [saver, Diary(crash_at)], max_epochs=3)
        run = guard.attach(trainer, "job", tmp_path, {"checkpoint.every": 7})
        trainer.fit(Regressor(), shuffled(), ckpt_path=resume_from)
        return run.incidents

    with pytest.raises(Crash):
        fit(crash_at=len(shuffled()) + 8)
    assert fit(resume_from=tmp_path / "out/saved.ckpt") == []


def test_a_halt_comes_out_of_fit_and_a_healthy_checkpoint_is_left(tmp_path):
    saver = ModelCheckpoint(tmp_path / "out", "{step}", every_n_train_steps=6)
    model, trainer = Regressor(too_steep), make_trainer(tmp_path, [saver], max_epochs=7)
    guard.attach(trainer, dir=tmp_path, config={"mode": "halt"})
    with pytest.raises(guard.Halted) as halted:
        trainer.fit(model, shuffled())

    assert halted.value.incident.step >= TOO_STEEP_AT and is_finite(model)
    assert 1 <= len(saved(tmp_path / "out")) <= 3 and saved(tmp_path / "out")[0] <= TOO_STEEP_AT
    assert torch.load(saver.best_model_path)["global_step"] <= TOO_STEEP_AT


def test_what_cannot_be_guarded_is_refused_before_training(tmp_path):
    class OwnFetching(Regressor):
        def training_step(self, dataloader_iter):
            raise AssertionError

    with pytest.raises(guard.UsageError, match='strategy="ddp"'):
        guard.attach(make_trainer(tmp_path, strategy="ddp_spawn", devices=2))
    with pytest.raises(guard.UsageError, match="use the WeightAveraging"):
        guard.attach(make_trainer(tmp_path, [lightning.pytorch.callbacks.StochasticWeightAveraging(0.01)]))
    guard.attach(trainer := make_trainer(tmp_path), dir=tmp_path)
    with pytest.raises(guard.UsageError, match="dataloader_iter"):
        trainer.fit(OwnFetching(), shuffled())


def test_the_guard_prunes_and_an_overflow_of_fp16_changes_the_precision(tmp_path):
    class Growing(Regressor):
        def training_step(self, batch, batch_idx):
            scale = 1e5 if self.global_step >= 12 else 1.0
            return super().training_step({**batch, "x": batch["x"] * scale}, batch_idx)

    model, trainer = Growing(), make_trainer(tmp_path, **scaled_fp16())
    pruning = {"final_sparsity": 0.5, "end_step": 8, "frequency": 2}
    run = guard.attach(trainer, dir=tmp_path, config={"pruning": pruning})
    trainer.fit(model, loader())

    assert any("change_precision" in remedy for remedy in remedies(run)) and is_finite(model)
    assert (model.layers[0].weight == 0).float().mean() == 0.5


def test_a_damaged_checkpoint_does_not_push_out_the_last_sound_one(tmp_path):
    class FullDisk(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            super().save_checkpoint(checkpoint, path)
            if checkpoint["global_step"] > 10:
                os.truncate(path, Path(path).stat().st_size - 100)

    saver = ModelCheckpoint(tmp_path / "out", "{step}", every_n_train_steps=10)
    trainer = make_trainer(tmp_path, [saver], plugins=[FullDisk()], max_steps=30)
    run = guard.attach(trainer, dir=tmp_path)
    trainer.fit(Regressor(), loader())

    assert [(each.step, each.kind) for each in run.incidents] == [
        (step, "checkpoint_damaged") for step in (20, 30)
    ]
    assert saved(tmp_path / "out") == [10, 30]


def test_sigterm_saves_the_step_at_which_it_came(tmp_path):
    class Preempting(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 9:
                signal.raise_signal(signal.SIGTERM)

    def fit(name, *callbacks):
        model, trainer = Regressor(), make_trainer(tmp_path, callbacks, max_epochs=1)
        guard.attach(trainer, name, tmp_path)
        trainer.fit(model, shuffled())
        return bits(model), [step for step, _ in trainer.logger.column("loss_step")]

    with pytest.raises(SystemExit) as end:
        fit("broken", Preempting())
    assert end.value.code == 143
    assert fit("broken") == (fit("whole")[0], list(range(10, 22)))


def test_the_package_is_guarded_under_its_older_name_too(tmp_path):
    import pytorch_lightning

    class Module(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def training_step(self, batch):
            return torch.nn.functional.mse_loss(self.layers(batch["x"]), batch["labels"])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    trainer = pytorch_lightning.Trainer(accelerator="cpu", default_root_dir=tmp_path, max_epochs=1)
    run = guard.attach(trainer, dir=tmp_path)
    trainer.fit(model := Module(), loader(Samples(poisoned=[41])))
    assert remedies(run) == [(10, "skip")] and is_finite(model)
