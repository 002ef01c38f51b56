"""Builds one worker's guard from the bottom layer up. No other code knows all the parts."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from guard import policy
from guard.config import ConfigSource, GuardConfig, load_config
from guard.records import Fault, Incident
from guard.runs.assignment import Assignment
from guard.runs.run_folder import RunFolder
from guard.system.gpu_health import watch_gpus
from guard.text.terminal import sign_messages
from guard_agents.audits.auditor import Auditor
from guard_agents.audits.replicas import LocalTraining, ReplicaCheck
from guard_agents.audits.state import StateAudit
from guard_agents.comm.barrier import Barrier, Part
from guard_agents.comm.collectives import Collectives
from guard_agents.comm.devices import join_process_group
from guard_agents.control.client import CoordinatorClient
from guard_agents.control.heartbeat import Heartbeat, ahead_of_the_groups_timeout
from guard_agents.diagnosis.bad_stretches import Stretch, StretchWatch
from guard_agents.diagnosis.damage_watch import DamageWatch
from guard_agents.diagnosis.diagnosis import DiagnosisByReplay
from guard_agents.diagnosis.examiner import HeldAlarm
from guard_agents.diagnosis.experiments import Experiments
from guard_agents.diagnosis.gauges import Gauges
from guard_agents.diagnosis.live import LiveDiagnosis
from guard_agents.diagnosis.live_examiner import LiveExaminer
from guard_agents.diagnosis.live_trials import LiveTrials
from guard_agents.diagnosis.lost_time import LostTime
from guard_agents.diagnosis.pruning_scout import PruningScout
from guard_agents.diagnosis.race import Race
from guard_agents.diagnosis.recompute import Recompute
from guard_agents.diagnosis.recorded_race import RecordedRace
from guard_agents.diagnosis.repeat_check import RepeatCheck
from guard_agents.diagnosis.replayed_losses import LatestSteps
from guard_agents.diagnosis.replayer import Replayer, Rerun
from guard_agents.diagnosis.replaying_examiner import ReplayingExaminer
from guard_agents.diagnosis.repro import ReproWriter
from guard_agents.diagnosis.repro_files import ReproFiles
from guard_agents.diagnosis.rounding_scout import RoundingScout
from guard_agents.diagnosis.signs import SignWatch
from guard_agents.engine.between_steps import BetweenSteps
from guard_agents.engine.claim import Claim
from guard_agents.engine.commit import Committer
from guard_agents.engine.controls import Controls
from guard_agents.engine.fallback import Fallback, report_failure
from guard_agents.engine.faults import FaultHandler
from guard_agents.engine.form import Form
from guard_agents.engine.live_form import LiveForm
from guard_agents.engine.naming import run_folder
from guard_agents.engine.replaying_form import ReplayingForm
from guard_agents.engine.resume import Resumer, ResumeSource, SavedRun
from guard_agents.engine.run_summary import RunSummary
from guard_agents.engine.session import ReplayingSession, Session
from guard_agents.engine.signals import SignalRelay
from guard_agents.engine.supervisor import Supervisor
from guard_agents.engine.withheld import WithheldRemedies
from guard_agents.failover.failover import Failover
from guard_agents.failover.sources import Sources
from guard_agents.failover.state_parts import StateParts
from guard_agents.model.counters import StepCounters
from guard_agents.model.extra_state import ExtraState
from guard_agents.model.gradients import give_zero_gradients, keys_with_gradients
from guard_agents.model.hyperparameters import Hyperparameters
from guard_agents.model.state_tree import placed_as_now
from guard_agents.model.watched import Watched
from guard_agents.model.withheld_tensors import restore_withheld, withheld_tensors
from guard_agents.parallel.topology import Topology
from guard_agents.remedies.master_weights import MasterWeights
from guard_agents.remedies.pruner import Pruner
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.remedies.step_precision import StepPrecision
from guard_agents.restore.carried_state import UndoWithLayouts, register_carried_state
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
    """What a front end takes from the assembly, if its step can be run again."""

    session: ReplayingSession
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
    points: RestorePoints
    config: GuardConfig


class LiveParts(NamedTuple):
    """What a front end takes from the assembly, if the script owns its loop."""

    session: Session
    claim: Claim
    controls: Controls
    between: BetweenSteps
    state: RunState
    folder: RunFolder
    watched: Watched
    ranks: Collectives
    barrier: Barrier
    points: RestorePoints
    config: GuardConfig
    step_precision: StepPrecision
    race: RecordedRace
    form: LiveForm


class Core(NamedTuple):
    """The parts that lie below the form. Only the code that builds a form or a session looks inside."""

    config: GuardConfig
    launchers_keys: dict[str, Any]
    folder: RunFolder
    watched: Watched
    ranks: Collectives
    barrier: Barrier
    heartbeat: Heartbeat
    trackers: TrackerPublisher
    coordinator: CoordinatorClient
    topology: Topology
    progress: Progress
    observes_only: Callable[[], bool]
    pruner: Pruner
    step_precision: StepPrecision
    applier: SettingsApplier
    metrics: MonitoredMetrics
    finiteness: FinitenessCheck
    counters: StepCounters
    undo: Undo
    detectors: Detectors
    writes: ScriptWrites
    gate: Gate
    runner: StepRunner
    auditor: Auditor
    state_audit: StateAudit
    state: RunState
    failover: Failover
    storage: StorageTier
    verifier: Verifier
    points: RestorePoints
    repro_files: ReproFiles
    lost: LostTime
    withheld: WithheldRemedies
    relay: SignalRelay
    between: BetweenSteps
    claim: Claim
    controls: Controls


class _Lasting(NamedTuple):
    """The parts of a diagnosis by replay that last from one stretch of training to the next."""

    check: RepeatCheck
    held: HeldAlarm
    gauges: Gauges
    signs: SignWatch
    stretch: Stretch


def assemble(
    objects: Sequence[Any],
    name: str | None,
    dir: str | os.PathLike[str] | None,
    source: ConfigSource,
    assignment: Assignment | None,
) -> Parts:
    """Build the guard for a front end whose step can be run again. Nothing is claimed or read yet."""
    core = core_for_replays(objects, name, dir, source, assignment)
    form = ReplayingForm(diagnoses(core, name), core.barrier, core.runner, core.applier, core.progress)
    return assemble_around(core, form, SavedRun(core.points, core.storage, core.state))


def assemble_live(objects: Sequence[Any], assignment: Assignment) -> LiveParts:
    """Build the guard for a script that owns its loop. Only the model is then the guard's to restore."""
    config = load_config(None, assignment.config)
    watched = Watched(objects, with_schedule=False)
    core = _core(watched, config, None, None, assignment, owns_loop=False)
    progress = core.progress
    examiner = LiveExaminer(
        core.config, HeldAlarm(), core.points, core.detectors, core.topology, progress, watched, core.ranks
    )
    race = RecordedRace(core.config, core.between.defer, core.points, progress, watched, core.ranks)
    signs = _sign_watch(core, Gauges(core.barrier, watched, core.ranks), race.take_sign)
    trials = LiveTrials(core.config, core.applier, core.pruner, progress, watched, core.ranks)
    diagnosis = LiveDiagnosis(
        examiner,
        trials,
        signs,
        race,
        core.undo,
        core.detectors,
        core.finiteness,
        progress,
        watched,
        core.ranks,
    )
    form = LiveForm(diagnosis, trials, core.runner, progress)
    supervisor, fallback = _supervision(core, form)
    session = Session(core.barrier, supervisor, fallback, core.gate, progress)
    return LiveParts(
        session,
        core.claim,
        core.controls,
        core.between,
        core.state,
        core.folder,
        watched,
        core.ranks,
        core.barrier,
        core.points,
        core.config,
        core.step_precision,
        race,
        form,
    )


