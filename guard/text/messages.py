"""The layout of an incident's message: a headline, then a few labelled lines, then any stack.

    `sqrt` gave NaN in the forward pass.
      Where:    `norm`, at train.py:12
      Evidence: Its input goes down to -0.3. Other batches pass.
      Action:   Skipped the batch.
      Next:     Clamp the argument into the function's domain.

A message is stored and sent as this one string. The diagnosis, the policy and the engine each add what they
know with `compose`. A message from an earlier release has no labels, and reads as a long headline.

Steps are counted from 0. The weights or the checkpoint "of step N" are those with which step N begins.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict, Unpack, cast

NO_ACTION = "none, this is only a warning"
CORRECTION = "Correction"
SAFE_CHECKPOINT = "checkpoint that is safe to resume from is"
NO_SAFE_CHECKPOINT = "script has no good checkpoint in place that is known to be from before the fault"
_IN_RETROSPECT = {
    SAFE_CHECKPOINT: "checkpoint that was safe to resume from at that time was",
    NO_SAFE_CHECKPOINT: "script then had no good checkpoint in place known to be from before the fault",
}

_LABELS = {
    "where": "Where",
    "evidence": "Evidence",
    "cause": "Likely cause",
    "action": "Action",
    "correction": CORRECTION,
    "checkpoint": "Checkpoint",
    "advice": "Next",
}
_LABELLED_LINE = re.compile(rf"  ({'|'.join(_LABELS.values())}): +")
_LINE_LENGTH = 90
"""A further sentence under a label starts a new line if it would end beyond this."""

Sentences = str | Sequence[str]


class Lines(TypedDict, total=False):
    """What can be added to a message. Each sentence gets its capital and its full stop."""

    where: str
    evidence: Sentences
    cause: Sentences
    action: Sentences
    correction: Sentences
    checkpoint: Sentences
    advice: Sentences


class Message(NamedTuple):
    """A message, taken apart."""

    headline: str
    lines: dict[str, str]
    """The text under each label."""
    details: str
    """What follows the labelled lines, such as a stack."""

    @property
    def without_details(self) -> str:
        return labelled(self.headline, self.lines)


def compose(message: str, **additions: Unpack[Lines]) -> str:
    """Return the message with these texts added under their labels. It may be just a headline so far."""
    headline, old_lines, details = parse(message)
    lines = {}
    for name, label in _LABELS.items():
        text = old_lines.get(label, "")
        addition = cast(Sentences, additions.get(name) or ())
        parts = [addition] if isinstance(addition, str) else addition
        for part in filter(None, parts):
            text = _joined(text, part, "; ") if name == "where" else _joined(text, _sentence(part), " ")
        lines[label] = text
    composed = labelled(_with_full_stop(headline), lines)
    return f"{composed}\n{details}" if details else composed


def parse(message: str) -> Message:
    """Take a message apart. Any string is one."""
    headline, *rows = message.split("\n")
    lines: dict[str, str] = {}
    label = ""
    indent = ""
    for number, row in enumerate(rows):
        start = _LABELLED_LINE.match(row)
        if start and start[1] not in lines:
            label = start[1]
            indent = " " * start.end()
            lines[label] = row[start.end() :]
        elif label and row.startswith(indent):
            lines[label] += "\n" + row.removeprefix(indent)
        else:
            return Message(headline, lines, "\n".join(rows[number:]))
    return Message(headline, lines, "")


def labelled(headline: str, lines: Mapping[str, str]) -> str:
    """Return the headline, and under it each text that is not empty behind its label, in one column."""
    shown = {label: text for label, text in lines.items() if text}
    width = max(map(len, shown), default=0) + len(": ")
    indent = "\n  " + " " * width
    rows = [f"  {label + ':':<{width}}" + text.replace("\n", indent) for label, text in shown.items()]
    return "\n".join([headline, *rows])


def in_retrospect(text: str) -> str:
    """Put what it says of checkpoints in the past, for a record that is read after they have changed."""
    for present, past in _IN_RETROSPECT.items():
        text = text.replace(present, past)
    return text


def counted(count: int, noun: str) -> str:
    """Return, for example, "1 step" or "3 steps"."""
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _joined(text: str, addition: str, separator: str) -> str:
    if not text:
        return addition
    last_line = text.rpartition("\n")[2]
    has_room = len(last_line) + len(separator) + len(addition) <= _LINE_LENGTH
    return text + (separator if has_room else "\n") + addition


def _sentence(text: str) -> str:
    """Make a sentence of a clause. A first word that may be a name or a path keeps its case."""
    first_word = text.partition(" ")[0].rstrip(".,:")
    if first_word.isalpha():
        text = text[0].upper() + text[1:]
    return _with_full_stop(text)


def _with_full_stop(text: str) -> str:
    return text if text.endswith((".", ":", "?", "!")) else f"{text}."
