"""Tells the user what a rollback did to the script's checkpoints, and which one to resume from."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from guard.text.messages import NO_SAFE_CHECKPOINT, SAFE_CHECKPOINT, compose
from guard_agents.frontends.unedited.saves.records import Save
from guard_agents.frontends.unedited.saves.rollback_plan import RollbackPlan, own_folder
from guard_agents.restore.writers import writer_named

_MOST_NAMED = 3
_MOST_READ_BACK = 2
_MOST_BYTES_READ_BACK = 2 << 30
"""Training waits for the reading."""


def describe_moves(plan: RollbackPlan, places: Sequence[str]) -> str | None:
    """`places` are where the abandoned files have gone."""
    spoilt = {**plan.aside, **plan.stuck}
    actions = []
    advice = "nothing, but do not resume from the files that were moved" if plan.aside else "nothing"
    if plan.aside:
        actions.append(f"moved to {_listed(places)}")
    if plan.back:
        actions.append(f"put back the earlier {_listed(plan.back)}, from {_steps(plan.back.values())}")
    if plan.stuck:
        actions.append(f"no earlier version of {_listed(plan.stuck)} is left to put back")
        advice = f"do not resume from {_listed(plan.stuck)} before the script's next save"
    if not actions:
        return None
    headline = "the script had replaced a good checkpoint after the fault began"
    if spoilt:
        headline = (
            f"the script saved {_listed(spoilt)} at {_steps(spoilt.values())}, after the fault began, "
            "so its weights may be damaged"
        )
    return compose(headline, action=actions, advice=advice)


def name_safe_save(sound: Sequence[Save], saves: Sequence[Save]) -> str:
    """Return a sentence on the newest of the `sound` saves that is in place and reads back whole."""
    in_place = [save for save in sound if save.state_files and _is_in_place(save)]
    damage = ""
    for save in reversed(in_place[-_MOST_READ_BACK:]):
        names = _listed(own_folder(save, saves) or _loose_names(save))
        if (problem := _problem_in_reading(save)) is None:
            saved = f"saved at step {save.step}" if save.step >= 0 else "from before this start"
            return f"The {SAFE_CHECKPOINT} {names}, {saved}.{damage}"
        damage += f" Do not resume from {names}: {problem.rstrip('.')}."
    return f"The {NO_SAFE_CHECKPOINT}.{damage}"


def name_newest_save(sound: Sequence[Save], saves: Sequence[Save], *, is_before_a_rise: bool) -> str:
    """Return a line on the newest of the `sound` saves that is in place, or an empty one."""
    in_place = [save for save in sound if save.state_files and save.step >= 0 and _is_in_place(save)]
    if not in_place:
        return ""
    save = in_place[-1]
    names = _listed(own_folder(save, saves) or _loose_names(save))
    which = "saved by the script before the loss rose" if is_before_a_rise else "saved by the script"
    return f"{names} (step {save.step}, {which})"


def _is_in_place(save: Save) -> bool:
    present = {file.path for file in save.files if file.is_in_place}
    return all(file.path in present for file in save.state_files)


def _loose_names(save: Save) -> list[Path]:
    """Return the files, or the folder of a checkpoint that has more parts than a reader would want listed."""
    files = sorted({file.now_at for file in save.state_files if file.now_at is not None})
    folders = sorted({file.parent for file in files})
    has_config = any(file.writer is None and file.path.parent in folders for file in save.files)
    is_overwritten = all(file.has_replaced for file in save.state_files)
    is_hidden = any(file.name.startswith(".") for file in files)
    has_parts = len(files) > _MOST_NAMED or is_hidden or (is_overwritten and len(files) > 1 and has_config)
    return folders if has_parts else files


def _problem_in_reading(save: Save) -> str | None:
    files = [file for file in save.state_files if file.is_unchanged()]
    sizes = [file.identity[0] for file in save.files if file.identity is not None]
    if not files or sum(sizes) > _MOST_BYTES_READ_BACK:
        return None
    largest = max(files, key=lambda file: file.identity or (0, 0))
    return writer_named(largest.writer or "").validate(str(largest.now_at))


def _listed(paths: Iterable[object]) -> str:
    names = sorted(set(map(str, paths)))
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _steps(steps: Iterable[int]) -> str:
    first, *later = sorted(set(steps))
    if first < 0 and not later:
        return "an earlier start"
    return f"steps {max(first, 0)} to {later[-1]}" if later else f"step {first}"
