"""Recognises what a column holds from its name, however a logger spells it."""

import re
from enum import StrEnum
from functools import lru_cache


class Role(StrEnum):
    """What a column holds."""

    LOSS = "loss"
    STEP = "step"
    GRAD_NORM = "gradient norm"
    LR = "learning rate"
    LOSS_SCALE = "loss scale"
    SPARSITY = "sparsity"
    EPOCH = "epoch"
    RUN = "run"
    SPLIT = "split"
    EVALUATION = "evaluation"
    """Any column that marks its rows as evaluation or summary rows."""


# For each role, patterns over a name's words, best first.
_PATTERNS = {
    Role.LOSS_SCALE: [r"(loss|grad|gradient|amp|scaler|cur) (scale|scaler)|(amp|fp16) loss scale"],
    Role.GRAD_NORM: [
        r"((total|global) )?(grad|grads|gradient|gradients) ?((2 0|l2|total|global) )?norm( total)?|gnorm",
        r"(total )?norm",
    ],
    Role.LR: [r"lr|learning ?rate|current lr", r"(lr|learning rate) .+"],
    Role.SPARSITY: [r"sparsity"],
    Role.STEP: [
        r"global ?steps?|(optimizer|update) steps?|num updates",
        r"steps?|iters?|iterations?|itr|it|updates?",
        r"(steps?|iter|iteration|batch) (num|number|no|id|idx|index|count)"
        r"|(num|n|total|current) (steps?|iters?)",
        r"batch|s",  # llm.c writes `s:10 trl:2.5`
    ],
    Role.EPOCH: [r"epochs?|ep"],
    Role.RUN: [r"run|run (id|uuid|name)"],
    Role.SPLIT: [r"split|phase|mode|stage|set|subset|type|event"],
    Role.LOSS: [
        r"((step|batch|iter|iteration) )?loss(es)?( (step|batch|iter|iteration|value|loss))?|trainloss|trl",
        r"(total|lm|llm|ce) loss|loss (total|lm|ce)|cross ?entropy( loss)?|nll",
        r"(avg|average|mean|running|smooth|smoothed|ema|epoch) loss"
        r"|loss (avg|average|mean|smoothed|ema|epoch)",
        r"(?!.*\b(scale|scaler|weight|coef|min|max|std|best|final|samples|tokens|time)\b).*loss(es)?\b.*",
    ],
}
_COMPILED = [
    (role, rank, re.compile(pattern))
    for role, patterns in _PATTERNS.items()
    for rank, pattern in enumerate(patterns)
]
PARTIAL_LOSS = len(_PATTERNS[Role.LOSS]) - 1
"""The rank of a name that merely mentions a loss, such as `kl_loss`."""
_FILLER = {"train", "training", "trainer", "tr", "metrics", "metric", "stats", "optim", "scalars", "charts"}
EVALUATION_WORDS = (
    "val|valid|validation|validat(?:e|ing)|eval|evaluation|evaluat(?:e|ing)|test|testing|dev|holdout|heldout"
    "|sanity|验证集?|测试集?"
)
_EVALUATION = re.compile(rf"(?:{EVALUATION_WORDS}|summary|final)(?:loss)?")
_SPLIT_LABEL = re.compile(rf"(?i) *(?:train|training|{EVALUATION_WORDS})(?:[ _-]?(?:set|split|data))? *")
TRAINING_FLAGS = ("is_train", "is_training", "training")
"""Columns that are false on an evaluation's rows."""
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+")
_UNIT = re.compile(r"\s*(\(.*\)|\[.*\])\s*$")
_WANDB_BAND = ("__MIN", "__MAX")
_LONGEST_NAME = 300
RUN_SEPARATOR = " - "
"""A W&B chart export names its columns `RUN - METRIC`."""


@lru_cache(maxsize=4096)
def classify(name: str) -> tuple[Role, int] | None:
    """The role that a name suggests and its rank, where 0 is the surest."""
    if len(name) > _LONGEST_NAME or name.upper().endswith(_WANDB_BAND):
        return None
    with_unit = name.rpartition(RUN_SEPARATOR)[2]  # which may be no unit, as in `Loss (val)`
    if with_unit.startswith("guard/"):  # the guard's own, of which `guard/lr_factor` is no rate
        return None
    metric = _UNIT.sub("", with_unit)
    words = words_of(metric)
    if is_evaluation(with_unit) or words[-2:] == ["train", "runtime"]:
        return (Role.EVALUATION, 0) if any(word.endswith(("loss", "runtime")) for word in words) else None
    if metric.lower() in TRAINING_FLAGS:
        return Role.SPLIT, 1
    if metric == "_step":  # W&B's count of log calls, which yields to the trainer's own step
        return Role.STEP, 2
    phrase = " ".join(word for word in words if word not in _FILLER)
    return _match(phrase) or _match_last_part(metric)


def role_of(name: str) -> Role | None:
    found = classify(name)
    return found[0] if found else None


def words_of(name: str) -> list[str]:
    parts = re.split(r"[\W_]+", name)
    return [
        word.lower() for part in parts for word in (_WORD.findall(part) if part.isalpha() else [part]) if word
    ]


def is_evaluation(text: str) -> bool:
    return any(map(_EVALUATION.fullmatch, words_of(text)))


def is_split_label(cell: object) -> bool:
    """Whether a cell such as `train` shows that its column tells the splits apart, whatever it is called."""
    return isinstance(cell, str) and len(cell) < 18 and bool(_SPLIT_LABEL.fullmatch(cell))


def is_adversarial(names: list[str]) -> bool:
    """Whether these losses are those of a generator and a discriminator."""
    words = {word for name in names for word in words_of(name)}
    return bool(words & {"g", "gen", "generator"} and words & {"d", "disc", "discriminator", "critic"})


def _match(phrase: str) -> tuple[Role, int] | None:
    return next(((role, rank) for role, rank, pattern in _COMPILED if pattern.fullmatch(phrase)), None)


def _match_last_part(metric: str) -> tuple[Role, int] | None:
    """`optimizer/lr` is a learning rate, but `time/step` is no step."""
    group, _, last = metric.rpartition("/")
    found = _match(" ".join(words_of(last))) if group else None
    if found and found[0] in (Role.LR, Role.GRAD_NORM, Role.LOSS_SCALE, Role.SPARSITY):
        return found[0], found[1] + 2
    return None
