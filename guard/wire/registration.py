"""Rank 0's claim to a run's name."""

import time

import psutil

from guard.config import GuardConfig
from guard.errors import CoordinatorUnavailable
from guard.records import Overrides, Worker
from guard.runs.run_folder import RunRecord
from guard.wire import codec, limits
from guard.wire.client import Client
from guard.wire.messages import RegisterRequest, merge_incidents
from guard.wire.methods import REGISTER


class Registration:
    """Holds what a coordinator needs to know of the run, so that the claim can be made again."""

    def __init__(
        self, client: Client, worker: Worker, config: GuardConfig, record: RunRecord, folder: str | None
    ) -> None:
        self._folder = folder
        self._client = client
        self._worker = worker
        self._config_json = config.model_dump_json(exclude_defaults=True)
        self._record = record
        self.accepted = False

    def follow(self, overrides: Overrides) -> None:
        self._record = self._record.replace(overrides=overrides)

    def claim(self, deadline: float, *, training: bool) -> RunRecord:
        request = RegisterRequest(
            worker=self._worker,
            config_json=self._config_json,
            record=_to_fit(self._record),
            training=training,
            folder=self._folder,
        )
        reply = self._client.call_with_retries(REGISTER, request, deadline)
        contested = time.monotonic()
        while reply.record is None:
            if reply.holder and request.dead_job != reply.holder.job and self._is_dead(reply.holder):
                request = request.replace(dead_job=reply.holder.job)
            elif time.monotonic() >= deadline:
                raise CoordinatorUnavailable(f"an earlier job may still hold the name {self._worker.run!r}")
            else:
                time.sleep(0.1)
            request = request.replace(waited=time.monotonic() - contested)
            reply = self._client.call_with_retries(REGISTER, request, deadline)
        if not training:
            incidents = merge_incidents(reply.record.incidents, self._record.incidents)
            self._record = self._record.replace(overrides=reply.record.overrides, incidents=incidents)
        self.accepted = True
        return self._record

    def _is_dead(self, holder: Worker) -> bool:
        if holder.host != self._worker.host:
            return False
        try:
            return bool(psutil.Process(holder.pid).status() == psutil.STATUS_ZOMBIE)
        except (psutil.Error, ValueError) as error:
            return isinstance(error, psutil.NoSuchProcess)


def _to_fit(record: RunRecord) -> RunRecord:
    """Drop the oldest incidents while they make the request too large. The run folder keeps them."""
    while record.incidents and len(codec.encode(record)) > limits.REQUEST_BYTES // 2:
        record = record.replace(incidents=record.incidents[(len(record.incidents) + 1) // 2 :])
    return record
