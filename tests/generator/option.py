"""What one answer to a choice adds to a program."""

from collections.abc import Mapping
from textwrap import dedent


class Option:
    """Source text for the slots of the templates in `source.py`, and what the oracles must know about it.

    Each further keyword names a slot, and its text is appended to what other options put there. An upper-case
    keyword sets one of the program's constants. `words` replace the defaults of the templates' `$words`.
    """

    def __init__(
        self,
        *,
        weight: float = 1.0,
        tags: str = "",
        excludes: str = "",
        watch: str = "",
        compare: str = "",
        words: Mapping[str, str] | None = None,
        **parts: object,
    ) -> None:
        self.weight = weight
        """How often it is drawn, beside the other options of its choice."""
        self.tags = frozenset(tags.split())
        self.excludes = frozenset(excludes.split())
        """It is never in one program with an option that has one of these tags."""
        self.watch = watch.split()
        """The variables that a port hands to `guard.watch`. They are compared too."""
        self.compare = compare.split()
        """Further variables that must end as in the plain run."""
        self.words = {name: dedent(text).strip() for name, text in (words or {}).items()}
        self.constants = {name: value for name, value in parts.items() if name.isupper()}
        self.slots = {name: dedent(str(text)).strip() for name, text in parts.items() if not name.isupper()}
