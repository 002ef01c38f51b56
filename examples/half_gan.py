"""Trains a GAN that was cast with `.half()` to draw points around (2, -1).

In fp16, Adam's epsilon rounds to 0, so the very first update makes the weights infinite. The guard takes that
update back and gives both optimizers fp32 master weights. The models stay in fp16.
"""

import tempfile

import torch
import torch.nn.functional as F
from torch import nn

import guard

STEPS = 600


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs)).half()


def verdict_loss(logits, is_real):
    return F.softplus(-logits if is_real else logits).mean()


def main():
    torch.manual_seed(0)
    generator, critic = network(4, 2), network(2, 1)
    generator_adam = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    critic_adam = torch.optim.Adam(critic.parameters(), lr=4e-3, betas=(0.5, 0.999))
    points = (torch.tensor([2.0, -1.0]) + 0.5 * torch.randn(STEPS, 64, 2)).half()

    def draw(count):
        return generator(torch.randn(count, 4).half())

    def train_step(real):
        fake = draw(len(real))
        critic_adam.zero_grad()
        critic_loss = verdict_loss(critic(real), True) + verdict_loss(critic(fake.detach()), False)
        critic_loss.backward()
        critic_adam.step()

        generator_adam.zero_grad()
        generator_loss = verdict_loss(critic(fake), True)
        generator_loss.backward()
        generator_adam.step()
        return {"loss": generator_loss, "critic_loss": critic_loss}

    objects = {"G": generator, "D": critic, "G_adam": generator_adam, "D_adam": critic_adam}
    with tempfile.TemporaryDirectory() as folder:
        for step in guard.watch(objects, dir=folder).train(train_step, list(points)):
            if step.index % 200 == 0:
                print(
                    f"step {step.index}: generator {step.loss:.2f}, critic {step.metrics['critic_loss']:.2f}"
                )

    x, y = draw(1000).float().mean(0).tolist()
    print(f"the generator draws {draw(1).dtype} points around ({x:.2f}, {y:.2f})")


if __name__ == "__main__":
    main()
