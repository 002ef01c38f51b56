"""What `guard.load` returns."""

from dataclasses import dataclass, field

import torch

from guard.text.display import printable


@dataclass
class LoadReport:
    """What was loaded, and how it was made to fit."""

    path: str
    """The checkpoint that was loaded, which tells the choice when a folder of them was given."""
    format: str = ""
    """The format that it was in."""
    warnings: list[str] = field(default_factory=list)
    """What was left out or looks wrong, such as optimizer state that did not fit."""
    adapted: list[str] = field(default_factory=list)
    """Each way in which the checkpoint or the model was changed to fit the other."""
    masks: dict[str, torch.Tensor] = field(default_factory=dict, repr=False)
    """The pruning masks that now hold plain parameters at zero, by key."""

    def __str__(self) -> str:
        notes = [f"  {note}" for note in self.adapted] + [f"  warning: {note}" for note in self.warnings]
        return printable("\n".join([f"loaded {self.path} ({self.format})", *notes]))
