"""Builds one worker's guard from the bottom layer up. No other code knows all the parts."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from guard import policy
from guard.assignment import Assignment
from guard.config import ConfigSource, load_config
from guard.errors import ConfigError
from guard.gpu_health import watch_gpus
from guard.run_folder import RunFolder
from guard_agents.audits.auditor import Auditor
from guard_agents.audits.replicas import ReplicaCheck
from guard_agents.audits.state import StateAudit
from guard_agents.audits.unwatched import UnwatchedCopies
from guard_agents.comm.barrier import Barrier, Part
from guard_agents.comm.collectives import Collectives
from guard_agents.comm.devices import join_process_group
from guard_agents.control.client import CoordinatorClient
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.diagnosis.diagnosis import Diagnosis, DiagnosisByReplay
from guard_agents.diagnosis.examiner import HeldAlarm
from guard_agents.diagnosis.experiments import Experiments
from guard_agents.diagnosis.live import LiveDiagnosis
from guard_agents.diagnosis.live_examiner import LiveExaminer
from guard_agents.diagnosis.lost_time import LostTime
from guard_agents.diagnosis.recompute import Recompute
from guard_agents.diagnosis.repeat_check import RepeatCheck
from guard_agents.diagnosis.replayer import Replayer, Rerun
from guard_agents.diagnosis.replaying_examiner import ReplayingExaminer
from guard_agents.diagnosis.repro import ReproWriter
from guard_agents.diagnosis.repro_files import ReproFiles
from guard_agents.diagnosis.reproducer import Reproducer
from guard_agents.diagnosis.saved_step import SavedStep
from guard_agents.engine.between_steps import BetweenSteps
from guard_agents.engine.claim import Claim
from guard_agents.engine.commit import Committer
from guard_agents.engine.controls import Controls
from guard_agents.engine.fallback import Fallback
from guard_agents.engine.faults import FaultHandler
from guard_agents.engine.naming import run_folder
from guard_agents.engine.repro_start import ReproStart
from guard_agents.engine.resume import Resumer, SavedRun
from guard_agents.engine.run_summary import RunSummary
from guard_agents.engine.session import Session
from guard_agents.engine.signals import SignalRelay
from guard_agents.engine.supervisor import Supervisor
from guard_agents.failover.failover import Failover
from guard_agents.failover.sources import Sources
from guard_agents.failover.state_parts import StateParts
from guard_agents.model.extra_state import ExtraState
from guard_agents.model.hyperparameters import Hyperparameters
from guard_agents.model.state_tree import placed_as_now
from guard_agents.model.watched import Watched
from guard_agents.parallel.topology import Topology
from guard_agents.remedies.half_weights import MasterWeights
from guard_agents.remedies.pruner import Pruner
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.restore.restore_points import RestorePoints
from guard_agents.restore.run_state import RunState, Scope
from guard_agents.restore.snapshotter import Snapshotter
from guard_agents.restore.storage_tier import StorageTier
from guard_agents.restore.verification import Verifier
from guard_agents.step.changes import ModelChanges
from guard_agents.step.checks import StepChecks
from guard_agents.step.detectors import Detectors
from guard_agents.step.edits import ScriptWrites
from guard_agents.step.errors import StepErrors
from guard_agents.step.finiteness import FinitenessCheck
from guard_agents.step.gate import Gate
from guard_agents.step.metrics import MonitoredMetrics
from guard_agents.step.pending import PendingCollectives
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepRunner
from guard_agents.step.undo import Undo
from guard_agents.step.update_bound import UpdateBound
from guard_agents.step.vigilance import Vigilance
from guard_agents.tensors import rng
from guard_agents.tensors.trees import flatten_all
from guard_agents.trackers.publisher import TrackerPublisher
from guard_agents.trackers.searches import is_in_a_search

_OWN_GRADIENTS = Part("reading of each rank's own gradients", "An incident may name no rank")


class Parts(NamedTuple):
    """What a front end takes from the assembly."""

    session: Session
    claim: Claim
    resumer: Resumer
    controls: Controls
    between: BetweenSteps
    state: RunState
    ranks: Collectives
    device: torch.device
    heartbeat: Heartbeat
    folder: RunFolder
    metrics: MonitoredMetrics
    trackers: TrackerPublisher
    watched: Watched
    barrier: Barrier


def assemble(
    objects: Sequence[Any],
    name: str | None,
    dir: str | os.PathLike[str] | None,
    source: ConfigSource,
    assignment: Assignment | None = None,
    *,
    can_replay: bool = True,
) -> Parts:
    """Nothing is claimed or read yet. Unless we `can_replay` steps, only the model is ours to restore."""
    assignment = assignment or Assignment.from_environment()
    saved = SavedStep(assignment, name, can_replay=can_replay) if assignment and assignment.repro else None
    launchers_keys = saved.config if saved else assignment.config if assignment else {}
    config = load_config(source, launchers_keys)
    watched = Watched(objects, with_schedule=can_replay)
    if can_replay:
        join_process_group()
    elif config.precision is not None:
        raise ConfigError("`precision` needs guard.watch or a Trainer, whose step the guard runs")
    ranks = Collectives(watched.device, assignment.host if assignment else None)
    barrier = Barrier(ranks)
    if config.search is None and ranks.any(is_in_a_search()):
        config = config.model_copy(update={"search": True})
    if config.search:  # so no experiment is made on a rise that nothing will be done about
        config = config.model_copy(update={"on_loss_rise": "warn"})
    folder = run_folder(name, dir, assignment, ranks)
    heartbeat = Heartbeat(ranks, config.hang_timeout)
    heartbeat.is_opaque = not can_replay
    trackers = TrackerPublisher(
        is_on=config.trackers and ranks.rank == 0 and saved is None,
        is_restart=bool(assignment and assignment.attempt),
    )
    coordinator = CoordinatorClient(folder, config, assignment, ranks, heartbeat, trackers.publish)
    if watched.device.type == "cuda":
        watch_gpus()
    topology = Topology(watched, ranks, can_replay=can_replay)
    progress, user_state = Progress(), dict[str, Any]()

    def observes_only() -> bool:
        return policy.only_observes(progress.overrides, config)

    pruner, masters = Pruner(watched, config.pruning), MasterWeights()
    applier = SettingsApplier(watched, config, topology, pruner, masters)

    metrics = MonitoredMetrics(config.monitor)
    finiteness, undo = FinitenessCheck(watched), Undo(watched, user_state)
    changes, detectors = (
        ModelChanges(watched, finiteness, undo),
        Detectors(watched, metrics),
    )
    writes = ScriptWrites(watched, has_body=can_replay)
    bound = UpdateBound(watched, finiteness)
    gate = Gate(barrier, watched, applier, topology, bound, ranks)
    checks = StepChecks(watched, applier, finiteness, changes, bound)
    vigilance = Vigilance(watched, always=config.mode == "observe")
    errors = StepErrors(config, topology, PendingCollectives(watched, ranks), ranks, observes_only)
    runner = StepRunner(
        gate,
        checks,
        errors,
        metrics,
        undo,
        writes,
        vigilance,
        applier,
        topology,
        ranks,
        heartbeat,
        observes_only=observes_only,
    )

    auditor = Auditor(barrier, watched, pruner, applier, ranks, coordinator, config.audit_every)
    replicas = ReplicaCheck(watched, topology, ranks) if config.check_replicas else None
    state_audit = StateAudit(watched, finiteness, replicas, ranks)

    state = RunState(watched, progress, applier, changes, writes, goes_forward=not can_replay)
    scripted = Hyperparameters(watched)
    state.register("world_size", lambda: ranks.size)
    state.register("layout", topology.describe)
    state.register("exempt", lambda: sorted(finiteness.exempt), finiteness.exempt.update, Scope.FORM)
    state.register("masks", pruner.masks, pruner.restore_masks, per_rank=False)
    state.register("pruning", pruner.summary, pruner.restore_summary)
    state.register("masters", masters.saved, partial(masters.restore, watched), per_rank=False)
    state.register("monitored", metrics.state_dict, metrics.load_state_dict, Scope.HISTORY)
    state.register("trends", detectors.state_dict, detectors.load_state_dict, Scope.HISTORY)
    check, held = RepeatCheck(watched, topology, ranks), HeldAlarm()
    if can_replay:
        state.register("repeat_check", check.state_dict, check.load_state_dict, Scope.HISTORY)
        state.register("topology", topology.state_dict, topology.load_state_dict, Scope.HISTORY)
        state.register("held_alarm", held.state_dict, held.load_state_dict, Scope.HISTORY)
        extra = ExtraState(watched)
        state.register("unsaved", extra.changes, extra.restore, Scope.FORM)
        state.register("hyperparameters", scripted.state_dict, scripted.load_state_dict)
        state.register("rng", partial(rng.save, watched.device), partial(rng.load, watched.device))
        state.register(
            "state", partial(flatten_all, user_state), partial(_load_user_state, user_state), Scope.POSITION
        )

    if can_replay:  # else the front end restores such copies
        auditor.add(UnwatchedCopies(watched, state.capture))

    def run_id() -> str:
        return coordinator.run_id

    sources = Sources(config, assignment, folder, run_id, ranks, can_resume=can_replay)
    failover = Failover(
        barrier,
        config,
        sources.store,
        StateParts(watched, state),
        watched,
        progress,
        run_id,
        sources.start,
        ranks,
        heartbeat,
    )
    gate.before_landing = writes.before_update
    gate.after_landing = writes.after_update

    storage = StorageTier(folder, config.checkpoint, ranks, coordinator, heartbeat, sources.on_checkpoint)
    verifier = Verifier(watched, topology, progress, ranks)
    snapshotter = Snapshotter(config.snapshot, watched, ranks)
    points = RestorePoints(
        barrier,
        storage,
        state,
        verifier,
        progress,
        detectors,
        finiteness,
        coordinator,
        ranks,
        snapshotter,
        sources.tiers,
    )
    repro_files, lost = ReproFiles(folder, config.repro.max_size), LostTime()

    def diagnosis_for(rerun: Rerun | None) -> Diagnosis[Any]:
        if rerun is None:
            live = LiveExaminer(config, held, points, detectors, topology, progress, watched, ranks)
            return LiveDiagnosis(config, live, undo, detectors, finiteness, progress, watched, ranks)
        if saved is not None:
            return Reproducer(saved, rerun, runner, undo, state, progress, watched, ranks)
        replayer = Replayer(
            rerun, check, runner, undo, applier, state, points, progress, watched, ranks, heartbeat
        )
        experiments = Experiments(
            rerun, runner, replayer, undo, applier, pruner, topology, progress, watched, ranks
        )
        repro = ReproWriter(
            repro_files,
            config.repro,
            name,
            launchers_keys,
            state,
            lambda: coordinator.incidents,
            rerun.feed,
            progress,
            watched,
            ranks,
        )
        examiner = ReplayingExaminer(
            config, held, replayer, undo, points, detectors, topology, progress, watched, ranks
        )
        recompute = Recompute(
            config.recompute_every,
            check,
            replayer,
            between.request_snapshot,
            between.defer,
            progress,
            coordinator,
            topology,
            watched,
            ranks,
        )
        return DiagnosisByReplay(
            replayer,
            experiments,
            examiner,
            check,
            repro,
            recompute,
            lambda: coordinator.incidents,
            detectors,
            state_audit,
            auditor,
            lost,
            progress,
            watched,
            ranks,
        )

    relay = SignalRelay(barrier, coordinator, points, storage, detectors, failover, ranks.rank)
    faults = FaultHandler(
        config, coordinator, points, progress, detectors, watched, applier, finiteness, ranks, heartbeat, lost
    )
    between = BetweenSteps(
        config,
        relay,
        points,
        storage,
        auditor,
        state_audit,
        changes,
        writes,
        detectors,
        progress,
        coordinator,
        failover,
        ranks,
    )
    committer = Committer(barrier, progress, auditor, coordinator, heartbeat)
    supervisor = Supervisor(
        barrier,
        runner,
        detectors,
        committer,
        auditor,
        faults,
        between,
        relay,
        failover,
        writes,
        progress,
        diagnosis_for,
        observes_only=observes_only,
    )
    fallback = Fallback(
        config, barrier, runner, points, progress, coordinator, heartbeat, ranks, owns_loop=can_replay
    )
    session = Session(barrier, supervisor, fallback, gate, progress)
    barrier.report = fallback.report
    topology.backward.behind_barrier = partial(barrier.alone, _OWN_GRADIENTS)
    summary = RunSummary(folder, lost, progress, ranks.rank)
    claim = Claim(folder, coordinator, storage, repro_files, progress, trackers, summary)
    start = ReproStart(saved, folder, state, storage, ranks) if saved else SavedRun(points, storage, state)
    resumer = Resumer(
        claim, state, watched, verifier, state_audit, scripted, progress, coordinator, ranks, start
    )
    controls = Controls(
        folder.name,
        user_state,
        progress,
        runner,
        between,
        relay,
        detectors,
        verifier,
        applier,
        watched,
        coordinator,
    )
    return Parts(
        session,
        claim,
        resumer,
        controls,
        between,
        state,
        ranks,
        watched.device,
        heartbeat,
        folder,
        metrics,
        trackers,
        watched,
        barrier,
    )


def _load_user_state(user_state: dict[str, Any], saved: dict[str, Any]) -> None:
    """In place, since the user holds the dict."""
    placed = placed_as_now(saved, user_state)
    user_state.clear()
    user_state.update(placed)
