"""What must hold between a guarded run and a plain one. Each oracle yields the harms that it finds."""

import math
import re
from collections.abc import Iterator
from itertools import pairwise, zip_longest
from typing import NamedTuple

from tests.generator.outcome import Call, Mark, Outcome

_MISTAKES = ("loss_input", "broadcast", "batch_axis", "colliding_positions", "idle_clipping", "shared_state")
_FOLLOWS_COARSELY = re.compile(r"/scaler/|/optimizer/state/\d+/step$")
"""A loss scale, and how often a weight has had a gradient, belong to the winner's own training."""


class Finding(NamedTuple):
    """Findings of one kind are taken for the same harm while a program is shrunk."""

    kind: str
    detail: str


def differences(expected: dict[str, str], found: dict[str, str], kind: str) -> Iterator[Finding]:
    paths = [path for path in expected | found if expected.get(path) != found.get(path)]
    if paths:
        first = paths[0]
        yield Finding(
            kind, f"{len(paths)} differ, first {first}: {expected.get(first)} became {found.get(first)}"
        )


def same_run(
    expected: Outcome, found: Outcome, *, has_resumed: bool = False, ignored: str | None = None
) -> Iterator[Finding]:
    """Every tensor, generator, file and printed line is the same, but for paths that hold `ignored`.

    A resumed run prints some lines twice.
    """
    yield from differences(
        _without(expected.values, ignored), _without(found.values, ignored), "values differ"
    )
    # A port leaves resuming to the guard, so it lacks the files from which its plain script resumes.
    expected_files = _without(expected.files, ".resume" if found.is_port else None)
    yield from differences(expected_files, found.files, "files differ")
    lines = zip_longest(expected.printed, found.printed)
    if has_resumed:
        lines = zip_longest(dict.fromkeys(expected.printed), dict.fromkeys(found.printed))
    for expected_line, found_line in lines:
        if expected_line != found_line:
            yield Finding("output differs", f"{expected_line!r} became {found_line!r}")
            return


def _without(values: dict[str, str], part: str | None) -> dict[str, str]:
    return {path: text for path, text in values.items() if part is None or part not in path}


def ends_properly(guarded: Outcome) -> Iterator[Finding]:
    """A run ends, and fails only by a halt that is on record."""
    if guarded.code is None:
        yield Finding("never ends", guarded.last_error)
    elif guarded.code != 0 and not (guarded.code == 1 and guarded.with_action("halt")):
        yield Finding("crashes", f"exit code {guarded.code}: {guarded.last_error}")
    for line in guarded.printed:
        if line.startswith("the trial failed") and not line.endswith("Halted"):
            yield Finding("crashes", line)


def takes_no_action(guarded: Outcome) -> Iterator[Finding]:
    for incident in guarded.incidents:
        if incident["actions"]:
            kind = f"{incident['actions'][0]} for {incident['kind']} in a healthy run"
            yield Finding(kind, f"step {incident['step']}: {incident['message']}")
            return


def names_no_mistake(guarded: Outcome) -> Iterator[Finding]:
    for incident in guarded.incidents:
        if incident["kind"] in _MISTAKES:
            yield Finding(f"warns of {incident['kind']} in a sound program", incident["message"])
            return


def spares_other_trainings(plain: Outcome, guarded: Outcome, faulty: str) -> Iterator[Finding]:
    expected = _without(plain.values, f"{faulty}/")
    yield from differences(expected, _without(guarded.values, f"{faulty}/"), "another training differs")


def is_no_worse(plain: Outcome, guarded: Outcome, healthy: Outcome) -> Iterator[Finding]:
    """`healthy` is the plain run without the fault. It says when a plain run counts as lost."""
    for name in healthy.finishes:
        alone = plain.score(name)
        if name not in guarded.finishes:
            last_calls = [call for call in plain.steps if call.name == name][-10:]
            is_finite = any(math.isfinite(call.loss) for call in last_calls[-3:])
            is_moving = len({call.begin for call in last_calls}) > 1  # not once a loss scale has collapsed
            if alone <= _allowing(healthy.score(name), 2.0) and is_finite and is_moving:
                yield Finding("halts a run that trains", f"{name} ends at {alone:.3g} without the guard")
            return
        is_chaotic = alone > _allowing(healthy.score(name), 20.0)  # two such losses cannot be ranked
        if not is_chaotic and guarded.score(name) > _allowing(alone, 0.5):
            yield Finding(
                "ends worse", f"{name}: the loss is {guarded.score(name):.3g}, and {alone:.3g} alone"
            )


def survives_bad_batches(guarded: Outcome, healthy: Outcome) -> Iterator[Finding]:
    """A plain run is NaN here, and anything would be no worse. One that finishes has to have trained."""
    for name, finish in guarded.finishes.items():
        score = guarded.score(name)
        if not finish["is_finite"]:
            yield Finding("finishes with a model that is not finite", name)
        elif (
            guarded.actions
            and len(guarded.with_action("skip")) < 8
            and score > _allowing(healthy.score(name), 2.0)
        ):
            yield Finding(
                "finishes untrained", f"{name}: {score:.3g}, and {healthy.score(name):.3g} if healthy"
            )


def _allowing(loss: float, share: float) -> float:
    """The highest loss that is not clearly above this one, given the noise of a few small batches."""
    return loss + share * abs(loss) + 0.05