def core_for_replays(
    objects: Sequence[Any],
    name: str | None,
    dir: str | os.PathLike[str] | None,
    source: ConfigSource,
    assignment: Assignment | None,
) -> Core:
    """Build the parts that go below a `ReplayingForm`."""
    config = load_config(source, assignment.config if assignment else {})
    watched = Watched(objects)
    join_process_group()
    return _core(watched, config, name, dir, assignment, owns_loop=True)


def assemble_around(core: Core, form: ReplayingForm, start: ResumeSource) -> Parts:
    """Build the parts that go above a `ReplayingForm`, and have restore points hold all that a step reads."""
    state = core.state
    watched = core.watched
    user_state = core.controls.user_state
    extra = ExtraState(watched)
    scripted = Hyperparameters(watched)
    state.register("topology", core.topology.state_dict, core.topology.load_state_dict, Scope.HISTORY)
    register_carried_state(state, core.topology)
    state.register("unsaved", extra.changes, extra.restore, Scope.FORM)
    state.register("counters", core.counters.state_dict, core.counters.load_state_dict)
    state.register("withheld", partial(withheld_tensors, watched), partial(restore_withheld, watched))
    state.register("hyperparameters", scripted.state_dict, scripted.load_state_dict)
    state.register(
        "gradients",
        partial(keys_with_gradients, watched),
        partial(give_zero_gradients, watched),
        Scope.HISTORY,
    )
    rng.note_spread(watched.device, watched.parameters.values())
    state.register("rng", partial(rng.save, watched.device), partial(rng.load, watched.device))
    state.register(
        "state", partial(flatten_all, user_state), partial(_load_user_state, user_state), Scope.POSITION
    )
    core.auditor.compare_copies_with(state.capture)
    supervisor, fallback = _supervision(core, form)
    resumer = Resumer(
        core.claim,
        state,
        watched,
        core.verifier,
        core.state_audit,
        scripted,
        core.detectors,
        core.progress,
        core.coordinator,
        core.topology,
        core.ranks,
        start,
    )
    return Parts(
        ReplayingSession(form, core.barrier, supervisor, fallback, core.gate, core.progress),
        core.claim,
        resumer,
        core.controls,
        core.between,
        state,
        core.ranks,
        watched.device,
        core.heartbeat,
        core.folder,
        core.metrics,
        core.trackers,
        watched,
        core.barrier,
        core.points,
        core.config,
    )


