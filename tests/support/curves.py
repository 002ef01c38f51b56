"""Seeded loss curves, and a way to run the detectors over them."""

import math
import random

from guard.detectors import Sample, SeriesMonitor
from guard.records import Kind


def learning_curve(points=400, seed=0, start=6.0, floor=2.0, sigma=0.05):
    rng = random.Random(seed)
    return [floor + (start - floor) * math.exp(-step / 25) + rng.gauss(0, sigma) for step in range(points)]


def raised(losses, by, since, until=math.inf):
    return [loss + by * (since <= step < until) for step, loss in enumerate(losses)]


def samples_of(losses, **fields):
    """Each of `fields` is a function of the step."""
    return [
        Sample(step, loss, **{name: field(step) for name, field in fields.items()})
        for step, loss in enumerate(losses)
    ]


def watched(losses, **fields):
    monitor = SeriesMonitor()
    for sample in samples_of(losses, **fields):
        monitor.observe(sample)
    return monitor


def alarms_of(losses, **fields):
    return list(filter(None, map(SeriesMonitor().observe, samples_of(losses, **fields))))


def serious_alarms_of(losses, **fields):
    return [alarm for alarm in alarms_of(losses, **fields) if alarm.kind is not Kind.LOSS_SPIKE]


def bursts(points, seed, floor, height):
    """A run whose rate is far too high: its loss is thrown up, scrambles back, and is thrown again."""
    rng, excess, losses = random.Random(seed), 0.0, []
    for step in range(points):
        is_thrown = step < 5 or rng.random() < 0.3
        excess = height * rng.uniform(0.3, 3) if is_thrown else excess * rng.uniform(0.2, 0.8)
        losses.append(floor + excess)
    return losses