def skips_happened(guarded: Outcome) -> Iterator[Finding]:
    """A port's loop does not see a skipped step. A plain script sees an update that moves nothing."""
    skips = [incident for incident in guarded.incidents if incident["actions"] == ["skip"]]
    if not guarded.is_port:
        unmoved = sum(call.updating == call.updated for call in guarded.steps)
        # A rollback may follow inside the very call whose update was skipped.
        if unmoved + len(guarded.with_action("rollback")) < len(
            {(skip["run"], skip["step"]) for skip in skips}
        ):
            yield Finding(
                "a skip moved the weights", f"{len(skips)} skips, and {unmoved} updates moved nothing"
            )
    elif not guarded.with_action("rollback"):
        accepted = {(call.name, call.step) for call in guarded.steps}
        for skip in skips:
            if (skip["run"], skip["step"]) in accepted:
                yield Finding("a skipped step was trained", f"step {skip['step']}")


def rollbacks_happened(guarded: Outcome) -> Iterator[Finding]:
    """The weights go back to those of an earlier step, and never to before a write of the script's own."""
    seen_at: dict[int, int] = {}
    last_write = 0
    returns = 0
    current = None
    name = None
    for position, entry in enumerate(guarded.history):
        if isinstance(entry, Mark):
            current = entry.weights
            if current is not None:
                last_write = position
                seen_at[current] = position
            continue
        # A script that was killed before its first save starts again from its first weights.
        if entry.name != name or (entry.step == 0 and not guarded.is_port):
            name = entry.name
            current = None
            seen_at.clear()  # it will pass through the same weights again
        for before, after in pairwise([current, entry.begin, entry.updating, entry.updated]):
            if before is None or before == after or after not in seen_at:
                continue
            returns += 1
            if seen_at[after] < last_write and guarded.with_action("rollback"):
                yield Finding("a rollback crosses the script's write", f"at step {entry.step}")
        is_new = current not in (None, entry.begin) and entry.begin not in seen_at
        if is_new and _keeps_types(guarded) and not _is_at_a_take_over(guarded, entry):
            yield Finding("weights that no step made", f"before step {entry.step}")
        for weights in (entry.begin, entry.updating, entry.updated, entry.end):
            seen_at[weights] = position
        current = entry.end
    claimed = [each for each in _followed_by_training(guarded, "rollback") if each["kind"] == "divergence"]
    if claimed and not returns:
        yield Finding("a rollback did not happen", f"step {claimed[0]['step']}: {claimed[0]['message']}")


def _is_at_a_take_over(guarded: Outcome, call: Call) -> bool:
    return any(take_over.step == call.step for take_over in guarded.take_overs)


def keeps_what_no_rate_changes(plain: Outcome, tuned: Outcome, guarded: Outcome) -> Iterator[Finding]:
    """A value that is the same at both rates is the script's doing, as a frozen weight or a counter is."""
    values = {path: text for path, text in plain.values.items() if not _FOLLOWS_COARSELY.search(path)}
    if any(path.endswith("/num_bad_epochs") for path in values):  # that schedule follows the loss
        values = _without(_without(values, "/scheduler/"), "/param_groups/")
    fixed = {path: text for path, text in values.items() if tuned.values.get(path) == text}
    found = {path: guarded.values.get(path) for path in fixed}
    yield from differences(fixed, found, "a take-over changes what no rate does")


def take_over_pays(plain: Outcome, tuned: Outcome, guarded: Outcome) -> Iterator[Finding]:
    """`tuned` is the plain run at the reported rate, which the winner's weights have to stand in for.

    A winner has had a warm-up, and perhaps other batches, so only their losses can be compared.
    """
    first = guarded.take_overs[0]
    name = guarded.steps[0].name
    found = guarded.loss_from(name, first.step)
    alone = plain.loss_from(name, first.step)
    at_that_rate = tuned.loss_from(name, first.step)
    if found > _allowing(max(alone, at_that_rate), 0.25):
        detail = f"the loss is {found:.3g}: {alone:.3g} alone, and {at_that_rate:.3g} at the reported rate"
        yield Finding("takes over worse weights", detail)
    if name in guarded.finishes and guarded.score(name) > _allowing(tuned.score(name), 0.5):
        detail = f"the loss is {guarded.score(name):.3g}, and {tuned.score(name):.3g} at the reported rate"
        yield Finding("ends worse than a tuned run", detail)


def _keeps_types(guarded: Outcome) -> bool:
    return not guarded.with_action("change_precision")


def rate_cuts_happened(plain: Outcome, guarded: Outcome) -> Iterator[Finding]:
    """At some step, every real optimizer was called with a lower rate than in the plain run."""
    cuts = _followed_by_training(guarded, "lower_lr")
    usual = {}
    latest = {}
    for call in plain.steps:  # a GradScaler leaves out other updates there than here
        latest[call.name] = call.rates or latest.get(call.name)
        if latest[call.name]:
            usual[call.name, call.step] = latest[call.name]
    comparable = [call for call in guarded.steps if call.rates and (call.name, call.step) in usual]

    def is_lower(call: Call) -> bool:
        rates = zip(call.rates, usual[call.name, call.step], strict=False)
        return all(rate <= 0.75 * usual_rate for rate, usual_rate in rates)

    later = [call for call in comparable if cuts and call.step > cuts[0]["step"]]
    if len(later) > 1 and not any(map(is_lower, comparable)):
        yield Finding("a rate cut did not happen", f"step {cuts[0]['step']}: {cuts[0]['message']}")


def _followed_by_training(guarded: Outcome, action: str) -> list[dict]:
    """A halt may come before the script could see the action's effect."""
    halted_at = {incident["run"]: incident["step"] for incident in guarded.with_action("halt")}
    return [
        incident
        for incident in guarded.with_action(action)
        if incident["step"] + 10 < halted_at.get(incident["run"], math.inf)
    ]


def repeats(first: Outcome, second: Outcome) -> Iterator[Finding]:
    """The same seed and fault give the same outcome."""
    if first.actions != second.actions:
        yield Finding("two runs differ", f"{first.actions} and then {second.actions}")
    else:
        yield from differences(first.values, second.values, "two runs differ")
