"""Rank 0's copy of what it reports, which makes a run's folder whole when the journal is elsewhere."""

import time
from contextlib import ExitStack
from pathlib import Path

from guard.config import GuardConfig
from guard.coordinator import stored
from guard.coordinator.journal import Database, Journal
from guard.coordinator.run import Run
from guard.policy.restarts import RestartBudget
from guard.records import CheckpointReport, Outcome, StepReport, Worker
from guard.runs.run_folder import DamagedFile, RunFolder, RunRecord
from guard.wire.messages import Decision

Report = StepReport | CheckpointReport | Decision | RunRecord | Outcome


class HistoryFile:
    """A journal of one run in memory, which continues the folder's history.sqlite and replaces it."""

    def __init__(self, folder: RunFolder, leader: Worker, config: GuardConfig) -> None:
        self._folder = folder
        path = f"{folder.url}/{stored.HISTORY_FILE}"
        try:
            self._db = stored.load_history_file(folder.read_file(stored.HISTORY_FILE), folder.name, path)
        except DamagedFile as damage:
            folder.set_aside(stored.HISTORY_FILE, damage)
            self._db = stored.load_history_file(None, folder.name, path)
        journal = Journal(Database(Path(stored.HISTORY_FILE), self._db, stored.Reader(self._db), ExitStack()))
        self._journal = journal
        budget = RestartBudget(limit=config.max_restarts)
        fresh = stored.RunHeader(leader=leader, config=config, budget=budget, started=time.time(), updated=0)
        key, header = journal.reader.find(folder.name, leader.run_id) or (journal.new_key(), fresh)
        self._run = Run(journal, key, header, 0.0, lambda run, incident: None)
        self._run.update(leader=leader, config=config, started=fresh.started, outcome=None)

    def add(self, reports: list[Report]) -> None:
        run = self._run
        for report in reports:
            if isinstance(report, CheckpointReport):
                run.note_checkpoint(report)
            elif isinstance(report, Decision):
                run.note_decision(report)
            elif isinstance(report, RunRecord):
                run.set_overrides(report.overrides)
                for incident in report.incidents:
                    run.record(incident)
            elif isinstance(report, Outcome):
                run.end(report)
        steps = [report for report in reports if isinstance(report, StepReport)]
        if steps:
            run.note_steps(steps)
        self._journal.commit()

    def save(self) -> None:
        self._folder.replace_file(stored.HISTORY_FILE, self._db.serialize())

    def close(self) -> None:
        self._db.close()
