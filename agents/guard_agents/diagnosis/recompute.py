"""Looks for a device that computes wrongly but finitely, by running a step twice."""

import base64
import logging
from collections import Counter
from collections.abc import Callable

from guard.records import Evidence, Fault, Incident, Kind
from guard.system.gpu_health import with_gpu_health
from guard.text.messages import compose
from guard_agents.comm.collectives import Collectives
from guard_agents.control.client import CoordinatorClient
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.repeat_check import RepeatCheck
from guard_agents.diagnosis.replayer import Replayer
from guard_agents.diagnosis.rounding import RoundingTolerance
from guard_agents.failover.packing import Packer, unpack
from guard_agents.model.state_tree import placed_as_now
from guard_agents.model.watched import Watched
from guard_agents.parallel.topology import Topology
from guard_agents.step.progress import Progress

log = logging.getLogger("guard")

DEFAULT_EVERY = 1999
"""A prime, so that it seldom meets what a script does at round numbers."""
_FURTHER_RUNS = 8
_MISSES_TO_CONVICT = 2
_LARGEST_BATCH_BYTES = 2**28


class Recompute:
    """Compares each rank with itself, since the all-reduce would hide whose result is wrong.

    Unless the user has asked for it, only a step that changes nothing of the script's own is run again.
    """

    def __init__(
        self,
        every: int | None,
        check: RepeatCheck,
        replayer: Replayer,
        request_snapshot: Callable[[], None],
        on_fault: Callable[[Fault], None],
        progress: Progress,
        coordinator: CoordinatorClient,
        topology: Topology,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        self._every, self._is_asked_for = DEFAULT_EVERY if every is None else every, every is not None
        self._repeat_check = check
        self._replayer = replayer
        self._request_snapshot = request_snapshot
        self._on_fault = on_fault
        self._progress = progress
        self._coordinator = coordinator
        self._topology = topology
        self._watched = watched
        self._ranks = ranks
        self._tolerance = RoundingTolerance(watched.device)
        self._misses: Counter[int] = Counter()
        """For each rank, how many of its results were off by more than rounding explains."""
        self._last_clean: int | None = None
        """The last check before any rank missed."""

    def before_step(self, batch: Batch) -> None:
        step, every = self._progress.index, self._every
        if not every:
            return
        if not self._is_asked_for and (step + 1) % every == 0:
            self._repeat_check.request(step)
            self._request_snapshot()  # the way back, should a second run write to the weights
        elif step and step % every == 0 and self._replayer.can_rehearse(batch) and self._is_harmless():
            self._check(step, batch)

    def _is_harmless(self) -> bool:
        if self._is_asked_for or (self._replayer.may_repeat and self._replayer.has_way_back()):
            return True
        log.info(
            "step %d is not recomputed, as that could change the run: see `recompute_every`",
            self._progress.index,
        )
        return False

    def _check(self, step: int, batch: Batch) -> None:
        results = self._replayer.rehearse(batch.copy, 2)
        self._tolerance.note_sizes(results[0])
        if self._any_rank_misses(results):
            with self._tolerance.observing_precision():
                self._replayer.rehearse(batch.copy, 1)
        if not self._any_rank_misses(results):
            if not self._misses:
                self._last_clean = step
            return
        if self._last_clean is not None and self._ranks.size > 1:
            results += self._replayer.rehearse(batch.copy, _FURTHER_RUNS)
        reports = self._ranks.gather([self._tolerance.misses_among(results), self._ranks.host])
        counts, hosts = zip(*reports, strict=True)
        self._misses.update({rank: count for rank, count in enumerate(counts) if count})
        suspect = max(self._misses, key=self._misses.__getitem__)
        if self._last_clean is None or 2 * len(self._misses) > self._ranks.size:
            self._give_up(step)
        elif self._misses[suspect] >= _MISSES_TO_CONVICT:
            witness, repeats = self._on_another_rank(suspect, batch, hosts)
            if repeats:
                self._convict(step, suspect, hosts[suspect], witness)
            else:
                self._give_up(step)

    def _any_rank_misses(self, results: list[list[float]]) -> bool:
        return self._ranks.any(self._tolerance.misses_among(results) > 0)

    def _on_another_rank(self, suspect: int, batch: Batch, hosts: tuple[str, ...]) -> tuple[int | None, bool]:
        """A replica, if there is one, and whether it repeats on the suspect's batch."""
        offer = None
        if self._ranks.rank == suspect:
            places = self._topology.placements().values()
            replicas = (
                set.intersection(*(set(each.replicas) for each in places)) - {suspect} if places else ()
            )
            others = sorted(set(replicas) - set(self._misses), key=lambda rank: hosts[rank] == hosts[suspect])
            packed = Packer().pack(batch.pristine)
            if others and len(packed) <= _LARGEST_BATCH_BYTES and not self._topology.splits_gradients:
                offer = [others[0], base64.b64encode(packed).decode()]
        if not (offer := self._ranks.reduce(offer)):
            return None, True
        witness, argument = offer[0], batch.copy
        if is_witness := self._ranks.rank == witness:
            theirs = placed_as_now(unpack(base64.b64decode(offer[1]), batch.pristine), batch.pristine)
            argument = Batch(theirs, protect=True).copy
        results = self._replayer.rehearse(argument, 2 + _FURTHER_RUNS)
        return witness, not self._ranks.any(is_witness and self._tolerance.misses_among(results) > 0)

    def _give_up(self, step: int) -> None:
        """With no clean check, or no sound majority, the script's own randomness is as likely as a device."""
        self._every = 0
        since = "" if self._last_clean is None else f", though they agreed at step {self._last_clean}"
        is_a_few = 2 * len(self._misses) <= self._ranks.size
        where = f" on rank {', '.join(map(str, sorted(self._misses)[:8]))}" if is_a_few else ""
        text = compose(
            f"two runs of the same step differ by more than rounding error{where}{since}",
            action="no more steps are recomputed, so silent data corruption would go unnoticed",
            advice="look for a random generator (RNG) that is not passed to `guard.watch`",
        )
        if self._is_asked_for or since or where:
            self._coordinator.warn(Kind.NOT_REPEATABLE, step, text)
        elif self._ranks.rank == 0:
            log.info("step %d: %s", step, text)

    def _convict(self, step: int, rank: int, host: str, witness: int | None) -> None:
        assert self._last_clean is not None
        confirmed = "" if witness is None else f", as does rank {witness} on the same batch"
        evidence_text = (
            f"they differ by more than rounding error. The last check that passed was at step "
            f"{self._last_clean}. Most ranks get the same result twice{confirmed}"
        )
        text = compose(
            f"rank {rank} on {host} gives different results when it runs the same step again",
            evidence=self._ranks.reduce(with_gpu_health(evidence_text) if self._ranks.rank == rank else ""),
        )
        incident = Incident(step=step, kind=Kind.FAULTY_HOST, message=text, rank=rank, host=host)
        evidence = Evidence(onset=self._last_clean, cause="computes_wrongly")
        self._on_fault(Fault(incident=self._ranks.share(Incident, [incident])[0], evidence=evidence))
        self._misses.clear()
