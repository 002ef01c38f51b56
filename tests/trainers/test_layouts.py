"""The trainers' own ways to shard a model, on two gloo ranks."""

import os

import pytest

import guard
from guard_agents.tensors.shards import local
from tests.support.layouts import import_deepspeed
from tests.support.ranks import on_ranks
from tests.support.trainers import Crash, Samples

pytestmark = [pytest.mark.slow, pytest.mark.extra]

STEPS = 8


def huggingface_zero(stage):
    def train(folder, data, attach, crash_at):
        import transformers

        from tests.support.huggingface import Diary, Regressor

        deepspeed = import_deepspeed()
        automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        arguments = transformers.TrainingArguments(
            str(folder),
            deepspeed={
                "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
                **dict.fromkeys(automatic, "auto"),
            },
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            max_steps=STEPS,
            learning_rate=0.01,
            optim="adamw_torch",
            save_steps=STEPS // 2,
            report_to="none",
            disable_tqdm=True,
        )
        model = Regressor(linear=False)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Diary(crash_at)])
        run = attach(trainer)
        trainer.train()
        assert trainer.model_wrapped.zero_optimization_stage() == stage
        assert trainer.lr_scheduler.get_last_lr() == [0.0, 0.0]
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return run, [each.detach().clone() for each in model.parameters()]

    return train


def lightning_model_parallel(data_parallel):
    def train(folder, data, attach, crash_at):
        from lightning.pytorch.strategies import ModelParallelStrategy
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Replicate
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        from tests.support.lightning import Diary, Regressor, loader, make_trainer

        class Sharded(Regressor):
            def configure_model(self):
                if data_parallel:
                    fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])
                else:
                    plan = {"0": ColwiseParallel(output_layouts=Replicate())}
                    parallelize_module(self.layers, self.device_mesh["tensor_parallel"], plan)

        strategy = ModelParallelStrategy(*((2, 1) if data_parallel else (1, 2)))
        trainer = make_trainer(folder, [Diary(crash_at)], strategy=strategy, devices=2, max_steps=STEPS)
        model, run = Sharded(), attach(trainer)
        trainer.fit(model, loader(data))
        return run, [local(each.detach()) for each in model.parameters()]

    return train


# The number of samples is such that the steps go through all of them.
@pytest.mark.parametrize(
    ("train", "samples"),
    [(huggingface_zero(3), 48), (lightning_model_parallel(True), 48), (lightning_model_parallel(False), 32)],
    ids=["huggingface_zero3", "lightning_fsdp2", "lightning_tensor"],
)
def test_same_bits_skip_and_resume(tmp_path, train, samples):
    def scenario(rank):
        launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": 0}
        os.environ.update({name: str(value) for name, value in launch.items()}, TORCHELASTIC_RUN_ID="test")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # never used, as the group exists

        def case(name, data, crash_at=None):
            def attach(trainer):
                return name != "plain" and guard.attach(trainer, name, tmp_path, {"checkpoint.every": 3})

            run, weights = train(tmp_path / f"{name}-output", data, attach, crash_at)
            assert all(each.isfinite().all() for each in weights)
            actions = {each.actions for each in run.incidents} if run else set()
            return [each.numpy().tobytes() for each in weights], actions

        assert case("healthy", Samples()) == case("plain", Samples())
        poisoned = Samples(poisoned=[9], size=samples)
        whole = case("whole", poisoned)
        assert whole[1] == {("skip",)}
        with pytest.raises(Crash):
            case("broken", poisoned, crash_at=7)
        assert case("broken", poisoned) == whole

    on_ranks(2, scenario, timeout=280)
