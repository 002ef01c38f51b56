"""A contextual bandit, learnt by REINFORCE. Its loss stays near zero, whatever becomes of the reward."""

import torch

from tests.support.training import NAN, Job, layers

MONITOR = {"monitor": {"metric": "reward", "goal": "max"}}
TOO_FAST_FROM = 100


def contexts(count, seed=0):
    return list(torch.randn(count, 32, 4, generator=torch.Generator().manual_seed(seed)))


def too_fast(step):
    return 1.0 if step < TOO_FAST_FROM else 16.0


def policy_network():
    return layers(head=torch.nn.Linear(4, 1))


def reinforce(policy, seen, width=1.0):
    """The loss, and the mean reward."""
    choices = torch.distributions.Normal(policy(seen), 0.2, validate_args=False)
    actions = choices.sample()
    rewards = torch.exp(-((actions - seen[:, :1] + seen[:, 1:2]) / width).square())
    return -(choices.log_prob(actions) * (rewards - rewards.mean())).mean(), rewards.mean()


class Bandit(Job):
    def __init__(self, schedule=lambda _: 1.0, **options):
        super().__init__(
            policy_network,
            lambda parameters: torch.optim.SGD(parameters, lr=0.2),
            schedule=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, schedule),
            **options,
        )
        self.rewards = {}

    def step(self, seen):
        self.optimizer.zero_grad()
        loss, reward = reinforce(self.model, seen, self.width())
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.note(reward)
        return self.result(loss, reward)

    def note(self, reward):
        self.rewards[self.position - 1] = float(reward)

    @property
    def position(self):
        return self.scheduler.last_epoch

    def width(self):
        return 1.0

    def result(self, loss, reward):
        return {"loss": loss, "reward": reward, "never": NAN}

    def final_reward(self):
        return sum(self.rewards[step] for step in range(self.position - 20, self.position)) / 20


class RepeatableBandit(Bandit):
    """Its step changes nothing of the script's own, so the guard may run it again."""

    def note(self, reward):
        pass

    def final_reward(self):
        return float(reinforce(self.model, torch.cat(contexts(20)), self.width())[1])
