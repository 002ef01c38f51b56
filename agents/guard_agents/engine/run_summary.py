"""The few lines with which a stretch of training ends."""

import logging
import shlex
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence

from guard.policy import live_rules, remedies
from guard.records import Action, CheckpointReport, CheckpointState, Incident, Kind, Outcome
from guard.runs.run_folder import RunFolder
from guard.text.display import duration, without_password
from guard.text.messages import counted, labelled, parse
from guard_agents.audits.replicas import LocalTraining
from guard_agents.diagnosis.lost_time import LostTime
from guard_agents.engine.withheld import WithheldRemedies
from guard_agents.step.progress import Progress

log = logging.getLogger("guard")

QUIET_SECONDS = 60.0
"""Training that is shorter than this, and has no incident, ends without a word."""
_SPOILT = "Do not use it: it holds NaN or inf."
_MOST_LISTED = 5
_LEAST_LOST_SECONDS = 1.0
_GO_WITH_THE_WEIGHTS = (Kind.ATTENTION_GROWTH, Kind.GRADIENT_SPIKE, Kind.DIVERGENCE, Kind.DAMAGE)
"""A rollback to before such a warning takes away what it was about."""
_NOT_ABOUT_THE_MODEL = (
    Kind.CHECKPOINT_DAMAGED,
    Kind.CHECKPOINT_FAILED,
    Kind.WORKER_LOST,
    Kind.HANG,
    Kind.STRAGGLER,
    Kind.PREEMPTED,
    Kind.RESIZED,
    Kind.COMMAND,
    Kind.NEW_START,
    Kind.SETTING_CHANGED,
    Kind.QUIET_STRETCH,
)


