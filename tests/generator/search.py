"""Tries many programs side by side, and reduces their harms to a few small ones."""

import queue
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tests.generator.program import Program
from tests.generator.runner import Form, Runner
from tests.generator.trial import Harm, find_harms, shrink


@dataclass
class Group:
    """A shrunk harm, and the programs that show the same kind and have all of its options."""

    harm: Harm
    folder: Path
    labels: list[str]

    def explains(self, harm: Harm) -> bool:
        is_alike = (harm.form, harm.kind) == (self.harm.form, self.harm.kind)
        return is_alike and self.harm.program.picks <= harm.program.picks


class Search:
    """Keeps the runs of each harmed program in a folder under `folder`. Use it in a `with` statement."""

    def __init__(self, folder: Path, jobs: int, say: Callable[[str], object]) -> None:
        self._folder = folder
        self._say = say
        self._stack = ExitStack()
        self._idle: queue.SimpleQueue[Runner] = queue.SimpleQueue()
        for _ in range(jobs):
            self._idle.put(self._stack.enter_context(Runner()))
        self._threads = ThreadPoolExecutor(jobs)
        self._stack.callback(self._threads.shutdown, cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def find(
        self, programs: Mapping[str, Program], forms: Sequence[Form], *, keeps_all: bool
    ) -> list[tuple[str, Harm]]:
        """Return each harm with its program's label."""

        def examine(label: str) -> list[tuple[str, Harm]]:
            folder = self._folder / label
            with self._runner() as runner:
                harms = find_harms(programs[label], runner, folder, forms)
            for harm in harms:
                self._say(f"{label} {harm}")
            if not (harms or keeps_all):
                shutil.rmtree(folder)
            return [(label, harm) for harm in harms]

        return [found for harms in self._threads.map(examine, programs) for found in harms]

    def group(self, harms: Sequence[tuple[str, Harm]]) -> list[Group]:
        """Shrink only the harms that no group explains yet, the smallest first."""
        groups: list[Group] = []

        def joins_group(label: str, harm: Harm) -> bool:
            group = next((group for group in groups if group.explains(harm)), None)
            if group is not None:
                group.labels.append(label)
            return group is not None

        def place(found: tuple[str, Harm]) -> None:
            label, harm = found
            if joins_group(label, harm):
                return
            folder = self._folder / f"{label}-{harm.form}-shrunk"
            with self._runner() as runner:
                harm = shrink(harm, runner, folder)
            if not joins_group(label, harm):
                groups.append(Group(harm, folder if folder.exists() else self._folder / label, [label]))
                self._say(f"{label} shrinks to {harm}")

        list(self._threads.map(place, sorted(harms, key=lambda found: len(found[1].program.picks))))
        return groups

    @contextmanager
    def _runner(self) -> Iterator[Runner]:
        runner = self._idle.get()
        try:
            yield runner
        finally:
            self._idle.put(runner)
