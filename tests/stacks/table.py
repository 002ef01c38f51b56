"""Rewrites the table in docs/reference/libraries.md from the latest outcomes: python -m tests.stacks.table"""

import json
import sys

from tests.stacks.harness import ROOT, STACKS
from tests.stacks.test_stacks import CHECKS, KNOWN_FAILURES

PAGE = ROOT / "docs/reference/libraries.md"
BEGIN, END = "<!-- Made by tests/stacks/table.py -->\n", "<!-- End of the table -->\n"
HEADINGS = ("Library", "What runs", "Healthy", "NaN batch", "Rate jump", "Kill and resume")


def outcome_of(stack, check):
    path = stack.outputs / f"{check}.json"
    outcome = json.loads(path.read_text()) if path.exists() else {}
    if outcome.get("version") != stack.version:
        sys.exit(f"{stack.title} {stack.version} has no result for `{check}`: run `make test-stacks`")
    return outcome


def cell(stack, check):
    outcome = outcome_of(stack, check)
    losses = {name: f"{loss:.2f}" for name, loss in outcome["losses"].items()}
    verdict = "yes" if outcome["passed"] else "**no**"
    if check not in losses:
        return verdict
    if check == "rate":
        return f"{verdict}, {losses[check]} (unguarded {losses['plain_rate']})"
    return f"{verdict}, {losses[check]}"


def table():
    checks = [check.__name__ for check in CHECKS]
    rows, notes = [HEADINGS, ["---"] * len(HEADINGS)], []
    for stack in STACKS:
        rows.append([f"{stack.title} {stack.version}", stack.runs, *(cell(stack, check) for check in checks)])
        for check, heading in zip(checks, HEADINGS[-len(checks) :], strict=True):
            if not outcome_of(stack, check)["passed"]:
                reason = KNOWN_FAILURES.get((stack.folder, check), "The cause is not known.")
                notes.append(f"- **{stack.title}: {heading}.** {reason}\n")
    lines = [f"| {' | '.join(row)} |\n" for row in rows]
    return "".join([*lines, "\n", *notes] if notes else lines)


if __name__ == "__main__":
    before, _, rest = PAGE.read_text().partition(BEGIN)
    PAGE.write_text(f"{before}{BEGIN}\n{table()}\n{END}{rest.partition(END)[2]}")
