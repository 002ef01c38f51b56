"""Looks for a device that computes wrongly but finitely, by running a step twice."""

from collections import Counter

from guard.records import Kind
from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.control.client import CoordinatorClient
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.replayer import Replayer
from guard_agents.step.progress import Progress

_MISSES_TO_ACCUSE = 2


class Recompute:
    """Compares each rank with itself, since the all-reduce would hide whose result is wrong."""

    def __init__(
        self,
        every: int | None,
        replayer: Replayer,
        progress: Progress,
        coordinator: CoordinatorClient,
        ranks: Collectives,
    ) -> None:
        self._every = every
        self._replayer = replayer
        self._progress = progress
        self._coordinator = coordinator
        self._ranks = ranks
        self._misses: Counter[int] = Counter()
        self._last_clean: int | None = None
        """The last check before any rank missed."""

    @collective
    def before_step(self, batch: Batch) -> None:
        step = self._progress.index
        if not self._every or not step or step % self._every or not self._replayer.can_rehearse(batch):
            return
        first, second = self._replayer.rehearse(batch), self._replayer.rehearse(batch)
        hosts = self._ranks.gather(None if first == second else self._ranks.host)
        missed = {rank: host for rank, host in enumerate(hosts) if host is not None}
        self._misses.update(missed.keys())
        if not self._misses:
            self._last_clean = step
        elif 2 * len(self._misses) > self._ranks.size or self._last_clean is None:
            self._give_up(step)
        else:
            for rank, host in missed.items():
                if self._misses[rank] == _MISSES_TO_ACCUSE:
                    self._accuse(step, rank, host)

    def _give_up(self, step: int) -> None:
        """With no clean check, or no sound majority, the script's own randomness is as likely as a device."""
        self._every = None
        since = "" if self._last_clean is None else f", though they were equal at step {self._last_clean}"
        text = (
            f"two runs of the step from one state give different results{since}. Look for a random generator "
            "that is not passed to `guard.watch`, or a nondeterministic kernel. No more steps are recomputed"
        )
        self._coordinator.warn(Kind.NOT_REPEATABLE, step, text)

    def _accuse(self, step: int, rank: int, host: str) -> None:
        text = (
            f"rank {rank} has twice given different results for one step from one state, while the other "
            f"ranks repeat to the bit. Check the hardware of {host}. "
            f"The last clean check was at step {self._last_clean}: consider a rollback to there"
        )
        self._coordinator.warn(Kind.FAULTY_HOST, step, text, topic=f"rank {rank}", rank=rank, host=host)
