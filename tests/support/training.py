"""A small training job that runs plain or guarded, and ways to compare the bits it ends with."""

import copy
import itertools
import logging
import random
from collections import OrderedDict

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset

import guard

NAN = float("nan")


def seed_everything(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def layers(**named):
    return nn.Sequential(OrderedDict(named))


def mlp(width=24):
    return layers(fc1=nn.Linear(6, width), act=nn.ReLU(), fc2=nn.Linear(width, 1))


def stateful_mlp():
    """It has buffers, and draws random numbers."""
    return layers(
        fc1=nn.Linear(6, 24),
        norm=nn.BatchNorm1d(24),
        act=nn.ReLU(),
        drop=nn.Dropout(0.1),
        fc2=nn.Linear(24, 1),
    )


def batches(count, seed=0, size=24):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, size, 6, generator=generator)
    noise = 0.1 * torch.randn(count, size, 1, generator=generator)
    targets = inputs @ torch.linspace(-0.6, 0.6, 6)[:, None] + noise
    return [(x.clone(), y.clone()) for x, y in zip(inputs, targets, strict=True)]


class Augmented(Dataset):
    """Each load draws from all three global generators."""

    def __init__(self, size=96, bad=()):
        self.x, self.y = batches(1, size=size)[0]
        self.bad = set(bad)
        self.loads = 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.loads += 1
        jitter = 0.01 * (torch.randn(6) + random.random() + float(np.random.rand()))
        return self.x[index] + (NAN if index in self.bad else jitter), self.y[index]


def mse(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def mse_under_fp16(model, batch):
    with torch.autocast("cpu", dtype=torch.float16):
        return F.mse_loss(model(batch[0]).float(), batch[1])


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2)


class FaultySGD(torch.optim.SGD):
    """Its updates end with `fault()`. The same write in a hook or in the loop would be the script's own."""

    def __init__(self, parameters, lr, fault):
        super().__init__(parameters, lr)
        self.fault = fault

    def step(self, closure=None):
        loss = super().step(closure)
        self.fault()
        return loss


class CountsRuns:
    """Keeps `runs` in a log record, since the guard repeats no step that changes the script's own state."""

    @property
    def runs(self):
        return self._log.runs if hasattr(self, "_log") else 0

    @runs.setter
    def runs(self, count):
        vars(self).setdefault("_log", logging.makeLogRecord({})).runs = count


class Job:
    def __init__(
        self, model=stateful_mlp, optimizer=adam, loss=mse, *, schedule=None, scale=None, seed=0, wrap=None
    ):
        seed_everything(seed)
        self.bare = self.model = model()
        if wrap is not None:
            self.model = wrap(self.bare)
        elif dist.is_initialized():
            self.model = DistributedDataParallel(self.bare)
        seed_everything(seed + 1 + (dist.get_rank() if dist.is_initialized() else 0))
        self.optimizer = optimizer(self.model.parameters())
        self.scheduler = (schedule or (lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.999)))(
            self.optimizer
        )
        self.scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1.0, enabled=scale is not None)
        self.loss = loss
        self.extras = []
        self.run = None

    @property
    def objects(self):
        return [self.model, self.optimizer, self.scheduler, self.scaler, *self.extras]

    def step(self, batch):
        self.optimizer.zero_grad()
        loss = self.loss(self.model, batch)
        self.scaler.scale(loss).backward()
        self.before_update()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        self.after_update()
        return loss

    def before_update(self):
        pass

    def after_update(self):
        pass

    def plain(self, data, steps=None, epochs=1, without=(), body=None):
        def stream():
            for epoch in itertools.count() if steps else range(epochs):
                loader = data(epoch) if callable(data) else data
                for holder in (loader, getattr(loader, "sampler", None)):
                    if hasattr(holder, "set_epoch"):
                        holder.set_epoch(epoch)
                yield from loader

        for index, batch in enumerate(itertools.islice(stream(), steps)):
            if index not in without:
                self.step(batch)
                if body:
                    body(index)
        return self.bits()

    def watch(self, folder, config=None, name="job"):
        self.run = guard.watch(*self.objects, name=name, dir=folder, config=config)
        return self.run

    def guarded(self, folder, data, config=None, body=None, **options):
        self.indices, self.losses = [], {}
        for step in self.watch(folder, config).train(self.step, data, **options):
            self.indices.append(step.index)
            self.losses[step.index] = step.loss
            if body:
                body(step.index)
        return self.bits()

    def bits(self):
        states = [self.bare.state_dict(), *(thing.state_dict() for thing in self.objects[1:])]
        numbers = [torch.get_rng_state(), random.getstate(), torch.tensor(np.random.get_state()[1].tolist())]
        return copy.deepcopy([*whole(states), *numbers, np.random.get_state()[2]])

    @property
    def incidents(self):
        return self.run.incidents

    @property
    def actions(self):
        return [str(action) for incident in self.incidents for action in incident.actions]

    def final_loss(self):
        return sum(self.losses[index] for index in sorted(self.losses)[-10:]) / 10


def whole(value):
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    if isinstance(value, list):
        return [whole(item) for item in value]
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def assert_same_bits(left, right, path="state"):
    if isinstance(left, dict):
        assert left.keys() == right.keys(), path
        for key in left:
            assert_same_bits(left[key], right[key], f"{path}[{key!r}]")
    elif isinstance(left, list):
        assert len(left) == len(right), path
        for place, pair in enumerate(zip(left, right, strict=True)):
            assert_same_bits(*pair, f"{path}[{place}]")
    elif isinstance(left, torch.Tensor):
        torch.testing.assert_close(left, right, rtol=0, atol=0, equal_nan=True, msg=f"{path} differs")
    else:
        assert left == right, path


def once():
    """A function that is true on its first call only."""
    calls = itertools.count()
    return lambda: next(calls) == 0
