"""Small training jobs of many kinds in which nothing goes wrong, though the loss of many rises."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer, lr_scheduler

STEPS = 300
VOCABULARY = 12


class Job(NamedTuple):
    objects: list[Any]
    step: Callable[[Any, int], Any]
    """Takes the batch and its position."""
    data: Iterable[Any]


JOBS: dict[str, Callable[[], Job]] = {}


def job(build: Callable[[], Job]) -> Callable[[], Job]:
    JOBS[build.__name__] = build
    return build


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 24), nn.Tanh(), nn.Linear(24, outputs))


def ramp(index: int, start: int = 100, end: int = 200) -> float:
    return min(1.0, max(0.0, (index - start) / (end - start)))


def descend(loss: Tensor, *steppers: Any) -> Tensor:
    for each in steppers:
        if isinstance(each, Optimizer):
            each.zero_grad()
    loss.backward()
    for each in steppers:
        each.step()
    return loss


def fit(model: nn.Module, loss: Callable[[Any, int], Tensor], data: Iterable[Any], *more: Any) -> Job:
    optimizer = Adam(model.parameters(), 1e-2)
    return Job([model, optimizer, *more], lambda batch, index: descend(loss(batch, index), optimizer), data)


def frozen_copy(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model).requires_grad_(False)


@torch.no_grad()
def follow(average: nn.Module, model: nn.Module, weight: float) -> None:
    for old, new in zip(average.parameters(), model.parameters(), strict=True):
        old.lerp_(new, weight)


def points(count: int = STEPS) -> list[Tensor]:
    """Eight dimensions, of which three matter."""
    return list(torch.randn(count, 48, 3) @ torch.randn(3, 8) / 2 + 0.05 * torch.randn(count, 48, 8))


def labelled(count: int = STEPS) -> list[tuple[Tensor, Tensor]]:
    truth = torch.randn(8, 4)
    return [(x, (x @ truth).argmax(1)) for x in torch.randn(count, 48, 8)]


def sentences(noise: Callable[[int], float] = lambda _: 0.1, length: int = 9) -> list[Tensor]:
    """Each token follows from the one before, or is random."""
    rule, tokens = torch.randperm(VOCABULARY), torch.randint(VOCABULARY, (STEPS, 12, length))
    is_random = (
        torch.rand(tokens.shape) < torch.tensor([noise(index) for index in range(STEPS)])[:, None, None]
    )
    for place in range(1, length):
        tokens[..., place] = tokens[..., place].where(is_random[..., place], rule[tokens[..., place - 1]])
    return list(tokens)


def bigram_model() -> nn.Sequential:
    return nn.Sequential(nn.Embedding(VOCABULARY, 16), *mlp(16, VOCABULARY))


def next_token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


@job
def language_transformer() -> Job:
    embed, head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)
    layer = nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True, norm_first=True)
    model, mask = nn.ModuleList([embed, layer, head]), nn.Transformer.generate_square_subsequent_mask(9)
    optimizer = AdamW(model.parameters(), 1e-2)
    schedule = lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=STEPS)

    def step(tokens: Tensor, _: int) -> Tensor:
        return descend(next_token_loss(head(layer(embed(tokens), mask)), tokens), optimizer, schedule)

    return Job([model, optimizer, schedule], step, sentences())


@job
def language_muon_beside_adamw() -> Job:
    model = bigram_model()
    others = [each for each in model.parameters() if each is not model[1].weight]
    both = torch.optim.Muon([model[1].weight], 1e-2), AdamW(others, 1e-2)
    data = sentences(lambda index: 0.05 + 0.4 * ramp(index))
    return Job([model, *both], lambda tokens, _: descend(next_token_loss(model(tokens), tokens), *both), data)


@job
def language_harder_mix_on_a_stream() -> Job:
    model, data = bigram_model(), sentences(lambda index: 0.05 if index < 150 else 0.5)
    return fit(model, lambda tokens, _: next_token_loss(model(tokens), tokens), iter(data))


@job
def language_longer_sequences() -> Job:
    model = bigram_model()

    def loss(tokens: Tensor, index: int) -> Tensor:
        length = 4 + round(20 * ramp(index))
        return next_token_loss(model(tokens[:, :length]), tokens[:, :length]) * (length - 1)

    return fit(model, loss, sentences(length=24))


def images() -> list[tuple[Tensor, Tensor]]:
    shapes, labels = torch.randn(4, 1, 5, 5), torch.randint(4, (50, 16))
    return [(shapes[y] + torch.randn(16, 1, 5, 5), y) for y in labels]


def conv_net() -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 4))


@job
def vision_warm_restarts() -> Job:
    model = conv_net()
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-3)
    schedule = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 100)

    def step(batch: Any, _: int) -> Tensor:
        return descend(F.cross_entropy(model(batch[0]), batch[1]), optimizer, schedule)

    return Job([model, optimizer, schedule], step, images())


@job
def vision_mixup_switched_on() -> Job:
    model = conv_net()

    def loss(batch: Any, index: int) -> Tensor:
        share = torch.rand(()) / 2 * (index >= 150)
        x, y = batch[0], F.one_hot(batch[1], 4).float()
        return F.cross_entropy(model(x.lerp(x.roll(1, 0), share)), y.lerp(y.roll(1, 0), share))

    return fit(model, loss, images())


@job
def vision_adversarial_training() -> Job:
    model = mlp(8, 4)

    def loss(batch: Any, index: int) -> Tensor:
        x = batch[0].clone().requires_grad_()
        (uphill,) = torch.autograd.grad(F.cross_entropy(model(x), batch[1]), x)
        return F.cross_entropy(model(batch[0] + 0.3 * ramp(index) * uphill.sign()), batch[1])

    return fit(model, loss, labelled())


def denoising_loss(model: nn.Module, x: Tensor, most_noise: float) -> Tensor:
    level, noise = most_noise * torch.rand(len(x), 1), torch.randn_like(x)
    return F.mse_loss(model(torch.cat([(1 - level).sqrt() * x + level.sqrt() * noise, level], 1)), x)


@job
def diffusion_with_an_average() -> Job:
    model = mlp(9, 8)
    optimizer, average = Adam(model.parameters(), 1e-2), frozen_copy(model)

    def step(x: Tensor, _: int) -> Tensor:
        loss = descend(denoising_loss(model, x, 1.0), optimizer)
        follow(average, model, 0.01)
        return loss

    return Job([model, average, optimizer], step, points())


@job
def diffusion_noise_curriculum() -> Job:
    model = mlp(9, 8)
    return fit(model, lambda x, index: denoising_loss(model, x, 0.05 + 0.95 * ramp(index)), points())


def vae_loss(model: nn.ModuleList, x: Tensor, kl_weight: float | Tensor) -> Tensor:
    mean, log_variance = model[0](x).chunk(2, 1)
    decoded = model[1](mean + (log_variance / 2).exp() * torch.randn_like(mean))
    kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
    return (decoded - x).square().sum(1).mean() + kl_weight * kl


@job
def vae_cyclical_kl() -> Job:
    model = nn.ModuleList([mlp(8, 6), mlp(3, 8)])
    return fit(model, lambda x, index: vae_loss(model, x, 0.001 + ramp(index % 140, 70, 110)), points())


@job
def vae_kl_weight_in_a_buffer() -> Job:
    model = nn.ModuleList([mlp(8, 6), mlp(3, 8)])
    model.register_buffer("steps", torch.zeros(()))
    return fit(model, lambda x, _: vae_loss(model, x, 0.001 + ramp(int(model.steps.add_(1)))), points(40))


@job
def vae_quantised() -> Job:
    model = nn.ModuleList([mlp(8, 3), mlp(3, 8), nn.Embedding(16, 3)])

    def loss(x: Tensor, _: int) -> Tensor:
        z = model[0](x)
        code = model[2](torch.cdist(z.detach(), model[2].weight.detach()).argmin(1))
        commitment = F.mse_loss(code, z.detach()) + 0.25 * F.mse_loss(z, code.detach())
        return F.mse_loss(model[1](z + (code - z).detach()), x) + commitment

    return fit(model, loss, points())


def gan(*, takes_turns: bool) -> Job:
    generator, critic = mlp(3, 8), mlp(8, 1)
    both = [Adam(each.parameters(), 5e-3, betas=(0.5, 0.99)) for each in (generator, critic)]

    def step(x: Tensor, index: int) -> Tensor:
        fake, loss = generator(torch.randn(len(x), 3)), torch.zeros(())
        if not takes_turns or index % 3:
            loss = descend((F.softplus(-critic(x + 2)) + F.softplus(critic(fake.detach()))).mean(), both[1])
        if not (takes_turns and index % 3):
            loss = descend(F.softplus(-critic(fake)).mean(), both[0])
        return loss

    return Job([generator, critic, *both], step, points())


@job
def gan_both_in_each_step() -> Job:
    return gan(takes_turns=False)


@job
def gan_taking_turns() -> Job:
    return gan(takes_turns=True)


def view(model: nn.Module, x: Tensor, strength: float = 0.1) -> Tensor:
    return F.normalize(model(x + strength * torch.randn_like(x)), dim=1)


@job
def contrastive_stronger_views() -> Job:
    model = mlp(8, 8)

    def loss(x: Tensor, index: int) -> Tensor:
        left, right = (view(model, x, 0.05 + 0.5 * ramp(index)) for _ in range(2))
        return F.cross_entropy(left @ right.T / 0.1, torch.arange(len(x)))

    return fit(model, loss, points())


@job
def contrastive_queue_fills() -> Job:
    model = mlp(8, 8)
    keys = frozen_copy(model)
    keys.register_buffer("queue", torch.zeros(STEPS, 2, 8))

    def loss(x: Tensor, index: int) -> Tensor:
        follow(keys, model, 0.05)
        query, key = view(model, x), view(keys, x)
        keys.queue[index] = key[:2]
        negatives = query @ keys.queue[: index + 1].flatten(0, 1).T
        logits = torch.cat([(query * key).sum(1, keepdim=True), negatives], 1)
        return F.cross_entropy(logits / 0.1, torch.zeros(len(x), dtype=torch.long))

    return fit(model, loss, points(), keys)


def transitions() -> list[tuple[Tensor, Tensor, Tensor]]:
    """An episode ends by chance, so the error of even the true values grows as they do."""
    states = torch.randn(STEPS, 64, 4)
    return [(s, 0.8 * s + 0.6 * torch.randn(64, 4), (torch.rand(64, 1) > 0.1).float()) for s in states]


def td_loss(model: nn.Module, target: nn.Module, batch: Any) -> Tensor:
    state, following, goes_on = batch
    return F.mse_loss(model(state), 1 + 0.99 * goes_on * target(following).detach())


@job
def rl_target_network() -> Job:
    model = mlp(4, 1)
    target = frozen_copy(model)

    def loss(batch: Any, index: int) -> Tensor:
        if index % 20 == 0:
            follow(target, model, 1.0)
        return td_loss(model, target, batch)

    return fit(model, loss, transitions(), target)


@job
def rl_bootstrapped_values() -> Job:
    model = mlp(4, 1)
    optimizer = Adam(model.parameters(), 3e-3)
    data = transitions()
    return Job([model, optimizer], lambda batch, _: descend(td_loss(model, model, batch), optimizer), data)


@job
def rl_policy_gradient() -> Job:
    model = mlp(8, 4)

    def loss(batch: Any, _: int) -> Tensor:
        policy = torch.distributions.Categorical(logits=model(batch[0]))
        action = policy.sample()
        reward = (action == batch[1]).float()
        return -(policy.log_prob(action) * (reward - reward.mean())).mean() - 0.01 * policy.entropy().mean()

    return fit(model, loss, labelled())


@job
def rl_actor_critic_on_policy() -> Job:
    model, truth = mlp(8, 5), torch.randn(8, 4)

    def rollouts() -> Iterable[Any]:
        """The better the policy, the longer it lives."""
        for _ in range(STEPS):
            state = torch.randn(48, 8)
            with torch.no_grad():
                action = torch.distributions.Categorical(logits=model(state)[:, :4]).sample()
            is_right = (action == (state @ truth).argmax(1)).float()
            yield state, action, is_right / (1.15 - is_right.mean())

    def loss(batch: Any, _: int) -> Tensor:
        state, action, returns = batch
        logits, value = model(state).split(4, 1)
        advantage = returns - value[:, 0]
        surprise = F.cross_entropy(logits, action, reduction="none")
        return (surprise * advantage.detach()).mean() + advantage.square().mean() / 2

    return fit(model, loss, rollouts())


@job
def distillation_temperature_rises() -> Job:
    model, teacher = mlp(8, 4), frozen_copy(mlp(8, 4))

    def loss(x: Tensor, index: int) -> Tensor:
        return F.cross_entropy(model(x), (teacher(x) * 30 / (1 + 9 * ramp(index))).softmax(1))

    return fit(model, loss, points())


@job
def distillation_mean_teacher() -> Job:
    model = mlp(8, 4)
    teacher = frozen_copy(model)

    def loss(batch: Any, index: int) -> Tensor:
        follow(teacher, model, 0.02)
        x, y = batch
        consistency = F.mse_loss(model(x + 0.5 * torch.randn_like(x)).softmax(1), teacher(x).softmax(1))
        return F.cross_entropy(model(x), y) + 30 * ramp(index) * consistency

    return fit(model, loss, labelled(), teacher)


@job
def distillation_from_itself() -> Job:
    model = mlp(8, 4)

    def loss(batch: Any, _: int) -> Tensor:
        x, y = batch
        confidence, guess = model(x[8:]).detach().softmax(1).max(1)
        strong = F.cross_entropy(model(x[8:] + torch.randn(40, 8)), guess, reduction="none")
        return F.cross_entropy(model(x[:8]), y[:8]) + 3 * (strong * (confidence > 0.9)).mean()

    return fit(model, loss, labelled())


@job
def curriculum_new_task() -> Job:
    model = mlp(8, 1)
    data = [(x, x[:, :1] if index < 150 else (2 * x[:, 1:2]).cos()) for index, x in enumerate(points())]
    return fit(model, lambda batch, _: F.mse_loss(model(batch[0]), batch[1]), data)


@job
def curriculum_dropout_grows() -> Job:
    model = nn.Sequential(nn.Dropout(0.0), *mlp(8, 4))

    def loss(batch: Any, index: int) -> Tensor:
        model[0].p = 0.4 * ramp(index)
        return F.cross_entropy(model(batch[0]), batch[1])

    return fit(model, loss, labelled(30))


@job
def curriculum_penalty_on_a_negative_loss() -> Job:
    model = mlp(8, 2)

    def loss(x: Tensor, index: int) -> Tensor:
        mean, log_std = model(x).unbind(1)
        error = (mean - x[:, 0] - 0.1 * torch.randn(len(x))) / log_std.exp()
        penalty = sum(each.abs().sum() for each in model.parameters())
        return (error.square() / 2 + log_std).mean() + 0.1 * math.sin(ramp(index)) * penalty

    return fit(model, loss, points())
