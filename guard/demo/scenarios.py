"""The faults that the demo meets, and what its workers tell the terminal."""

from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from guard.records import Incident


class Scenario(NamedTuple):
    """One mistake, and how long to train with it."""

    title: str
    mistake: str
    steps: int


SCENARIOS = {
    "bad-batch": Scenario("A bad batch", "One batch on rank 1 is nothing but padding.", 200),
    "high-rate": Scenario(
        "Too high a learning rate", "Nothing blows up and the loss falls, but the model learns little.", 400
    ),
    "half-precision": Scenario("Half precision", "The model is cast with .half(), and Adam follows it.", 60),
    "pruning": Scenario("Pruning", "In mid-run, the smallest 60% of all weights are pruned at once.", 200),
}


class Update(BaseModel):
    """One line of rank 0's output."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    scenario: str
    guarded: bool
    step: int
    loss: float
    incidents: list[Incident] = []
    is_final: bool = False
    """The run is over, and the loss is that on held-out text."""
