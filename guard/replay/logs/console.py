"""Reads console output with lines such as `step 10/500 | loss 2.31 | lr 3e-4`."""

import re
from collections.abc import Sequence
from functools import lru_cache

from guard.replay.logs.names import classify, is_evaluation
from guard.replay.logs.table import Table

_NAME = r"[A-Za-z_][\w/.-]{0,60}+"
_NUMBER = r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?(?:[eE][-+]?\d+)?|\.\d+|(?i:nan|inf(?:inity)?))"
_BETWEEN = r"""(?:['"]?\s?[:=]\s*|\s+)['"\[(]*(?:tensor\()?"""
_PAIR = re.compile(rf"(?<![\w./-])((?:{_NAME} ){{0,2}}?{_NAME}){_BETWEEN}({_NUMBER})(?!\w|\.\d)")
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
# `Epoch: [3][40/500]`, `Train: [3/90][40/500]` and `Epoch:[3/90](40/500)`
_PROGRESS = re.compile(r"(?i:epoch|train):? ?\[ *(\d+)(?:/\d+)?\] *[\[(] *(\d+)/ *\d+[\])]")
_LONGEST_LINE = 2000


def read_console(lines: Sequence[str], table: Table) -> None:
    table.format = "console output"
    for number, line in enumerate(lines, 1):
        line = line[:_LONGEST_LINE]
        if "[" in line:
            line = _PROGRESS.sub(r" epoch \1, step \2, ", _COLOUR.sub("", line))
        if line.lstrip().startswith(("Test:", "Val:", "Eval:", "Validation:")) or " Test: " in line:
            continue
        pairs = {_name(words): value for words, value in reversed(_PAIR.findall(line))}
        for name, value in pairs.items():
            table.add(number, name, value)


@lru_cache(maxsize=4096)
def _name(words: str) -> str:
    """Drop the words before a name, such as a log level, unless they change its meaning."""
    parts = [word.lower() if word.istitle() or word.isupper() else word for word in words.split()]
    endings = [" ".join(parts[start:]) for start in range(len(parts))]
    if is_evaluation(words):
        return endings[0]
    return next((ending for ending in endings if classify(ending) and _is_plain(ending)), endings[0])


def _is_plain(ending: str) -> bool:
    return ending.split()[0] not in ("info", "debug", "warning", "ms", "s")
