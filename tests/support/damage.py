"""Jobs that go wrong with no NaN and no blow-up, and healthy ones that look like them."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.training import Job, layers

FEATURES = 16
CLASSES = 6
DEADLY_RATE = 0.25
SOUND_RATE = 0.01


def samples(count, seed=0):
    """Return points around one centre for each class. All features are positive, so units die easily."""
    centres = torch.rand(CLASSES, FEATURES, generator=torch.Generator().manual_seed(7))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    return centres[labels] + 0.3 * torch.rand(count, FEATURES, generator=generator), labels


def labelled(count, seed=0, size=32):
    inputs, labels = samples(count * size, seed)
    return list(zip(inputs.split(size), labels.split(size), strict=True))


def classifier():
    return layers(
        fc1=nn.Linear(FEATURES, 32),
        act1=nn.ReLU(),
        drop=nn.Dropout(0.05),
        fc2=nn.Linear(32, 32),
        act2=nn.ReLU(),
        head=nn.Linear(32, CLASSES),
    )


class Fading(nn.Module):
    """A sound classifier with a branch whose units the objective switches off on purpose."""

    def __init__(self):
        super().__init__()
        self.main = layers(fc=nn.Linear(FEATURES, 32), norm=nn.BatchNorm1d(32), head=nn.Linear(32, CLASSES))
        self.branch = layers(fc=nn.Linear(FEATURES, 32), act=nn.ReLU(), drop=nn.Dropout(0.1))
        nn.init.constant_(self.branch.fc.bias, 0.5)

    def forward(self, inputs):
        return self.main(inputs), self.branch(inputs).mean()


def cross_entropy(model, batch):
    output = model(batch[0])
    logits, penalty = output if isinstance(output, tuple) else (output, 0.0)
    return F.cross_entropy(logits, batch[1], label_smoothing=0.1) + penalty


def job_at(rate, model=classifier, kind=Job):
    return kind(model, lambda weights: torch.optim.Adam(weights, rate), cross_entropy)


def healthy_job_with_a_sign(kind=Job):
    return job_at(SOUND_RATE, Fading, kind)


@torch.no_grad()
def held_out_loss(model):
    return cross_entropy(model.eval(), samples(512, seed=99)).item()
