"""The known causes of a failed step, and what to do about each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cause:
    """A known cause, with the words that an incident has for it."""

    advice: str
    needs_code_change: bool = False
    """A lower learning rate would at best put the fault off."""
    operations: frozenset[str] = frozenset()
    """The operations whose bad output points to this cause."""
    in_backward: bool = False
    error: str | None = None
    """A pattern for the exception that this cause raises."""
    is_about_values: bool = True
    """False for an exception that follows a batch with no NaN or inf behind it, so no setting cures it."""
    explanation: str = ""
    """What went wrong, where the headline and the advice do not make that plain."""


def _of(names: str) -> frozenset[str]:
    return frozenset(names.split())


CAUSES = {
    "bad_input": Cause("find what writes these values in the dataset or its preprocessing", True),
    "uninitialised": Cause(
        "check the first batch. Or else initialise it, also after `to_empty()`, or load a good checkpoint",
        True,
        explanation="the tensor was never initialised, or its layer initialised it from a bad first batch",
    ),
    "corrupted_state": Cause("look for code outside the step that writes to it, or for failing memory"),
    "replicas_differ": Cause(
        "look for a call that bypasses the DDP wrapper, for masks made per rank, or for failing memory. "
        "If the ranks are meant to differ, set `check_replicas: false`"
    ),
    "transient": Cause(
        "if this host shows more such faults, suspect its hardware",
        explanation="a one-off fault, which may be silent data corruption",
    ),
    "computes_wrongly": Cause(
        "have that host's hardware checked before it is used again",
        explanation="silent data corruption on that host",
    ),
    "unrepeatable": Cause(
        "look for a random generator (RNG) that is not passed to `guard.watch`, or for a step that "
        "fetches data itself",
        explanation="the step is not deterministic, so the fault cannot be traced",
    ),
    "root_at_zero": Cause(
        "put an epsilon inside the root, as in `sqrt(x + eps)`, or clamp its argument",
        True,
        _of("sqrt rsqrt pow std std_mean norm linalg_vector_norm hypot cdist dist"),
        in_backward=True,
        explanation="a root has no derivative at 0",
    ),
    "arc_at_edge": Cause(
        "clamp the argument just inside the domain",
        True,
        _of("acos asin atanh acosh atan2 erfinv logit"),
        in_backward=True,
        explanation="the derivative is infinite at the edge of the domain",
    ),
    "equal_singular_values": Cause(
        "start from a matrix whose values are distinct, use only the values (`svdvals`, `eigvalsh`), or "
        "keep a matrix orthogonal with `torch.nn.utils.parametrizations.orthogonal`",
        True,
        _of("linalg_svd linalg_eigh linalg_eig"),
        in_backward=True,
        explanation=(
            "its derivative divides by the differences of the singular values or eigenvalues, and some are "
            "equal or 0"
        ),
    ),
    "rank_deficient": Cause(
        "add a small multiple of the identity first",
        True,
        _of(
            "linalg_qr linalg_cholesky_ex linalg_slogdet linalg_det linalg_inv_ex linalg_solve_ex "
            "linalg_solve_triangular"
        ),
        in_backward=True,
        explanation="its derivative inverts a matrix that is singular",
    ),
    "no_derivative": Cause(
        "keep its input away from that point",
        True,
        explanation="the operation has no derivative at this input",
    ),
    "unwatched_state": Cause(
        "make that state an attribute of a watched module, keep it in `run.state`, or pass it to "
        "`guard.watch`",
        True,
        explanation="the value is in state that the guard does not watch, and so cannot restore",
    ),
    "masked_branch": Cause(
        "make the argument safe before `where`, not after",
        True,
        _of("log log2 log10 log1p xlogy exp div reciprocal mul"),
        in_backward=True,
        explanation="a masked-out value still sends 0 * inf backwards",
    ),
    "hidden_bad_input": Cause(
        "find what writes these values. If they mark missing data, replace them before `where`, not after",
        True,
        explanation="a NaN or inf of the batch does not reach the loss, but still spoils the gradients",
    ),
    "outside_domain": Cause(
        "clamp the argument into the function's domain",
        True,
        _of("sqrt rsqrt acos asin atanh acosh erfinv logit"),
    ),
    "log_of_zero": Cause(
        "clamp the argument above 0. If it is a probability, use `log_softmax` or `logsigmoid` on the logits",
        True,
        _of("log log2 log10 log1p xlogy"),
    ),
    "division_by_zero": Cause("add an epsilon to the divisor, or clamp it", True, _of("div reciprocal")),
    "zero_weight_norm": Cause(
        "with weight norm, initialise the gain `g` to 0, and not the direction `v`",
        True,
        _of("weight_norm"),
        explanation="a weight is divided by its norm, which is 0",
    ),
    "mask_in_arithmetic": Cause(
        "mask with a finite value, or leave those places out",
        True,
        explanation="a mask's -inf has reached a sum or a product",
    ),
    "impossible_alignment": Cause(
        "drop such samples, or set `zero_infinity=True`",
        True,
        _of("ctc_loss"),
        explanation="an input is too short for its target",
    ),
    "singular_matrix": Cause(
        "add a small multiple of the identity before factorising or inverting",
        True,
        error=r"^(torch\.)?linalg\.\w+: .*(not positive-definite|singular)",
    ),
    "exp_overflow": Cause(
        "use a stable form (`softplus`, `logsumexp`, `sigmoid`), or clamp the exponent",
        False,
        _of("exp exp2 expm1 sinh cosh"),
    ),
    "fully_masked_row": Cause(
        "drop empty sequences, or leave one position unmasked",
        True,
        _of("softmax log_softmax scaled_dot_product_attention"),
        explanation="a row is fully masked",
    ),
    "no_labels": Cause(
        "drop such samples, or sum the loss and divide by `max(count, 1)`",
        True,
        _of("nll_loss nll_loss2d"),
        explanation="every label is ignored, so the mean is 0/0",
    ),
    "too_few_samples": Cause(
        "use `drop_last=True`, or guard against an empty selection",
        True,
        _of("mean var std var_mean std_mean"),
        error=r"Expected more than 1 (value per channel|spatial element)",
        explanation="the statistic has too few elements",
    ),
    "invalid_parameter": Cause(
        "keep the parameter valid by construction: learn a scale as its logarithm or through `softplus`, "
        "and pass `logits` in place of `probs`",
        True,
        error=r"(?s)^Expected parameter \w+ .* to satisfy the constraint|normal expects .*std >= 0",
    ),
    "outside_support": Cause(
        "clamp or rescale it before `log_prob`",
        True,
        error=r"(?s)^Expected value argument .* to be within the support",
        explanation="a value is outside the distribution's support",
    ),
    "out_of_memory": Cause(
        "cap the length or size of the samples, or make the batches smaller",
        error=r"(?i)out of memory|can't allocate memory|not enough memory|_STATUS_ALLOC_FAILED",
        is_about_values=False,
        explanation="this batch ran out of memory (OOM)",
    ),
    "index_out_of_range": Cause(
        "look for a label or token id that the model has no row for, or a sample that is too long",
        error=r"^Target -?\d+ is out of bounds|^index out of range in self|^Class values must be",
        is_about_values=False,
    ),
    "unreadable_batch": Cause("repair the sample, or take it out of the dataset", is_about_values=False),
    "raising_batch": Cause("find what is unusual in this batch", is_about_values=False),
    "rejected_value": Cause(
        "check that function's inputs for NaN, inf or values out of range",
        error=r"(?i)\b(nan|nans|inf|non-finite|not finite)\b|between 0 and 1|found invalid values",
        explanation="a function rejected a bad value that was made earlier",
    ),
    "stale_mask": Cause(
        "prune it through the guard's `pruning` config, or with `torch.nn.utils.parametrize`",
        True,
        error=r"backward through the graph a second time",
        explanation="its parent reads the weight without calling it, so the pruning hook never runs",
    ),
    "half_overflow": Cause(
        "use bf16, or keep this part in fp32", explanation="the values do not fit in fp16"
    ),
    "half_rounding": Cause("keep this part in fp32", explanation="half precision rounds a small value to 0"),
    "overflow": Cause(
        "use a lower learning rate, or a longer warm-up",
        explanation="the values have blown up, which usually follows too high a learning rate",
    ),
    "half_optimizer": Cause(
        "keep the weights in fp32",
        explanation="the optimizer's epsilon and small moments round to 0 in half precision",
    ),
    "empty_channel": Cause(
        "keep one weight in each channel, or give the norm an epsilon",
        explanation="pruning emptied a channel",
    ),
    "negative_lr": Cause(
        "make the schedule as long as the whole run", True, explanation="the learning rate is negative"
    ),
    "rough_start": Cause("start with a lower learning rate, or warm it up"),
    "hard_attention": Cause(
        "unless the task calls for it, lower the learning rate, or normalise the queries and keys (QK-norm)"
    ),
    "dead_units": Cause(
        "use a lower learning rate, or warm it up",
        explanation="too high a learning rate, or no warm-up",
    ),
    "dead_model": Cause("lower the learning rate or warm it up, and check that the inputs are normalised"),
    "early_rise": Cause(
        "unless the objective is meant to grow harder, lower the learning rate or warm it up"
    ),
    "gradient_underflow": Cause(
        "scale the loss with a `GradScaler`, or use bf16 (the config key `precision`)"
    ),
    "updates_round_away": Cause("keep the weights in fp32, and use `autocast` for half precision"),
    "pruned_too_soon": Cause("train the dense model first, and raise the sparsity over more steps"),
    "pruned_too_hard": Cause("prune over more steps, or set `pruning.scope: lamp` to spare small layers"),
    "garbage_data": Cause("look for a corrupt shard, or for labels that do not match their inputs"),
    "stuck_reader": Cause("look for a data loader that repeats its last batch after an error"),
    "lr_rise": Cause(
        "check the peak of the learning-rate schedule",
        explanation="the schedule has more than doubled the learning rate since the metric was at its best",
    ),
    "lr_jump": Cause(
        "check the learning-rate schedule around this step",
        explanation="the script raised the learning rate just before this began",
    ),
}
