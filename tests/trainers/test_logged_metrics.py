"""`monitor` on what the trainers log."""

import lightning
import pytest
import torch

import guard
from tests.support import huggingface
from tests.support.lightning import make_trainer
from tests.support.policies import MONITOR, contexts, policy_network, reinforce, too_fast
from tests.support.trainers import remedies, seed_all

pytestmark = pytest.mark.slow


class Agent(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        seed_all()
        self.policy, self.rewards = policy_network(), []

    def training_step(self, seen):
        loss, reward = reinforce(self.policy, seen)
        self.log("reward", reward, on_step=True, on_epoch=True, batch_size=1)
        self.rewards.append(float(reward))
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.2)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, too_fast)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(folder, steps, config):
    trainer, agent = make_trainer(folder, max_epochs=1), Agent()
    run = guard.attach(trainer, dir=folder, config=config)
    trainer.fit(agent, torch.utils.data.DataLoader(contexts(steps), batch_size=None))
    return run, agent.rewards


@pytest.mark.extra
def test_a_reward_that_lightning_logs_is_rolled_back(tmp_path):
    run, rewards = fit(tmp_path, 180, MONITOR)
    assert {incident.kind for incident in run.incidents} == {"metric_collapse"}
    assert "rollback" in remedies(run)[0] and len(rewards) == 180 and sum(rewards[-20:]) / 20 > 0.8


def test_a_misspelt_name_is_told_what_lightning_logs(tmp_path):
    run, _ = fit(tmp_path, 3, {"monitor": {"metric": "return", "goal": "max"}})
    (incident,) = run.incidents
    assert "`return`" in incident.message and "`reward`" in incident.message


def test_a_hugging_face_evaluation_judges_the_run(tmp_path):
    class Misled(huggingface.InOrder):
        """From step 60 on it learns the wrong sign, with as low a loss as ever."""

        def compute_loss(self, model, inputs, **kwargs):
            sign = -1 if model.training and self.state.global_step >= 60 else 1
            return super().compute_loss(model, {**inputs, "labels": sign * inputs["labels"]}, **kwargs)

    arguments = {"eval_strategy": "steps", "eval_steps": 5, "per_device_eval_batch_size": 16}
    trainer = huggingface.make_trainer(
        tmp_path, kind=Misled, schedule=lambda _: 3, max_steps=160, **arguments
    )
    config = {"monitor": {"metric": "eval_loss", "goal": "min"}, "mode": "observe"}
    run = guard.attach(trainer, dir=tmp_path, config=config)
    trainer.train()

    (incident,) = run.incidents
    assert incident.kind == "metric_collapse" and "`eval_loss` rose" in incident.message
    assert incident.step < 160
