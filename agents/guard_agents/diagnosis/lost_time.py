"""What faults have cost this process."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class LostTime:
    """The time in diagnoses and remedies, and the steps that rollbacks took back."""

    seconds: float = 0.0
    steps: int = 0

    @contextmanager
    def counting(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.seconds += time.monotonic() - started
