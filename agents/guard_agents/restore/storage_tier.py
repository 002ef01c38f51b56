"""The run's side of durable checkpoints: when one is written, and when it is healthy or rejected."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from guard.config.schema import CheckpointConfig
from guard.errors import CheckpointError
from guard.records import CheckpointReport, CheckpointState, Incident, Kind, Overrides
from guard.runs import reproductions
from guard.runs.run_folder import RunFolder
from guard.text.messages import compose
from guard_agents.checkpoints.disk_budget import DISK, OwnFile, Worth
from guard_agents.checkpoints.stage_ends import mark_of, stage_end_at
from guard_agents.checkpoints.store import CheckpointStore, CheckpointUnreachable
from guard_agents.comm.collectives import Collectives
from guard_agents.control.client import CoordinatorClient
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.model.state_tree import Tree
from guard_agents.restore.tier import RestorePoint, Tier

_USABLE = (CheckpointState.WRITTEN, CheckpointState.VERIFIED, CheckpointState.HEALTHY)
_ABANDONED = "a rollback went to before it"
_CALLED_OFF = "the job needs the memory of its snapshot"
_MOST_VALIDATIONS = 1000
_UNSAVED = -1
"""As `last_step`: equal to no step, so that a run which ends now saves again."""
_CHECK_STORAGE = "check the storage under the run's folder: its free space, permissions and connection"
_IF_IT_RECURS = "if this happens again, have the storage checked"


class StorageTier(Tier):
    """The run's checkpoints. Rank 0 keeps the books, and tells the others when they need to know."""

    def __init__(
        self,
        folder: RunFolder,
        config: CheckpointConfig,
        ranks: Collectives,
        coordinator: CoordinatorClient,
        heartbeat: Heartbeat,
        on_checkpoint: Callable[[bool], None],
    ) -> None:
        """`on_checkpoint` hears of each whole one, and whether the run ends with it."""
        self._on_checkpoint = on_checkpoint
        self.on_close: Callable[[], None] = lambda: None
        """Called when the run is let go of, once no save is in flight."""
        self._folder = folder
        self.run_url = folder.url
        self._config = config
        self._ranks = ranks
        self._coordinator = coordinator
        self._heartbeat = heartbeat
        self._group = ranks.new_gloo_group()
        self._saving: Future[CheckpointReport] | None = None
        self._saving_step = self.saved_step = 0
        self._is_last = False
        self._validations: list[tuple[int, bool]] = []
        self.last_step: int | None = None
        self._counted_from, self._last_time = 0, time.monotonic()

    def open(self) -> None:
        url = self._folder.checkpoints_url
        self._store = CheckpointStore(
            url,
            keep=self._config.keep,
            group=self._group,
            on_report=self._coordinator.report,
            all_reduce=self._ranks.sum,
            on_wait=self._heartbeat.progress,
            fence=self._folder.fence,
        )
        DISK.add(self)
        problem = None
        try:
            for report in self._store.list() if self._ranks.rank == 0 else ():
                self._coordinator.report(report)
        except CheckpointUnreachable as error:
            problem = str(error)
        if problem := self._ranks.gather(problem)[0]:  # starting afresh would bury the run that is there
            raise CheckpointUnreachable(f"cannot list the checkpoints in {url}: {problem}")

    def close(self) -> None:
        try:
            self._store.close()
            self._warn_of_lost()
        finally:
            self.on_close()

    def own_files(self) -> list[OwnFile]:
        """Return the run's reproductions, which give way on a full disk. The store lists the checkpoints."""
        root = self._folder.local_path
        if root is None:
            return []
        description = f"reproductions of failed steps from {root}"
        return [
            OwnFile(
                root / file.name, Worth.SURPLUS, description, partial(self._folder.remove_file, file.name)
            )
            for file in reproductions.list_files(self._folder)
        ]

    def _warn_of_lost(self) -> None:
        """Record, on rank 0 alone, that a checkpoint which retention would never delete has given way."""
        for report in self._store.take_lost():
            text = compose(
                f"checkpoint {report.name} was removed, since the script needs the room on the disk",
                advice="free some disk space, or put the run's folder on another disk",
            )
            incident = Incident(step=report.step, kind=Kind.CHECKPOINT_FAILED, message=text)
            self._coordinator.note(incident, topic=f"gave way {report.name}")

    def points(self, overrides: Overrides) -> list[RestorePoint]:
        return [RestorePoint(report.step, report.name) for report in self._usable(overrides)]

    def newest_healthy(self, overrides: Overrides) -> int | None:
        usable = self._usable(overrides)
        return next((report.step for report in usable if report.state is CheckpointState.HEALTHY), None)

    def _usable(self, overrides: Overrides) -> list[CheckpointReport]:
        """Newest first, the same on every rank. None is deleted before the next `start` or `review`."""
        self.make_way()
        return self._ranks.share(CheckpointReport, _newest_first(self._store.pin(), overrides))

    def known_usable(self, overrides: Overrides) -> list[CheckpointReport]:
        """Return the usable checkpoints that this rank knows of, newest first. It waits for nothing."""
        return _newest_first(self._store.reports(), overrides)

    def warn_of_unreadable(self) -> None:
        """The store lists a checkpoint with a damaged manifest as rejected, though no incident says so."""
        told = " ".join(incident.message for incident in self._coordinator.incidents)
        unreadable = [
            report
            for report in self._store.pin()
            if report.state is CheckpointState.REJECTED
            and not report.reason.startswith(_ABANDONED)
            and report.name not in told
        ]
        for report in self._ranks.share(CheckpointReport, unreadable):
            self._warn_of_damage(RestorePoint(report.step, report.name), report.reason)

    def keep_as_stage_end(self, stage: int, step: int) -> None:
        """Exempt the newest checkpoint of this step from retention."""
        saved = [report for report in self._store.pin() if report.step == step and report.state in _USABLE]
        if saved and not saved[-1].reason:  # a stage with no step would take over the mark of the one before
            self._store.mark(saved[-1].name, saved[-1].state, mark_of(stage))

    def stage_end(self, stage: int, step: int) -> RestorePoint | None:
        """Return the checkpoint in which that stage ended, the same on every rank."""
        reports = self._ranks.share(CheckpointReport, self._store.pin())
        report = stage_end_at(reports, stage, step)
        return None if report is None else RestorePoint(report.step, report.name)

    @property
    def is_asked_for(self) -> bool:
        """Whether the user's config says how often to write a checkpoint."""
        return self._config.every is not None or "minutes" in self._config.model_fields_set

    def is_due(self, step: int) -> bool:
        every = self._config.every
        return self.last_step is None or (every is not None and step // every > self._counted_from // every)

    @property
    def time_is_up(self) -> bool:
        if self._config.every is not None or (self.is_saving and not self._store.is_stalled):
            return False
        return time.monotonic() - self._last_time > 60 * self._config.minutes

    @property
    def is_stalled(self) -> bool:
        return self._store.is_stalled

    @property
    def is_saving(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def make_way(self) -> bool:
        """Waits for the save in flight while it makes progress; False if storage is stalled."""
        return self._store.wait_for_save()

    def start(
        self,
        tree: Tree,
        step: int,
        revision: int,
        exempt: set[str],
        frozen: set[str],
        *,
        final: bool,
        worth: Worth,
    ) -> None:
        """`final`: the run ends here, so `guard.load` of its folder is to give this state."""
        self._is_last = final
        final = final and not _is_in_doubt(step, self._validations)
        self._saving = self._store.save(
            tree,
            step=step,
            revision=revision,
            may_be_non_finite=sorted(exempt),
            frozen=sorted(frozen),
            final=final,
            worth=worth,
        )
        self._saving_step = step
        self.count_from(step)

    def call_off(self) -> None:
        """From any thread: end the save in flight. Another is due once it has been collected."""
        self._store.call_off_save(_CALLED_OFF)

    def end_with_last_save(self) -> None:
        """The run ends at a step that is saved already."""
        self._on_checkpoint(True)

    def start_afresh(self) -> None:
        """No checkpoint so far can be restored, so the next is due at once."""
        self.last_step = None

    def resume_at(self, step: int, *, is_saved: bool) -> None:
        """A state that came from memory is saved at once, or frequent restarts would put off every save."""
        self._heartbeat.safe_step = step
        if is_saved:
            self.saved_step = step
            self.count_from(step)

    def count_as_safe(self, step: int) -> None:
        """A crash would lose no step before this one, as the script has a checkpoint of its own."""
        self._heartbeat.safe_step = max(self._heartbeat.safe_step, step)

    def on_restore(self, step: int) -> None:
        self._heartbeat.safe_step = self.saved_step = min(self.saved_step, step)

    def count_from(self, step: int) -> None:
        """The next checkpoint is counted from here."""
        self.last_step, self._counted_from, self._last_time = step, step, time.monotonic()

    def leave_out(self, step: int) -> None:
        """For a checkpoint that is due while storage is stalled."""
        self.count_from(step)
        self.last_step = _UNSAVED
        text = compose(
            f"the checkpoint of step {step} was not written, as the storage has stopped answering",
            action="training goes on without checkpoints until it answers again",
            advice=_CHECK_STORAGE,
        )
        self._coordinator.warn(Kind.CHECKPOINT_FAILED, step, text, topic="stalled")

    def collect(self, *, abandon: bool = False) -> bool:
        """End the save in flight, and warn if it failed. Returns whether it was verified."""
        saving, self._saving = self._saving, None
        if saving is None:
            return False
        self._store.finish_save(abandon=abandon)
        try:
            report = saving.result()
        except CheckpointError as error:
            if _CALLED_OFF in str(error):  # the ranks pass on an error's text, and not its class
                self.last_step = None
                return False
            problem = f"could not be written, and the older ones are kept: {error}"
        else:
            if report.state is not CheckpointState.REJECTED:
                self._coordinator.retry_writes()  # if storage was out of reach, it is back
                self._warn_of_frozen_damage(self._saving_step, "written anew")
                self.saved_step = self._saving_step
                self._heartbeat.safe_step = max(self._heartbeat.safe_step, self.saved_step)
                self._on_checkpoint(self._is_last)
                return True
            problem = f"({report.name}) was rejected: {report.reason}"
        step = self._saving_step
        self.last_step = _UNSAVED if self.last_step == step else self.last_step
        text = compose(f"the checkpoint of step {step} {problem}", advice=_CHECK_STORAGE)
        if self._is_last:  # with a topic of its own, so that it is not merely counted on an earlier warning
            text = compose(text, checkpoint=self._describe_unsaved(step))
            self._coordinator.warn(Kind.CHECKPOINT_FAILED, step, text, topic=f"last at {step}")
        else:
            self._coordinator.warn(Kind.CHECKPOINT_FAILED, step, text)
        return False

    def _describe_unsaved(self, step: int) -> str:
        reports = self._store.reports()
        saved = [report.step for report in reports if report.state in _USABLE and report.step <= step]
        if not saved:
            return "The run has no checkpoint"
        return f"The newest checkpoint is of step {max(saved)}. Steps not saved: {step - max(saved)}"

    def read(self, point: RestorePoint, like: Callable[[], Tree]) -> Tree | None:
        try:
            tree: Tree = self._store.read(point.name, like())
        except CheckpointUnreachable:
            raise
        except CheckpointError as error:
            self._store.mark(point.name, CheckpointState.REJECTED, str(error))
            self._warn_of_damage(point, str(error))
            return None
        self._warn_of_frozen_damage(point.step, "taken from the model, which holds the same bits")
        return tree

    def _warn_of_frozen_damage(self, step: int, remedy: str) -> None:
        if damage := self._store.take_frozen_damage():
            text = compose(
                "frozen weights that the checkpoints share were damaged",
                evidence=damage,
                action=f"they were {remedy}",
                advice=_IF_IT_RECURS,
            )
            self._coordinator.warn(Kind.CHECKPOINT_DAMAGED, step, text, topic=f"{remedy} {damage}")

    def _warn_of_damage(self, point: RestorePoint, reason: str) -> None:
        text = compose(
            f"checkpoint {point.name} is damaged",
            evidence=reason,
            action="it is ignored, and an older one is used if there is one",
            advice=_IF_IT_RECURS,
        )
        self._coordinator.warn(Kind.CHECKPOINT_DAMAGED, point.step, text, topic=point.name)

    def review(self, overrides: Overrides, settled_before: int) -> None:
        """Reject what a rollback abandoned, and call healthy what training has stayed well after."""
        validations = self._validations  # as they are now: the store may call back after the save in flight

        def reviewed(report: CheckpointReport) -> CheckpointReport:
            if report.state in _USABLE and overrides.abandons(report.step, report.revision):
                reason = "; ".join(filter(None, (_ABANDONED, report.reason)))  # it may end a stage
                return report.replace(state=CheckpointState.REJECTED, reason=reason)
            if (
                report.state is CheckpointState.VERIFIED
                and report.step <= settled_before
                and not _is_in_doubt(report.step, validations)
            ):
                return report.replace(state=CheckpointState.HEALTHY)
            return report

        self._store.review(reviewed)
        self._warn_of_lost()

    def note_validation(self, step: int, passed: bool) -> None:
        """A failed one casts doubt on all checkpoints since the last good one. They still serve a resume."""
        self._validations = [each for each in self._validations[-_MOST_VALIDATIONS:] if each[0] < step]
        self._validations.append((step, passed))


def _is_in_doubt(step: int, validations: list[tuple[int, bool]]) -> bool:
    """Going by the first validation of that state or a later one, or else by the latest."""
    later = (passed for validated, passed in validations if validated >= step)
    return bool(validations) and not next(later, validations[-1][1])


def _newest_first(reports: list[CheckpointReport], overrides: Overrides) -> list[CheckpointReport]:
    """Return those of the checkpoints that can be resumed from."""
    usable = [
        report
        for report in reports
        if report.state in _USABLE and not overrides.abandons(report.step, report.revision)
    ]
    return sorted(usable, key=lambda report: (report.step, report.time), reverse=True)
