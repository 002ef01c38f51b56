"""Takes one line of console output apart: its named numbers, its counters, and the words around them."""

import re
from dataclasses import dataclass
from functools import lru_cache

from guard.replay.logs.names import EVALUATION_WORDS, Role, classify, is_evaluation, role_of

COUNTER = "batch (counter)"
"""The column of a count that has no name, such as a progress bar's. A named step outranks it."""

LEADING_NUMBER = "batch (leading number)"
"""The column of the number that opens a line, which may be a step, a rank or a date."""

_LONGEST_LINE = 2000
_NAME = r"[A-Za-z_][\w/.-]{0,60}+"
_NUMBER = (
    r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+,\d++(?![.,]\d)|\d+)(?:\.\d*)?(?:[eE][-+]?\d+)?"
    r"|\.\d+|(?i:nan|inf(?:inity)?))"
)
# `np.float64(`, `tensor([`, `tf.Tensor(` and the like
_WRAPPER = r"(?:[\w.]*(?i:tensor|array|float|int|decimal)\d*\([\['\"]*|<tf\.Tensor:[^>]{0,60}numpy=)?"
_BETWEEN = rf"""(?:['"]{{0,2}}\s*+(?:[-=]+>|[:=\uff1a])\s*+|\s++#?)['"\[(]*+\s*+{_WRAPPER}"""
_SPLIT = rf"(?: ?[\[(](?i:train|training|{EVALUATION_WORDS})[\])](?= ?[:=]))?"
_PAIR = re.compile(
    rf"(?<![A-Za-z0-9_./-])((?:{_NAME} ){{0,2}}?{_NAME}{_SPLIT}){_BETWEEN}({_NUMBER})"
    r"(?![A-Za-z0-9_]|\.\d)(?: ?/ *(\d+))?"
)
_INDEXED_NAME = re.compile(r"[\w/.-]+:\d")
"""TensorFlow names its tensors so. It is a name, and no measurement, where it stands as a value."""
_TERMINAL_CODES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|\x08+")

# A Windows code page turns the twenty `━` of Keras 3 into `?` or other letters.
_KERAS_BAR = re.compile(
    r"(?<![\w/:])(?<!(?i:epoch) )(\d+)/(\d+|Unknown) +(?:\[[=>.]+\]|━+|[?\x80-\uffff]{20,}+|- (?=\d+m?s ))"
)
_TQDM_BAR = re.compile(
    r"(?:(?<!\d)\d+%(?:\|[^|]*\|)? *(\d+)/(\d+)|(?<!\w)(\d+)(?:it|batch|step))"
    r" +\[[\d:]+(?:<[\d:?]+)?, *[^,\]]*"
)
_FRACTION = r"[\[(] *(\d+) */ *(\d+) *(?:\(.{1,7}\))?[\])]"
_COUNTERS = [
    # `Epoch: [3][40/500]`, `Epoch(val) [3][40/500]`, `[3/90][40/500]`
    (rf"(?:(?i:epoch):? ?)?\[ *(\d+)(?: */ *\d+)?\] *{_FRACTION}", r" epoch \1, _count_ \2/\3, "),
    # `Epoch: 3 [40/500 (8%)]`, `Train: 3 [40/500]`
    (rf"(?:(?i:epoch)|(?<=Train)):? ?(\d+)(?:/\d+)? *{_FRACTION}", r" epoch \1, _count_ \2/\3, "),
    # `[3/90, 40/500]`
    (r"\[ *(\d+)/\d+, *(\d+)/(\d+)\]", r" epoch \1, _count_ \2/\3, "),
    # `epoch 003: 40 / 500`, `| epoch 3 | 40/500 batches`
    (r"(?i:epoch) +(\d+) ?[:|] +(\d+) ?/ *(\d+)\b(?! +\[)", r" epoch \1, _count_ \2/\3, "),
    # `[3,  40] loss`
    (r"\[ *(\d+), *(\d+)\](?=\W*(?i:(?:\w+ )?\w*loss))", r" epoch \1, _count_ \2, "),
    # `Iter(train) [40/500]`
    (rf"\b(?i:iter)\((\w+)\) *{_FRACTION}", r" \1: iter \2/\3, "),
]
_COUNTER_FORMS = [(re.compile(pattern), replacement) for pattern, replacement in _COUNTERS]
_MAY_COUNT = re.compile(r"\d *(?:/ *\d|\])")
_BARE_FRACTION = re.compile(r"\[ *(\d+) */ *(\d+) *\]|\) (\d+)/(\d+)\s*$")
_LEADING_NUMBER = re.compile(r"\W{0,3}(\d+)(?:/\d+)?(?:\]|:? +(?!\d))")
_OWN_BAR = re.compile(r"\[[=#>]+[-=#>. ]{2,}\]|█")
_PERCENT = re.compile(r"(?<![\d.])(\d{1,3})(?:\.\d+)?%")
_EVALUATION_HEADING = re.compile(rf"(?i)(?<![\w/.-])(?:{EVALUATION_WORDS})(?: \w+)?\W*$")
_NUMBERED_EVALUATION_HEADING = re.compile(
    rf"(?i)(?<![\w/.-])(?:{EVALUATION_WORDS})\W{{1,3}}(?:(?:at|on|of|for|after) )?"
    r"(?:epoch|step|iter|iteration)\W{0,3}\d+(?: ?(?:/|of) ?\d+)?\W*$"
)
_TRAINING_HEADING = re.compile(r"(?i)(?<![\w/.-])train(?:ing)?(?: \w+)?\W*$")
_EPOCH_HEADING = re.compile(
    r"(?i)(?:^|\W\W|[^\w ]|(?:start|starting|begin|training|info) )epoch\W{0,3}(\d+)(?: ?(?:/|of) ?\d+)?\W*$"
)
_NAN_ITERATIONS = re.compile(r"number of nan iterations: +[1-9]")

