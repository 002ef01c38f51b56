"""Puts one program to the oracles, and shrinks one that shows a harm."""

import shutil
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tests.generator import oracles
from tests.generator.oracles import Finding
from tests.generator.outcome import Outcome
from tests.generator.program import Program
from tests.generator.runner import Form, Runner

GUARDED = (Form.EXEC, Form.WATCH)
_HIGHEST_HEALTHY_LOSS = 20.0


class Harm(NamedTuple):
    """In the forms `plain` and `reference` it is the generator's own fault, and not the guard's."""

    program: Program
    form: Form
    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.form}: {self.kind} [{self.program}] {self.detail}"


def find_harms(program: Program, runner: Runner, folder: Path, forms: Sequence[Form] = GUARDED) -> list[Harm]:
    """Return the first harm of each form. The runs' sources, output and traces are left in `folder`."""
    return list(_Trial(program, runner, folder).harms(forms))


def find_unsoundness(program: Program, runner: Runner, folder: Path) -> list[Finding]:
    """Return what is wrong with the program itself or with its port. The guard has no part in this."""
    trial = _Trial(program, runner, folder)
    return [*trial.plain_faults(), *trial.port_faults()]


def shrink(harm: Harm, runner: Runner, folder: Path) -> Harm:
    """Drop options while the same kind of harm shows. `folder` ends with the runs of what is left."""
    forms = [Form.WATCH if harm.form is Form.REFERENCE else harm.form]

    def attempt(program: Program) -> Harm | None:
        draft = folder.with_suffix(".draft")
        for found in find_harms(program, runner, draft, forms):
            if (found.form, found.kind) == (harm.form, harm.kind):
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
                return found
        shutil.rmtree(draft)
        return None

    # Most options are beside the point, so they are first dropped several at a time.
    size = max(1, len(harm.program.picks) // 3)
    while size:
        choices = sorted(choice for choice, _ in harm.program.picks)
        for first in range(0, len(choices), size):
            harm = attempt(harm.program.without(*choices[first : first + size])) or harm
        size //= 2
    return harm


class _Trial:
    """Makes each run at most once, and only when an oracle needs it."""

    def __init__(self, program: Program, runner: Runner, folder: Path) -> None:
        self._program = program
        self._tags = program.tags
        self._runner = runner
        self._folder = folder
        self._restarts = "restarts" in self._tags

    def harms(self, forms: Sequence[Form]) -> Iterator[Harm]:
        if unsound := next(self.plain_faults(), None):
            yield Harm(self._program, Form.PLAIN, *unsound)
            return
        for form in forms:
            if form is Form.PLAIN or (finding := next(self._findings(form), None)) is None:
                continue
            if form is Form.WATCH and (unsound := next(self.port_faults(), None)):
                yield Harm(self._program, Form.REFERENCE, *unsound)
            else:
                yield Harm(self._program, form, *finding)

    def port_faults(self) -> Iterator[Finding]:
        reference = self._run(Form.REFERENCE)
        yield from oracles.ends_properly(reference)
        yield from oracles.same_run(self._plain, reference)

    @cached_property
    def _plain(self) -> Outcome:
        return self._run(Form.PLAIN)

    @cached_property
    def _healthy(self) -> Outcome:
        if "fault" not in self._tags:
            return self._plain
        return self._run(Form.HEALTHY)

    def _run(self, form: Form, **options) -> Outcome:
        return self._runner.run(self._program, form, self._folder, **options)

    def plain_faults(self) -> Iterator[Finding]:
        yield from oracles.ends_properly(self._plain)
        for name in self._healthy.finishes:
            if not self._healthy.score(name) < _HIGHEST_HEALTHY_LOSS:
                yield Finding("is not healthy", f"{name} ends at a loss of {self._healthy.score(name):.3g}")

    def _findings(self, form: Form) -> Iterator[Finding]:
        guarded = self._run(form, dies=self._restarts)
        # A port's resume is exact. A script's own is not, and so is compared with the same resume.
        plain = self._run(Form.PLAIN, dies=True) if self._restarts and form is Form.EXEC else self._plain
        has_resumed = self._restarts and form is Form.WATCH
        yield from oracles.ends_properly(guarded)
        if "mistake" not in self._tags:
            yield from oracles.names_no_mistake(guarded)
        if "fault" not in self._tags or "observes" in self._tags:
            yield from oracles.takes_no_action(guarded)
            yield from oracles.same_run(plain, guarded, has_resumed=has_resumed)
            return
        if "apart" in self._tags:
            yield from oracles.spares_other_trainings(plain, guarded, "job0")
        yield from oracles.skips_happened(guarded)
        yield from oracles.rollbacks_happened(guarded)
        yield from oracles.rate_cuts_happened(plain, guarded)
        yield from oracles.is_no_worse(plain, guarded, self._healthy)
        if guarded.take_overs:
            yield from self._take_over_findings(plain, guarded)
        if "bad_batch" in self._tags:
            yield from oracles.survives_bad_batches(guarded, self._healthy)
        elif not guarded.actions:
            yield from oracles.differences(plain.values, guarded.values, "values differ with no action")
        if form is Form.WATCH and {action for _, _, action in guarded.actions} == {"skip"}:
            yield from self._traces_of_skips(guarded, has_resumed)
        if "twice" in self._tags:
            yield from oracles.repeats(guarded, self._run(form))

    def _take_over_findings(self, plain: Outcome, guarded: Outcome) -> Iterator[Finding]:
        dies = self._restarts and not guarded.is_port
        tuned = self._run(Form.PLAIN, dies=dies, rate_factor=guarded.take_overs[0].rate_factor)
        if tuned.values == plain.values:  # the program's rate is not one that can be tuned
            return
        yield from oracles.take_over_pays(plain, tuned, guarded)
        if len(guarded.with_action("rollback")) == 1 and not guarded.with_action("skip"):
            yield from oracles.keeps_what_no_rate_changes(plain, tuned, guarded)

    def _traces_of_skips(self, guarded: Outcome, has_resumed: bool) -> Iterator[Finding]:
        skips: dict[str, list[int]] = {}
        for incident in guarded.with_action("skip"):
            skips.setdefault(incident["run"], []).append(incident["step"])
        reference = self._run(Form.REFERENCE, skips=skips)
        # If the last step is skipped, `.grad` is of a step that only one of the two has run.
        for finding in oracles.same_run(reference, guarded, has_resumed=has_resumed, ignored="/grad/"):
            yield Finding(f"after a skip, {finding.kind}", finding.detail)
