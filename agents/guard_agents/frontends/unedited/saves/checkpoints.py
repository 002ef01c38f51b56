"""The script's own checkpoints: a restart must not undo a rollback, nor a fault cost the last sound one."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from guard.errors import GuardError
from guard.records import Incident, Kind
from guard.text.messages import compose
from guard_agents.checkpoints.disk_budget import DISK
from guard_agents.engine.assembly import LiveParts
from guard_agents.frontends.resumes import ledger
from guard_agents.frontends.resumes.check import ResumeCheck
from guard_agents.frontends.unedited import notices
from guard_agents.frontends.unedited.saves import file_events, records, reports
from guard_agents.frontends.unedited.saves.observer import SAVES, SaveObserver
from guard_agents.frontends.unedited.saves.records import Save
from guard_agents.frontends.unedited.saves.rollback_plan import RollbackPlan, is_whole, merged, plan_rollback
from guard_agents.frontends.unedited.saves.saver import Saver, watch_safetensors
from guard_agents.frontends.unedited.saves.shelf import Shelf
from guard_agents.frontends.unedited.saves.stand_ins import STAND_INS
from guard_agents.frontends.unedited.saves.stash import Stash
from guard_agents.frontends.unedited.saves.writes import Writes
from guard_agents.restore.outline import Outline
from guard_agents.restore.writers import writers

T = TypeVar("T")

_OWN_FOLDERS = ("checkpoints", "owners", ledger.FOLDER)
_watching: set[type] = set()
"""The writers that have hooked their libraries."""


class ScriptCheckpoints:
    """One rank may save alone, so only the methods that say so are collectives."""

    def __init__(self, parts: LiveParts, resumes: ResumeCheck, *, only_observes: bool) -> None:
        self._controls = parts.controls
        self._watched = parts.watched
        self._ranks = parts.ranks
        self._barrier = parts.barrier
        self._points = parts.points
        self._run = parts.folder
        self._resumes = resumes
        self._only_observes = only_observes
        self._ledger = ledger.Ledger(parts.folder)
        self._entry = f"files-of-rank-{parts.ranks.rank}"
        self._model = Outline(parts.watched)
        self._stash = Stash(parts.folder, parts.ranks.rank)
        self._writes = Writes(self._model)
        self._shelf = Shelf(self._stash, self._model, keeps_versions=not only_observes)
        self._observer = SaveObserver(self._writes, self._shelf, self._controls, self._barrier, resumes.mark)
        self._saver = Saver(
            self._observer, self._shelf, self._stash, parts.watched, self._warn, only_observes=only_observes
        )
        self._rolled_back_at = 0
        self._abandoned_steps: set[int] = set()
        """Of saves that were still being written at a rollback."""
        self._last_named: tuple[int, str] | None = None
        """The step of the latest rollback or halt, and what was then said of the checkpoint to use."""
        self._rise_provided_for: int | None = None
        self._rescues_earlier_files = False
        """The weights did not load, so what the script displaces first is its only good checkpoint."""

    def open(self, step: int) -> None:
        """Take over the saves up to this step that an earlier start has listed, and begin to listen."""
        with self._observer.exclusive():
            self._barrier.alone(SAVES, self._open, step)

    def before_update(self) -> None:
        """Call this before a step's first update, while the weights are still those that were saved."""
        file_events.listen(self._saver)
        self._writes.training_thread = threading.get_ident()
        if self._writes.has_news or self._shelf.has_changed or STAND_INS.has_any:
            with self._observer.exclusive():
                self._barrier.alone(SAVES, self._catch_up)
        self._resumes.note_schedule()

    def provide_for_a_restart(self) -> None:
        """If the script has saved in a rise, have the guard save from before it. Every rank calls this.

        It does so too if the rise's alarm is held, since the snapshot may be gone by the time it is raised.
        """
        onset = self._controls.high_since
        if onset is None or onset == self._rise_provided_for or self._only_observes:
            return
        has_saved = self._ranks.any(any(save.step > onset for save in list(self._shelf.saves)))
        if has_saved or self._controls.holds_an_alarm:
            self._rise_provided_for = onset
            self._points.save_from_before(onset)

    def save(self, value: Any, target: Any, write: Callable[[Any], None]) -> None:
        """`target` is what the script gave `torch.save`, and `write` saves `value` to such a thing."""
        self._saver.save_with_torch(value, target, write)

    def roll_back(self) -> None:
        """Set aside the saves since the fault's onset, and put back what they displaced. A collective."""
        controls = self._controls
        # The script went on from sound weights after the last rollback, so no later fault reaches further.
        onset = max(controls.onset, controls.floor, self._rolled_back_at)
        self._rolled_back_at = controls.index
        self._barrier.alone(SAVES, self._observer.wait_for_background_writes)
        self._alone(self._abandon, lambda step: step > onset and controls.may_be_spoilt(step))
        plan = plan_rollback(self._saves_of_all_ranks())
        places: dict[str, str] = {}
        for is_my_turn in (self._ranks.rank == 0, self._ranks.rank > 0):  # rank 0 moves whole folders first
            moved = self._alone(self._shelf.set_aside, plan) if is_my_turn else None
            for part in self._ranks.gather(moved or {}):
                places |= part
        self._alone(self._put_back, plan, places)

    def name_safe_save(self) -> Incident | None:
        """Add the checkpoint to resume from to the latest rollback or halt, and return that. A collective."""
        self._alone(self._catch_up)
        saves = self._saves_of_all_ranks()
        if not any(save.state_files for save in saves) and not self._abandoned_steps:
            return None
        sound = [save for save in saves if not save.is_abandoned and self._is_before_the_rise(save.step)]
        sentence = self._alone(reports.name_safe_save, sound, saves) if self._ranks.rank == 0 else None
        sentence = self._ranks.gather(sentence)[0]
        if sentence is None:
            return None
        self._last_named = (self._controls.index, sentence)
        notices.say(sentence[0].lower() + sentence[1:])
        return self._controls.name_checkpoint(sentence)

    def describe_newest(self) -> str:
        """Return a sentence on the checkpoint to use at the end, or an empty one. It reads no checkpoint."""
        return self._alone(self._describe_newest) or ""

    def _describe_newest(self) -> str:
        saves = self._shelf.saves
        sound = [save for save in saves if not save.is_abandoned]
        onset = self._controls.high_since
        if onset is not None:
            may_have_risen = partial(self._controls.may_have_risen, onset)
            sound = [save for save in sound if save.step <= onset or not may_have_risen(save.step)]
        if self._last_named is not None:
            named_at, sentence = self._last_named
            if all(save.step < named_at for save in saves):  # that sentence came of reading them back
                return sentence
        return reports.name_newest_save(sound, saves, is_before_a_rise=onset is not None)

    def keep_resumed_save(self, step: int, *, in_sight: bool) -> Path | None:
        """Copy the save of this step to where the script will not overwrite it, and return that place."""
        if self._only_observes:
            return None
        save = next((save for save in reversed(self._shelf.saves) if save.step == step), Save(step))
        files = [file for file in save.files if file.is_unchanged()]
        place = self._alone(partial(self._shelf.keep_as_last_good, in_sight=in_sight), save, files)
        self._rescues_earlier_files = in_sight and place is None  # a kill came before it was listed
        return place

    def close(self) -> None:
        self._alone(self._catch_up)
        self._observer.is_closed = True
        if self._controls.high_since is not None:
            self._alone(self._keep_those_before_rise, self._controls.high_since)
        self._stash.clear()

    def _alone(self, work: Callable[..., T], *arguments: Any) -> T | None:
        with self._observer.exclusive():
            return self._barrier.alone(SAVES, work, *arguments)

    def _open(self, step: int) -> None:
        for name in _OWN_FOLDERS if self._run.local_path else ():
            file_events.ignore(Path(self._run.url, name))
        DISK.state_bytes = self._model.trained_bytes
        listed: list[Save] = []
        with suppress(ValueError):
            listed = records.from_json(self._ledger.read(self._entry) or [])
        self._shelf.saves = [save for save in listed if step and save.step <= step]
        self._shelf.forget_missing()
        self._stash.adopt({file.now_at for save in self._shelf.saves for file in save.files if file.now_at})
        watch_safetensors()
        for writer in writers():
            if type(writer) not in _watching:
                _watching.add(type(writer))
                writer.watch(file_events.announce)
        file_events.listen(self._saver)

    def _catch_up(self) -> None:
        STAND_INS.take_back_lent()
        for save in self._observer.shelve_finished():
            self._note_new_save(save)
        if self._shelf.has_changed:
            self._shelf.has_changed = False
            if self._rescues_earlier_files:
                self._rescue_earlier_files()
            self._shelf.trim(self._controls.settled_before, self._controls.may_have_risen)
            with suppress(OSError, GuardError):  # the disk may be full, or the run have passed to another job
                self._ledger.write(self._entry, records.as_json(self._shelf.saves))

    def _rescue_earlier_files(self) -> None:
        for save in [save for save in self._shelf.saves if save.step == records.BEFORE_THE_RUN]:
            files = [file for file in save.files if file.is_stashed and file.now_at is not None]
            if save.state_files and (place := self._shelf.keep_as_last_good(save, files)) is not None:
                text = compose(
                    "the script did not load all of the weights in its earlier checkpoint",
                    action=f"kept that checkpoint as {place}",
                    advice="fix the script's loading code, and resume from that copy",
                )
                self._warn(text)
            self._shelf.forget_missing()

    def _note_new_save(self, save: Save) -> None:
        save.is_abandoned |= save.step in self._abandoned_steps
        if save.is_abandoned and not self._only_observes:
            self._give_up_alone()
            return
        size = sum(file.identity[0] for file in save.state_files if file.identity)
        DISK.state_bytes = max(DISK.state_bytes, size)
        self._points.note_scripts_save(save.step)
        if save.step == self._controls.index:
            self._resumes.mark()

    def _give_up_alone(self) -> None:
        """For a save that is not finite, or that was finished only after the rollback."""
        self._shelf.forget_missing()
        plan = plan_rollback(self._shelf.saves)
        self._put_back(plan, self._shelf.set_aside(plan))

    def _put_back(self, plan: RollbackPlan, places: dict[str, str]) -> None:
        """`places` are where all ranks have moved the abandoned files."""
        for name, place in places.items():
            STAND_INS.add(Path(name), Path(place), is_released=Path(name) in plan.back)
        self._shelf.put_back(plan)
        if (text := reports.describe_moves(plan, list(places.values()))) is not None:
            self._warn(text)

    def _abandon(self, is_spoilt: Callable[[int], bool]) -> None:
        self._catch_up()
        for save in self._shelf.saves:
            save.is_abandoned |= is_spoilt(save.step)
        steps = [save.step for save in self._shelf.saves] + [write.step for write in self._writes.unsorted()]
        self._abandoned_steps.update(filter(is_spoilt, steps))

    def _saves_of_all_ranks(self) -> list[Save]:
        self._alone(self._shelf.forget_missing)
        own = self._alone(records.as_json, self._shelf.saves)
        return merged([records.from_json(part or []) for part in self._ranks.gather(own)])

    def _is_before_the_rise(self, step: int) -> bool:
        onset = self._controls.rising_since
        if onset is None or self._rolled_back_at == self._controls.index:  # a rollback has judged them all
            return True
        return step <= onset or not self._controls.may_have_risen(onset, step)

    def _keep_those_before_rise(self, onset: int) -> None:
        """Leave the last save from before the rise, if the script has overwritten or removed it.

        The run may be healthy, so that save goes among the script's files only after a jump of the rate.
        """
        self._shelf.forget_missing()
        saves = self._shelf.saves
        risen = [
            save for save in saves if save.step > onset and self._controls.may_have_risen(onset, save.step)
        ]
        wanted = {records.series_of(file.path) for save in risen for file in save.state_files}
        for save in reversed([save for save in saves if save not in risen and is_whole(save)]):
            series = {records.series_of(file.path) for file in save.state_files}
            is_displaced = any(file.is_stashed for file in save.state_files)
            if is_displaced and series & wanted:
                files = [file for file in save.files if file.is_stashed and file.now_at is not None]
                is_suspect = self._controls.has_rate_jumped_near(onset)
                place = self._shelf.keep_as_last_good(save, files, in_sight=is_suspect)
                if place is not None:
                    text = compose(
                        "the script's last checkpoint was saved while the loss was unusually high",
                        action=f"its checkpoint from before the loss rose is kept as {place}",
                        advice="evaluate both, and use the earlier one if the last is worse",
                    )
                    self._warn(text)
            wanted -= series

    def _warn(self, text: str) -> None:
        self._controls.warn_alone(Kind.CHECKPOINT_DAMAGED, text, topic=text)