_DIGITS = re.compile(r"\d+")
_WORDS = re.compile(r"[^\W\d]++(?:[./-][^\W\d]++)*+")
_CHANGING_WORDS = re.compile(
    r"e|s|[mu]s|m|h|min|secs?|days?|eta|[ap]m|nan|inf|info|debug|warning|.*/(s|it|step)"
    r"|mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
)
# A word that stands alone, and does not merely name another metric as in `val acc 0.9`.
_TAG = re.compile(
    rf"(?i)(?<![\w./@-])(?:(train|training)|({EVALUATION_WORDS}))(?![\w/@-]|\.\w)"
    r"(?! (?!step|iter|epoch|batch|set\b|at\b|on\b)[a-z][\w@-]* ?[:=]? ?[\d.])"
)
_TAG_FIELD = re.compile(
    rf"(?i)\b(?:split|phase|mode|stage|set)['\"]* ?[:=] ?['\"]*({EVALUATION_WORDS})\b"
    rf"|[\d|,] +[\[(]?({EVALUATION_WORDS})\W*$"
)
_DERIVING_WORDS = ("per", "avg", "average", "mean", "best", "lowest")
"""`time per step` is no step, and `best loss` is not the loss."""
_MAY_BE_TAGGED = re.compile(r"val|test|dev|hold|held|sanity|验证|测试")


@dataclass(frozen=True, slots=True)
class Draw:
    """One drawing of a progress bar."""

    count: int
    total: str
    is_running_mean: bool
    """Keras shows the mean of the epoch so far, so only a bar's last drawing is a point."""


@dataclass(slots=True)
class Line:
    """What one line says."""

    values: dict[str, str]
    loss: str | None = None
    """The name of the first loss that is not marked as an evaluation's."""
    words: tuple[str, ...] = ()
    """Those before that loss, which tell one print statement from another."""
    step: str | None = None
    epoch: str | None = None
    total: str = ""
    """Of the steps, as in `40/500`."""
    draw: Draw | None = None


def parse_line(text: str) -> Line:
    text = _TERMINAL_CODES.sub("", text) if "\x1b" in text or "\b" in text else text
    text, draw, bar_at = _without_bar(text.strip()[:_LONGEST_LINE])
    if draw is None and _MAY_COUNT.search(text):
        text = _with_named_counters(text)
    line = Line({}, draw=draw)
    may_be_tagged = _MAY_BE_TAGGED.search(text.lower())
    for pair in _PAIR.finditer(text):
        name, role = _name(pair[1])
        if role is Role.LOSS and _INDEXED_NAME.fullmatch(pair[0]) and _stands_as_a_value(text, pair.start()):
            continue
        if role is Role.LOSS and may_be_tagged and (tag := _evaluation_tag(text, pair.end(1))):
            name, role = f"{name} [{tag}]", Role.EVALUATION
        if name in line.values:
            continue
        line.values[name] = pair[2]
        if role is Role.LOSS and line.loss is None:
            line.loss, line.words = name, _steady_words(_DIGITS.sub("0", text[: min(pair.start(), bar_at)]))
        elif role is Role.STEP and line.step is None:
            line.step, line.total = pair[2], pair[3] or ""
        elif role is Role.EPOCH and line.epoch is None:
            line.epoch = pair[2]
    if line.step is None:
        _count_by_other_means(line, text)
    if line.loss and draw is None and (picture := _OWN_BAR.search(text)):
        line.draw = _own_draw(line, text[max(picture.start() - 6, 0) :])
    if line.loss is None and _NAN_ITERATIONS.search(text):  # Megatron leaves a loss out when it is NaN
        line.values["lm loss"] = "nan"
    return line