class RunSummary:
    """Rank 0 tells what is known of the model, what was changed since `begin`, and which checkpoint to use.

    It gives what was counted or timed, and no guess at what would have happened without the guard.
    """

    def __init__(
        self,
        folder: RunFolder,
        lost: LostTime,
        withheld: WithheldRemedies,
        local_training: LocalTraining,
        progress: Progress,
        rank: int,
        is_finite: Callable[[], bool],
    ) -> None:
        """`is_finite` looks at this rank's part of the model, and waits for no other rank."""
        self._is_finite = weakref.WeakMethod(is_finite)  # a summary outlives the model
        self._folder = folder
        self._lost = lost
        self._withheld = withheld
        self._local_training = local_training
        self._progress = progress
        self._rank = rank
        self._counts_before: dict[str, int] = {}
        self._began = time.time()
        self._first_step = 0
        self.scripts_checkpoint = ""
        """A sentence on the checkpoint to use, from a front end whose script saves its own."""
        self.loses_undone_steps = False
        """The script owns its loop, so the steps that a rollback undoes are not trained again."""
        self.high_since: int | None = None
        """The onset of a rise of the loss in which training ends, if no incident tells of it."""

    def begin(self, incidents: Sequence[Incident]) -> None:
        self._counts_before = {incident.id: incident.count for incident in incidents}
        self._began = time.time()
        self._first_step = self._progress.index
        self._lost.seconds = 0.0
        self._lost.steps = 0
        self.scripts_checkpoint = ""
        self.high_since = None

    def end(
        self,
        outcome: Outcome,
        incidents: Sequence[Incident],
        unprinted: set[str],
        checkpoints: Sequence[CheckpointReport],
    ) -> None:
        """Print the summary. `checkpoints` are the guard's own that can be resumed from, newest first."""
        known = self._counts_before
        new = [incident for incident in incidents if incident.id not in known]
        seconds = time.time() - self._began
        is_long = seconds >= QUIET_SECONDS and self._progress.index != self._first_step
        is_observed = self._withheld.is_observing
        printed = [incident for incident in new if incident.id not in unprinted]
        are_apart = self._local_training.differed_at is not None
        if (
            self._rank
            or outcome is Outcome.RESTARTING
            or not (printed or is_long or is_observed or are_apart)
        ):
            return
        quiet = [incident for incident in new if incident.id in unprinted]
        others = f", {len(quiet)} only on record" if quiet else ""
        others += f", and {len(known)} before this start" if known else ""
        step = self._progress.index
        if outcome is Outcome.HALTED:  # the state may have gone back to an earlier step since
            step = next((halt.step for halt in reversed(new) if Action.HALT in halt.actions), step)
        headline = (
            f"run {self._folder.name} {outcome} at step {step} after {duration(seconds)}, "
            f"with {_tally(printed)}{others}."
        )
        faults = [
            incident
            for incident in incidents
            if incident.kind not in _NOT_ABOUT_THE_MODEL and incident.id not in unprinted
        ]
        lost = self._lost.seconds
        lines = {
            "Model": self._describe_model(outcome, faults, quiet),
            "Changed": self._describe_changes(new),
            "Checkpoint": self._describe_checkpoints(checkpoints),
            "Time lost": f"{duration(lost)} on these faults." if lost >= _LEAST_LOST_SECONDS else "",
            "Report": self._report_command(),
        }
        log.warning("%s", labelled(headline, lines))

    def _describe_model(self, outcome: Outcome, faults: Sequence[Incident], quiet: Sequence[Incident]) -> str:
        if self._withheld.is_spoilt:
            return _SPOILT
        # A warning that an earlier start gave too is counted on that one.
        seen = [fault for fault in faults if fault.count != self._counts_before.get(fault.id)]
        sentences = []
        if outcome is Outcome.HALTED:
            is_finite = self._is_finite()
            is_spoilt = is_finite is not None and not is_finite()
            sentences.append(_SPOILT if is_spoilt else "Not fully trained: the run halted.")
            halts = [fault for fault in seen if Action.HALT in fault.actions]
            sentences += [parse(halt.message).lines.get("Next", "") for halt in halts[-1:]]
        elif outcome is Outcome.FAILED:
            sentences.append("It may not be fully trained: the script ended with an error.")
        if doubts := self._doubts(seen):
            sentences += ["Evaluate it before you use it, since the guard warned:", *doubts[:_MOST_LISTED]]
            if len(doubts) > _MOST_LISTED:
                sentences.append(f"- and {len(doubts) - _MOST_LISTED} more.")
        if (compared_at := self._local_training.differed_at) is not None:
            sentences += [
                f"The ranks still held different weights when last compared, at step {compared_at}.",
                "Unless the script averages them afterwards, look for a `no_sync` that was left on.",
            ]
        if self._is_cut_short():
            sentences.append("It may be undertrained: the last rollback undid more steps than followed it.")
        old_warnings = sum(not fault.actions for fault in faults) - sum(not fault.actions for fault in seen)
        if old_warnings:
            sentences.append(f"Read {counted(old_warnings, 'warning')} from before this start.")
        if not sentences:
            sentences.append("No known fault is left in it." if seen else "The guard found no fault in it.")
        if rises := [incident.step for incident in quiet if incident.kind is Kind.DIVERGENCE]:
            sentences.append(
                f"The loss rose before step {rises[-1]}, and the weights were not shown to be at fault. "
                "That may be noise, or a change in the data or the objective."
            )
        return "\n".join(filter(None, sentences))

    def _doubts(self, faults: Sequence[Incident]) -> list[str]:
        """Return a line for each thing that was warned of, and may still be in the model."""
        doubts = []
        for place, fault in enumerate(faults):
            is_warning = not fault.actions or fault.kind is Kind.GUARD_FAILURE
            if is_warning and not self._was_undone(fault, faults[place + 1 :]):
                doubts.append(f"- step {fault.step}: {parse(fault.message).headline}")
        if self.high_since is not None:
            doubts.append(f"- the loss has been high since step {self.high_since}.")
        overrides = self._progress.overrides
        starts = [remedy.seen_at for remedy in overrides.remedies if remedy.kind is Kind.NEW_START]
        if starts and live_rules.remedies_for_damage_at(starts[-1], overrides):
            doubts.append(
                f"- step {starts[-1]}: the script resumed from weights that were found to be damaged."
            )
        return doubts

    def _was_undone(self, warning: Incident, later: Sequence[Incident]) -> bool:
        seen_at = {fault.step for fault in later if Action.ROLLBACK in fault.actions}
        rollbacks = [remedy for remedy in self._progress.overrides.remedies if remedy.seen_at in seen_at]
        is_crossed = any(remedy.rolled_back and remedy.from_step < warning.step for remedy in rollbacks)
        return is_crossed and warning.kind in _GO_WITH_THE_WEIGHTS

    def _is_cut_short(self) -> bool:
        """Tell whether the script's own loop has ended before the model made up for a rollback."""
        rollbacks = [remedy for remedy in self._progress.overrides.remedies if remedy.rolled_back]
        if not (self.loses_undone_steps and rollbacks):
            return False
        last = rollbacks[-1]
        if self._progress.updates >= last.seen_at:  # it has gone on from the weights of a trial
            return False
        return self._progress.index - last.seen_at < last.seen_at - last.from_step

    def _describe_changes(self, incidents: Sequence[Incident]) -> str:
        changes = [
            remedy.describe(value) for remedy, value in remedies.in_force(self._progress.overrides.latest)
        ]
        actions = Counter(action for incident in incidents for action in incident.actions)
        # A stretch of dropped batches is among the settings above.
        skips = sum(Action.SKIP in each.actions and each.kind is not Kind.BAD_STRETCH for each in incidents)
        if skips:
            changes.append(f"{counted(skips, 'step')} skipped")
        if actions[Action.ROLLBACK]:
            changes.append(f"{counted(self._lost.steps, 'step')} rolled back")
        if actions[Action.RESET_OPTIMIZER]:
            changes.append("the optimizer's state reset")
        changed = f"{'; '.join(changes) or 'nothing in the training'}."
        changed = changed[0].upper() + changed[1:]
        if not self._withheld.is_observing:
            return changed
        withheld = _listed(self._withheld.remedies) or "changed nothing either"
        return f"{changed}\nThe guard only observed. In `repair` mode it would have {withheld}."

    def _describe_checkpoints(self, checkpoints: Sequence[CheckpointReport]) -> str:
        # A fault that was only observed has reached the script's later saves.
        has_kept_a_fault = self._withheld.is_spoilt or bool(self._withheld.remedies)
        if self.scripts_checkpoint and not has_kept_a_fault:
            return self.scripts_checkpoint
        if not checkpoints:
            return "The guard knows of no good one."
        newest = checkpoints[0]
        folder = without_password(self._folder.checkpoints_url)
        text = f"{folder}/{newest.name} (step {newest.step}, verified)"
        healthy = next((report for report in checkpoints if report.state is CheckpointState.HEALTHY), newest)
        if healthy is not newest:
            text += (
                f"\nThe newest that was followed by healthy training is {healthy.name} (step {healthy.step})."
            )
        return text

    def _report_command(self) -> str:
        name = self._folder.name
        dir = without_password(self._folder.url.removesuffix(f"/{name}")) or "/"
        return shlex.join(["guard", "report", "--name", name, "--dir", dir])


def _listed(items: Sequence[str]) -> str:
    more = f", and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return "; ".join(items[:_MOST_LISTED]) + more


def _what_was_done(incident: Incident) -> str:
    if incident.kind is Kind.COMMAND:  # it is filed under the nearest remedy, but a stop is no halt
        return "command"
    return " + ".join(incident.actions) or "warning"


def _tally(incidents: Sequence[Incident]) -> str:
    if not incidents:
        return "no incident"
    kinds = Counter(map(_what_was_done, incidents))
    parts = ", ".join(
        counted(count, kind) if kind in ("warning", "command", Action.SKIP) else f"{count} {kind}"
        for kind, count in kinds.most_common()
    )
    return f"{counted(len(incidents), 'incident')} ({parts})"
