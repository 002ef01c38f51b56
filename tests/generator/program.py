"""A program is one option for each choice. It is drawn from a seed, or read from a line of text."""

import random
from dataclasses import dataclass

from tests.generator.choices import CHOICES
from tests.generator.option import Option


@dataclass(frozen=True)
class Program:
    """Holds the pairs of choice and option that are not the default, which is each choice's first."""

    picks: frozenset[tuple[str, str]] = frozenset()

    @classmethod
    def from_seed(cls, seed: int) -> "Program":
        """Each choice has a generator of its own, so that a new one leaves the others' draws as they are."""
        draws = []
        for choice, options in CHOICES.items():
            generator = random.Random(f"{seed} {choice}")
            precedence = generator.random()
            weights = [option.weight for option in options.values()]
            (name,) = generator.choices(list(options), weights)
            if name != next(iter(options)):
                draws.append((precedence, choice, name))
        program = cls()
        for _, choice, name in sorted(draws):
            wider = cls(program.picks | {(choice, name)})
            if not wider.conflicts:
                program = wider
        return program

    @classmethod
    def parse(cls, line: str) -> "Program":
        """Read a line such as `model=conv fault=nan_input`. Raises ValueError if it is no program."""
        picks = {}
        for pick in line.split():
            choice, _, name = pick.partition("=")
            if name not in CHOICES.get(choice, ()):
                raise ValueError(f"{pick} is not in tests/generator/choices.py")
            picks[choice] = name
        program = cls(frozenset(picks.items()))
        if program.conflicts:
            raise ValueError(f"these options exclude each other, through {sorted(program.conflicts)}")
        return program

    @property
    def options(self) -> list[Option]:
        picks = dict(self.picks)
        return [options[picks[choice]] for choice, options in CHOICES.items() if choice in picks]

    @property
    def tags(self) -> frozenset[str]:
        return frozenset(tag for option in self.options for tag in option.tags)

    @property
    def conflicts(self) -> frozenset[str]:
        return self.tags & {tag for option in self.options for tag in option.excludes}

    def without(self, *choices: str) -> "Program":
        return Program(frozenset(pick for pick in self.picks if pick[0] not in choices))

    def __str__(self) -> str:
        picks = dict(self.picks)
        return " ".join(f"{choice}={picks[choice]}" for choice in CHOICES if choice in picks)