def epoch_heading(text: str) -> str | None:
    """The number in a line such as `Epoch 3/90`, which holds for the lines below it."""
    match = _EPOCH_HEADING.search(_TERMINAL_CODES.sub("", text).strip()[-100:])
    return match[1] if match else None


def is_evaluation_heading(text: str) -> bool:
    """Such as `Validation:` or `Evaluating model...`."""
    return bool(_EVALUATION_HEADING.search(text.strip()[-40:]))


def is_numbered_evaluation_heading(text: str) -> bool:
    """Such as `Eval epoch: 4` or `Validating at step 500`."""
    return bool(_NUMBERED_EVALUATION_HEADING.search(text.strip()[-60:]))


def is_training_heading(text: str) -> bool:
    return bool(_TRAINING_HEADING.search(text.strip()[-40:]))


def _stands_as_a_value(text: str, start: int) -> bool:
    """Whether what begins here is quoted, or is assigned to something."""
    return text[:start].rstrip().endswith("=") or text.endswith(("'", '"'), 0, start)


def _own_draw(line: Line, text: str) -> Draw | None:
    """Of a bar that the script draws itself."""
    if line.step and line.step.isdecimal():
        return Draw(int(line.step[:18]) + 1, "", is_running_mean=False)
    percent = _PERCENT.search(text.lower().partition("loss")[0])
    return percent and Draw(int(percent[1]), "100", is_running_mean=True)


def _without_bar(text: str) -> tuple[str, Draw | None, int]:
    """The text without a progress bar's picture and times, the drawing, and where it was."""
    if "[" in text and ("%" in text or "/" in text) and (bar := _TQDM_BAR.search(text)):
        fields, _, printed = text[bar.end() :].partition("]")
        if "loss" in printed.lower():  # a line of its own, which the bar did not make room for
            return _without_bar(printed)
        draw = Draw(int((bar[1] or bar[3])[:18]), bar[2] or "", is_running_mean=False)
        return f"{text[: bar.start()]} | {fields}", draw, bar.start()
    if "/" in text and (bar := _KERAS_BAR.search(text)):
        draw = Draw(int(bar[1][:18]), "" if bar[2] == "Unknown" else bar[2], is_running_mean=True)
        return f"{text[: bar.start()]} | {text[bar.end() :]}", draw, bar.start()
    return text, None, _LONGEST_LINE


def _with_named_counters(text: str) -> str:
    for form, replacement in _COUNTER_FORMS:
        text, found = form.subn(replacement, text, count=1)
        if found:
            break
    return text


def _count_by_other_means(line: Line, text: str) -> None:
    if line.draw and not line.draw.is_running_mean:
        line.step, line.total = str(line.draw.count), line.draw.total
    elif line.loss and "/" in text:
        for bare in _BARE_FRACTION.finditer(text):
            if (bare[1] or bare[3]) != line.epoch or "epoch" not in text[: bare.start()][-8:].lower():
                line.step, line.total = bare[1] or bare[3], bare[2] or bare[4]
    if line.step is not None:
        line.values[COUNTER] = line.step
    elif line.loss and line.draw is None and (number := _LEADING_NUMBER.match(text)):
        line.values[LEADING_NUMBER] = number[1][:18]


def _evaluation_tag(text: str, end: int) -> str | None:
    """What marks the loss that ends here as an evaluation's: the last tag before it, or a `split` field."""
    tags = _TAG.findall(text, 0, end)
    if tags:
        return str(tags[-1][1]).lower() or None
    field = _TAG_FIELD.search(text)
    return (field[1] or field[2]).lower() if field else None


@lru_cache(maxsize=4096)
def _steady_words(text: str) -> tuple[str, ...]:
    words = _WORDS.findall(text.lower().replace("_count_", ""))
    return tuple(dict.fromkeys(word for word in words if not _CHANGING_WORDS.fullmatch(word)))


@lru_cache(maxsize=4096)
def _name(words: str) -> tuple[str, Role | None]:
    """Drop the words before a name, such as a log level, unless they change its meaning."""
    parts = [word.lower() if word.istitle() or word.isupper() else word for word in words.split()]
    if parts[-1] == "_count_":
        return COUNTER, Role.STEP
    endings = [" ".join(parts[start:]) for start in range(len(parts))]
    if is_evaluation(words) and role_of(parts[-1]) not in (Role.STEP, Role.EPOCH):
        return endings[0], role_of(endings[0])
    for before, ending in zip(["", *parts], endings, strict=False):
        is_derived = before in _DERIVING_WORDS and role_of(ending) in (Role.STEP, Role.EPOCH, Role.LOSS)
        if classify(ending) and _is_plain(ending) and not is_derived:
            return ending, role_of(ending)
    return endings[0], role_of(endings[0])


def _is_plain(ending: str) -> bool:
    return ending.split()[0] not in ("info", "debug", "warning", "ms", "s", "-")
