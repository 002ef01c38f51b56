"""A launcher's connection to the coordinator: it hears of hangs, and asks whether to restart."""

import logging

from guard.config import GuardConfig
from guard.errors import GuardError
from guard.policy.restarts import RestartBudget, decide_restart
from guard.records import Incident, Kind, Outcome
from guard.wire.client import Client
from guard.wire.endpoint import Endpoint
from guard.wire.messages import LostWorker, SuperviseRequest
from guard.wire.methods import SUPERVISE

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_DECISION_SECONDS = 3.0


class Supervisor:
    """A launcher's client. No call raises, or waits long, because the coordinator is down or missing."""

    def __init__(
        self, address: str | Endpoint | None, job: str, *, max_restarts: int = GuardConfig().max_restarts
    ) -> None:
        """`max_restarts` holds until the job has registered a run, which brings its own config."""
        endpoint = Endpoint.from_environment(address) if isinstance(address, str) else address
        self._client = Client(endpoint) if endpoint else None
        self._job = job
        self._attempt = 0
        self._step = 0
        self._budget = RestartBudget(limit=max_restarts)
        self._faulty_hosts: tuple[str, ...] = ()
        self._verdicts: dict[int, Incident] = {}
        self._unsent: tuple[LostWorker, ...] = ()
        self._incidents: tuple[Incident, ...] = ()
        self._run: tuple[str, str] | None = None

    def poll(self, attempt: int) -> Incident | None:
        """Return the incident that ends this attempt, once a rank of it is found hung or silent."""
        self._exchange(SuperviseRequest(job=self._job, attempt=attempt), _POLL_SECONDS)
        return self._verdicts.get(attempt)

    def worker_lost(self, attempt: int, rank: int | None, host: str | None, reason: str) -> Incident:
        """Return the verdict on a restart. An attempt has one, however many of its workers are lost."""
        if attempt in self._verdicts:
            return self._verdicts[attempt]
        who = "A worker" if rank is None else f"Rank {rank}"
        message = f"{who}{f' on {host}' if host else ''} was lost: {reason}"
        incident = Incident(step=self._step, kind=Kind.WORKER_LOST, message=message, rank=rank, host=host)
        losses = (LostWorker(attempt=attempt, incident=incident),)
        self._exchange(SuperviseRequest(job=self._job, attempt=attempt, losses=losses), _DECISION_SECONDS)
        if attempt not in self._verdicts:
            self._verdicts[attempt], self._budget = decide_restart(incident, self._budget)
            self._unsent += (LostWorker(attempt=attempt, incident=self._verdicts[attempt]),)
        return self._verdicts[attempt]

    def record(self, incident: Incident) -> None:
        """Journal an incident of the launcher's own."""
        self._incidents += (incident,)
        self.poll(self._attempt)

    def run(self) -> tuple[str, str] | None:
        """Return the `name` and the `dir` of the job's run, as of the last answer."""
        return self._run

    def hosts_to_avoid(self) -> list[str]:
        """Return the faulty hosts, as of the last answer."""
        return list(self._faulty_hosts)

    def close(self, outcome: Outcome) -> None:
        self._exchange(SuperviseRequest(job=self._job, attempt=self._attempt, outcome=outcome), _POLL_SECONDS)
        if self._client:
            self._client.close()

    def _exchange(self, request: SuperviseRequest, timeout: float) -> None:
        self._attempt = request.attempt
        if self._client is None:
            return
        request = request.replace(losses=self._unsent + request.losses, incidents=self._incidents)
        try:
            reply = self._client.call(SUPERVISE, request, timeout)
        except GuardError as error:
            log.debug("supervising without the coordinator: %s", error)
            return
        if reply.registered:
            self._unsent = ()
            self._incidents = ()
            if reply.folder:
                self._run = reply.name, reply.folder.removesuffix(f"/{reply.name}")
            self._step = reply.step
            self._faulty_hosts = reply.faulty_hosts
            self._budget = reply.budget or self._budget
            if reply.verdict:
                self._verdicts.setdefault(request.attempt, reply.verdict)
