"""A Trainer in an unedited script is attached by itself."""

import importlib

import pytest
import torch

from tests.support.trainers import Samples
from tests.support.training import NAN, assert_same_bits
from tests.support.unedited import exec_script

pytestmark = pytest.mark.slow


class Poisoned(Samples):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return {**sample, "x": sample["x"] * NAN} if index == 21 else sample


def hook_into(library, installer):
    """As the bootstrap does when the script imports it. The plain run has no assignment, and so no guard."""
    from guard_agents.frontends.unedited import trainers

    getattr(trainers, installer)(importlib.import_module(library))


def test_each_hugging_face_trainer_is_a_run_with_every_promise(tmp_path):
    def script():
        from tests.support.huggingface import make_trainer

        hook_into("transformers.trainer", "install_huggingface")
        weights = []
        for data in (Poisoned(), Samples()):
            torch.manual_seed(0)
            (trainer := make_trainer(tmp_path / "out", data, num_train_epochs=1)).train()
            weights.append(trainer.model.state_dict())
        return weights

    ended = exec_script(script, tmp_path, plain=True)
    assert_same_bits(ended.result[1], ended.plain[1])
    assert all(each.isfinite().all() for each in ended.result[0].values())
    assert [(each.phase, each.actions) for each in ended.incidents] == [("input", ("skip",))]
    assert "Trainer as run job." in ended.stderr and "Trainer as run job-2." in ended.stderr


def test_lightning_is_attached_or_else_guarded_as_a_loop(tmp_path):
    def script():
        from lightning.pytorch.callbacks import StochasticWeightAveraging

        from tests.support.lightning import Regressor, loader, make_trainer

        hook_into("lightning.pytorch.trainer.trainer", "install_lightning")
        models = [Regressor(), Regressor(schedule=lambda step: 1.0)]
        for model, callbacks in zip(models, ([], [StochasticWeightAveraging(0.01)]), strict=True):
            make_trainer(tmp_path, callbacks, limit_val_batches=0).fit(model, loader(Poisoned()))
        return [all(each.isfinite().all() for each in model.parameters()) for model in models]

    ended = exec_script(script, tmp_path)
    assert ended.result == [True, True], ended.stderr
    assert [each.phase for each in ended.incidents] == ["input"] * 2
    assert "cannot attach" in ended.stderr and ended.stderr.count("Skipped the update") == 2


def test_lightning_trains_on_its_own_batches_if_the_guard_cannot_start(tmp_path):
    def script(is_hooked):
        from guard.runs.run_folder import StorageError
        from guard_agents.control.lease import Lease
        from tests.support.lightning import Regressor, loader, make_trainer

        def refuse(_):
            raise StorageError("the folder is read-only")

        Lease.wait_until_free = refuse
        if is_hooked:
            hook_into("lightning.pytorch.trainer.trainer", "install_lightning")
        model = Regressor()
        make_trainer(tmp_path, [], limit_val_batches=0).fit(model, loader())
        return [weight.tolist() for weight in model.parameters()]

    refused = exec_script(lambda: script(True), tmp_path)
    assert "the Trainer goes on unguarded" in refused.stderr
    assert refused.result == exec_script(lambda: script(False), tmp_path).result


def test_a_subclass_with_a_loop_of_its_own_is_guarded_as_a_hand_written_one(tmp_path):
    def script():
        import transformers

        from tests.support.huggingface import make_trainer

        class OwnLoop(transformers.Trainer):
            def _inner_training_loop(self, **_):
                optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
                for step in range(10):
                    optimizer.zero_grad()
                    size = sum(weight.square().sum() for weight in self.model.parameters())
                    (size * (NAN if step == 5 else 1)).backward()
                    optimizer.step()

        hook_into("transformers.trainer", "install_huggingface")
        (trainer := make_trainer(tmp_path / "out", kind=OwnLoop)).train()
        return all(each.isfinite().all() for each in trainer.model.parameters())

    ended = exec_script(script, tmp_path)
    assert ended.result and ended.actions == ["skip"], ended.stderr
