"""Both trainers on two gloo ranks. Importing a trainer takes seconds, so one pair runs all its cases."""

import os

import pytest

import guard
from tests.support.ranks import on_ranks
from tests.support.trainers import Crash, Samples, bits, is_finite, remedies, too_steep

pytestmark = pytest.mark.slow


def train_huggingface(folder, data, attach, *, schedule=None, steps=14, accumulate=2, crash_at=None):
    from tests.support.huggingface import Diary, make_trainer

    trainer = make_trainer(
        folder,
        data,
        callbacks=[diary := Diary(crash_at)],
        schedule=schedule,
        max_steps=steps,
        gradient_accumulation_steps=accumulate,
        bf16=schedule is None,
        save_strategy="steps",
        save_steps=steps // 2,
        save_total_limit=1,
    )
    run = attach(trainer)
    trainer.train()
    logged = [(step, logs["loss"]) for step, logs in diary.logs if "loss" in logs]
    return trainer.model, run, logged, trainer.evaluate()["eval_loss"]


def train_lightning(folder, data, attach, *, schedule=None, steps=14, accumulate=2, crash_at=None):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.support.lightning import Diary, Regressor, loader, make_trainer

    model = Regressor(schedule)
    trainer = make_trainer(
        folder,
        [Diary(crash_at), ModelCheckpoint(folder, every_n_train_steps=steps // 2)],
        strategy="ddp",
        devices=2,
        max_steps=steps,
        max_epochs=-1,
        accumulate_grad_batches=accumulate,
        precision="bf16-mixed" if schedule is None else "32",
    )
    run = attach(trainer)
    trainer.fit(model, loader(data, shuffle=True), loader(Samples(size=16)))
    logged = trainer.logger.column("loss_step")
    return model, run, logged, trainer.validate(model, loader(Samples(size=16)), verbose=False)[0]["val_loss"]


def all_cases(rank, train, folder):
    launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": 0}
    os.environ.update({name: str(value) for name, value in launch.items()}, TORCHELASTIC_RUN_ID="test")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # never used, as the group exists

    def case(name, data, *, guarded=True, **options):
        def attach(trainer):
            return guarded and guard.attach(trainer, name, folder / "runs", {"checkpoint": {"every": 4}})

        model, run, logged, validation = train(folder / f"{name}-{guarded}", data, attach, **options)
        return {
            "bits": bits(model),
            "weights": [each.detach().numpy().tobytes() for each in model.parameters()],
            "finite": is_finite(model),
            "incidents": run and run.incidents,
            "remedies": run and remedies(run),
            "logged": logged,
            "validation": validation,
        }

    def both(name, data, **options):
        return {"plain": case(name, data, guarded=False, **options), "guarded": case(name, data, **options)}

    poisoned = Samples(poisoned=[41], jitter=0.1)
    with pytest.raises(Crash):
        case("broken", poisoned, crash_at=10)
    return {
        "resumed": case("broken", poisoned),
        "healthy": both("healthy", Samples(jitter=0.1)),
        "poisoned": both("poisoned", poisoned),
        "diverging": both(
            "diverging", Samples(), schedule=lambda step: too_steep(step, peak=36.0), steps=150, accumulate=1
        ),
    }


@pytest.fixture(scope="module", params=[train_huggingface, train_lightning], ids=["huggingface", "lightning"])
def ranks(request, tmp_path_factory):
    return on_ranks(2, all_cases, request.param, tmp_path_factory.mktemp("ranks"), timeout=280)


def test_a_healthy_run_has_the_same_bits_and_logs(ranks):
    for rank in ranks:
        plain, guarded = rank["healthy"]["plain"], rank["healthy"]["guarded"]
        assert guarded["incidents"] == []
        assert (guarded["bits"], guarded["logged"]) == (plain["bits"], plain["logged"])


def test_a_sample_that_poisons_one_rank_is_skipped_on_both(ranks):
    first, second = (rank["poisoned"]["guarded"] for rank in ranks)
    assert not any(rank["poisoned"]["plain"]["finite"] for rank in ranks)
    assert first["finite"] and second["finite"] and first["weights"] == second["weights"]
    assert first["remedies"] == second["remedies"]
    assert {remedy[1:] for remedy in first["remedies"]} == {("skip",)}
    assert all(each.phase == "input" and each.rank in (0, 1) for each in first["incidents"])


def test_a_divergence_is_rolled_back_on_both_ranks(ranks):
    first, second = (rank["diverging"]["guarded"] for rank in ranks)
    assert not ranks[0]["diverging"]["plain"]["validation"] < 10
    assert any({"rollback", "lower_lr"} <= set(remedy) for remedy in first["remedies"])
    assert first["validation"] < 1 and first["weights"] == second["weights"]
    steps = [step for step, _ in first["logged"]]
    assert steps == sorted(set(steps)) and steps[-1] >= 149


def test_a_crashed_run_resumes_exactly(ranks):
    for rank in ranks:
        resumed, whole = rank["resumed"], rank["poisoned"]["guarded"]
        assert (resumed["bits"], resumed["remedies"]) == (whole["bits"], whole["remedies"])
    assert len(ranks[0]["resumed"]["logged"]) < len(ranks[0]["poisoned"]["guarded"]["logged"])
