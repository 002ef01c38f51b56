"""Runs generated programs plain and guarded, and reports each harm. See docs/internals/generator.md."""

import argparse
import functools
import sys
import tempfile
from pathlib import Path

from tests.generator.program import Program
from tests.generator.runner import Form
from tests.generator.search import Search
from tests.generator.source import plain_source, ported_source
from tests.generator.trial import GUARDED


def seeds(text: str) -> list[int]:
    """Read a list such as `0:100,250`."""
    found = []
    for part in text.split(","):
        first, _, end = part.partition(":")
        found += range(int(first), int(end or int(first) + 1))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.generator", description=__doc__)
    parser.add_argument("choices", nargs="*", help="a program, as in 'model=conv fault=nan_input'")
    parser.add_argument("--seeds", type=seeds, default=[], help="such as 7, 0:100 or 3,20:30")
    parser.add_argument("--jobs", type=int, default=1, help="how many programs run at a time")
    parser.add_argument("--only", type=Form, choices=GUARDED, help="try one front end")
    parser.add_argument("--no-shrink", action="store_true")
    parser.add_argument("--keep", action="store_true", help="keep the runs of unharmed programs too")
    parser.add_argument("--show", action="store_true", help="print the source, and run nothing")
    arguments = parser.parse_args()

    programs = {f"seed-{seed}": Program.from_seed(seed) for seed in arguments.seeds}
    try:
        programs |= {f"line-{number}": Program.parse(line) for number, line in enumerate(arguments.choices)}
    except ValueError as error:
        parser.error(str(error))
    if not programs:
        parser.error("give --seeds or a line of choices")
    if arguments.show:
        write = ported_source if arguments.only is Form.WATCH else plain_source
        for label, program in programs.items():
            print(f"# {label}: {program}\n{write(program)}")
        return 0

    folder = Path(tempfile.mkdtemp(prefix="generator-"))
    forms = [arguments.only] if arguments.only else GUARDED
    with Search(folder, arguments.jobs, functools.partial(print, flush=True)) as search:
        harms = search.find(programs, forms, keeps_all=arguments.keep)
        print(f"{len({label for label, _ in harms})} of {len(programs)} programs show a harm", flush=True)
        groups = [] if arguments.no_shrink else search.group(harms)
    for group in sorted(groups, key=lambda group: -len(group.labels)):
        print(f"\n{group.harm}\n  programs: {' '.join(group.labels)}\n  runs: {group.folder}")
    if harms or arguments.keep:
        print(f"\nThe runs are in {folder}")
    else:
        folder.rmdir()
    return 1 if harms else 0


if __name__ == "__main__":
    sys.exit(main())