def diagnoses(core: Core, script_name: str | None) -> Callable[[Rerun], DiagnosisByReplay]:
    """Return the function that builds the diagnosis of each stretch of training."""
    check = RepeatCheck(core.watched, core.topology, core.ranks)
    held = HeldAlarm()
    core.state.register("repeat_check", check.state_dict, check.load_state_dict, Scope.HISTORY)
    core.state.register("held_alarm", held.state_dict, held.load_state_dict, Scope.HISTORY)
    gauges = Gauges(core.barrier, core.watched, core.ranks)
    stretch = Stretch()
    core.state.register("stretch", stretch.state_dict, stretch.load_state_dict, Scope.HISTORY)
    lasting = _Lasting(check, held, gauges, _sign_watch(core, gauges, core.between.defer), stretch)
    return partial(_diagnosis_by_replay, core, script_name, lasting)


def _sign_watch(core: Core, gauges: Gauges, defer: Callable[[Fault], None]) -> SignWatch:
    rounding = RoundingScout(core.barrier, core.applier, core.progress, core.watched, core.ranks)
    detector = rounding.detector
    core.state.register("rounding", detector.state_dict, detector.load_state_dict, Scope.HISTORY)
    scouts = (rounding, PruningScout(core.config, core.detectors, core.progress))
    signs = SignWatch(
        core.barrier,
        core.config,
        gauges,
        scouts,
        defer,
        core.detectors,
        core.progress,
        core.watched,
        core.ranks,
    )
    core.state.register("signs", signs.state_dict, signs.load_state_dict, Scope.HISTORY)
    return signs


def _core(
    watched: Watched,
    config: GuardConfig,
    name: str | None,
    dir: str | os.PathLike[str] | None,
    assignment: Assignment | None,
    *,
    owns_loop: bool,
) -> Core:
    sign_messages()
    ranks = Collectives(watched.device, assignment.host if assignment else None)
    barrier = Barrier(ranks)
    if config.search is None and ranks.any(is_in_a_search()):
        config = config.model_copy(update={"search": True})
    if config.search:  # so no experiment is made on a rise that nothing will be done about
        config = config.model_copy(update={"on_loss_rise": "warn"})
    if not (assignment and assignment.supervised):  # where a hang is only reported
        config = ahead_of_the_groups_timeout(config, ranks)
    folder = run_folder(name, dir, assignment, ranks)
    heartbeat = Heartbeat(ranks, config.hang_timeout, watched.device)
    heartbeat.is_opaque = not owns_loop
    trackers = TrackerPublisher(
        is_on=config.trackers and ranks.rank == 0,
        is_restart=bool(assignment and assignment.attempt),
    )
    coordinator = CoordinatorClient(folder, config, assignment, ranks, heartbeat, trackers.publish)
    if watched.device.type == "cuda":
        watch_gpus()
    topology = Topology(watched, ranks, can_replay=owns_loop)
    progress, user_state = Progress(), dict[str, Any]()

    def observes_only() -> bool:
        return policy.only_observes(progress.overrides, config)

    pruner, masters = Pruner(watched, config.pruning), MasterWeights()
    step_precision = StepPrecision(watched, topology, holds_loop_body=not owns_loop)
    applier = SettingsApplier(watched, config, topology, pruner, masters, step_precision)

    metrics = MonitoredMetrics(config.monitor)
    finiteness = FinitenessCheck(watched)
    undo = UndoWithLayouts(watched, user_state, topology) if owns_loop else Undo(watched, user_state)
    changes = ModelChanges(watched, finiteness, undo)
    detectors = Detectors(watched, metrics, owns_loop=owns_loop)
    writes = ScriptWrites(watched, ranks.waiter, has_body=owns_loop)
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

    state = RunState(watched, progress, applier, changes, writes, goes_forward=not owns_loop)
    state.register("world_size", lambda: ranks.size)
    state.register("layout", topology.describe)
    state.register("exempt", lambda: sorted(finiteness.exempt), finiteness.exempt.update, Scope.FORM)
    state.register("masks", pruner.masks, pruner.restore_masks, per_rank=False)
    state.register("pruning", pruner.summary, pruner.restore_summary)
    state.register("masters", masters.saved, partial(masters.restore, watched), per_rank=False)
    state.register("monitored", metrics.state_dict, metrics.load_state_dict, Scope.HISTORY)
    state.register("trends", detectors.state_dict, detectors.load_state_dict, Scope.HISTORY)

    def run_id() -> str:
        return coordinator.run_id

    sources = Sources(config, assignment, folder, run_id, ranks, heartbeat, can_resume=owns_loop)
    failover = Failover(
        barrier,
        config,
        sources,
        StateParts(watched, state),
        watched,
        progress,
        run_id,
        ranks,
        heartbeat,
        topology,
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

    relay = SignalRelay(barrier, coordinator, points, storage, detectors, failover, ranks.rank)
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
    barrier.report = partial(report_failure, coordinator, progress)
    topology.backward.behind_barrier = partial(barrier.alone, _OWN_GRADIENTS)
    withheld = WithheldRemedies(config, misses_first_batch=not owns_loop)
    local_training = replicas.local_training if replicas else LocalTraining()
    summary = RunSummary(
        folder, lost, withheld, local_training, progress, ranks.rank, finiteness.model_is_finite
    )
    claim = Claim(folder, coordinator, storage, repro_files, progress, trackers, summary)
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
    return Core(
        config=config,
        launchers_keys=assignment.config if assignment else {},
        folder=folder,
        watched=watched,
        ranks=ranks,
        barrier=barrier,
        heartbeat=heartbeat,
        trackers=trackers,
        coordinator=coordinator,
        topology=topology,
        progress=progress,
        observes_only=observes_only,
        pruner=pruner,
        step_precision=step_precision,
        applier=applier,
        metrics=metrics,
        finiteness=finiteness,
        counters=StepCounters(watched, undo.numbers),
        undo=undo,
        detectors=detectors,
        writes=writes,
        gate=gate,
        runner=runner,
        auditor=auditor,
        state_audit=state_audit,
        state=state,
        failover=failover,
        storage=storage,
        verifier=verifier,
        points=points,
        repro_files=repro_files,
        lost=lost,
        withheld=withheld,
        relay=relay,
        between=between,
        claim=claim,
        controls=controls,
    )


def _diagnosis_by_replay(
    core: Core, script_name: str | None, lasting: _Lasting, rerun: Rerun
) -> DiagnosisByReplay:
    check, held, gauges, signs, stretch = lasting
    config = core.config
    runner = core.runner
    undo = core.undo
    applier = core.applier
    topology = core.topology
    progress = core.progress
    watched = core.watched
    ranks = core.ranks

    def incidents() -> Sequence[Incident]:
        return core.coordinator.incidents

    replayer = Replayer(
        rerun, check, runner, undo, applier, core.state, core.points, progress, watched, ranks, core.heartbeat
    )
    experiments = Experiments(
        rerun, runner, replayer, undo, applier, core.pruner, topology, progress, watched, ranks
    )
    repro = ReproWriter(
        core.barrier,
        core.repro_files,
        config.repro,
        script_name,
        core.launchers_keys,
        core.state,
        incidents,
        rerun.feed,
        progress,
        watched,
        ranks,
    )
    detectors = core.detectors
    latest = LatestSteps()
    race = Race(config, replayer, gauges, signs, detectors, progress, ranks)
    examiner = ReplayingExaminer(
        config, held, replayer, race, latest, undo, core.points, detectors, topology, progress, watched, ranks
    )
    stretches = StretchWatch(
        config, stretch, latest, replayer, examiner.weights_before, detectors, progress, ranks
    )
    damage = DamageWatch(
        core.barrier, signs, stretches, race, check, rerun.feed, core.between.defer, progress
    )
    recompute = Recompute(
        config.recompute_every,
        check,
        replayer,
        core.between.request_snapshot,
        core.between.defer,
        progress,
        core.coordinator,
        topology,
        watched,
        ranks,
    )
    return DiagnosisByReplay(
        replayer,
        experiments,
        examiner,
        damage,
        check,
        core.counters,
        repro,
        recompute,
        incidents,
        core.detectors,
        core.state_audit,
        core.auditor,
        core.lost,
        progress,
        watched,
        ranks,
    )


def _supervision(core: Core, form: Form) -> tuple[Supervisor, Fallback]:
    """Build the two parts that a session passes its calls to."""
    barrier = core.barrier
    coordinator = core.coordinator
    progress = core.progress
    faults = FaultHandler(
        form,
        core.config,
        coordinator,
        core.points,
        progress,
        core.detectors,
        core.watched,
        core.applier,
        core.finiteness,
        core.ranks,
        core.heartbeat,
        core.lost,
        core.withheld,
    )
    supervisor = Supervisor(
        form,
        barrier,
        core.runner,
        core.detectors,
        Committer(barrier, progress, core.auditor, coordinator, core.heartbeat),
        core.auditor,
        faults,
        core.between,
        core.relay,
        core.failover,
        core.writes,
        progress,
        observes_only=core.observes_only,
    )
    fallback = Fallback(
        form,
        core.config,
        barrier,
        core.runner,
        core.points,
        progress,
        coordinator,
        core.heartbeat,
        core.ranks,
    )
    return supervisor, fallback


def _load_user_state(user_state: dict[str, Any], saved: dict[str, Any]) -> None:
    """In place, since the user holds the dict."""
    placed = placed_as_now(saved, user_state)
    user_state.clear()
    user_state.update(placed)
