"""Saves what it takes to run a failed step again, as far as `repro.max_size` allows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from guard.config.schema import ReproConfig
from guard.records import Incident, Kind, Phase
from guard.runs.reproductions import file_name, stem_of
from guard_agents.checkpoints.flat_state import digest_of
from guard_agents.comm.barrier import Barrier, Part
from guard_agents.comm.collectives import Collectives
from guard_agents.data.batch import Batch
from guard_agents.data.feed import Feed
from guard_agents.data.window import Window
from guard_agents.diagnosis.failure import Failure
from guard_agents.diagnosis.repro_files import ReproFiles
from guard_agents.diagnosis.repro_format import Header, Packer, to_bytes, with_dicts
from guard_agents.model.state_tree import Tree
from guard_agents.model.watched import SMALL_ELEMENTS, Watched
from guard_agents.restore.host_copy import size_of, uncopied
from guard_agents.restore.run_state import RunState
from guard_agents.step.progress import Progress
from guard_agents.tensors.rng import RngState
from guard_agents.tensors.stored_fingerprint import stored_fingerprint
from guard_agents.tensors.trees import tensors_in

HISTORY = ("trends", "monitored", "surroundings")
"""Entries of a restore point that no single step depends on."""
_SAVING = Part("saving of failed steps", "`guard repro` cannot run later ones again", (MemoryError,))
_PATIENCE_SECONDS = 0.5
_BYTES_PER_TENSOR = 1024
"""At most, for its names and its place in the archive."""
_BYTES_PER_FILE = 8192
_CHANGE_THE_STEP = ("precision", "pruning")


class ReproWriter:
    """Copies a failed step's batch and state to the host, from where they are written in the background."""

    def __init__(
        self,
        barrier: Barrier,
        files: ReproFiles,
        config: ReproConfig,
        script_name: str | None,
        launchers_keys: dict[str, Any],
        state: RunState,
        incidents: Callable[[], Sequence[Incident]],
        feed: Feed,
        progress: Progress,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        self._unless_failed: Callable[[Callable[[], Any]], Any] = partial(barrier.alone, _SAVING)
        self._files = files
        self._config = config
        self._includes_data = files.takes_data(config.include_data)
        self._script_name = script_name
        self._keys = {key: value for key, value in launchers_keys.items() if key in _CHANGE_THE_STEP}
        self._state = state
        self._incidents = incidents
        self._feed = feed
        self._progress = progress
        self._watched = watched
        self._ranks = ranks

    def save(self, incident: Incident, failure: Failure, batch: Batch, limits: Sequence[float]) -> None:
        """With the run just before the step. It never fails the run, and hardly waits for storage."""
        if not self._config.max_size or self._ranks.any(self._files.is_backed_up):
            return
        incident = self._ranks.share(Incident, [incident])[0]  # the record will have rank 0's id
        lands = failure.landed or failure.symptom.phase is Phase.OPTIMIZER
        tree = self._state.capture()
        # A one-shot stream cannot be replayed, so the way back may have ended at an earlier step.
        prints = self._unless_failed(lambda: weight_prints(self._watched)) if self._is_at(incident) else None
        slots = [list(each["state"]) for each in tree["optimizers"].values()] if lands else None
        header = Header(
            incident=incident,
            overrides=self._progress.overrides,
            world_size=self._ranks.size,
            script_name=self._script_name,
            config=self._keys,
            limits=tuple(limits) if failure.symptom.kind is Kind.GRADIENT_SPIKE else None,
            lands=lands,
            is_sharded=len(set(self._ranks.gather(digest_of([prints, slots])))) > 1,
        )
        is_at_fault = self._ranks.rank == (incident.rank or 0)
        own = self._unless_failed(partial(self._step_file, header, tree, batch, prints))
        own, size = self._fitting(own, is_at_fault)
        if not self._ranks.any(is_at_fault and own is not None):
            return
        # Only one copy of the weights waits in memory.
        may_copy = prints is not None and self._files.wait(_PATIENCE_SECONDS)
        weights, more = self._weights(header, tree, is_at_fault, self._config.max_size - size, may_copy)
        stem, rank = stem_of(incident), None if is_at_fault else self._ranks.rank
        stems = map(stem_of, self._incidents())

        def write() -> None:
            self._files.count(size + more)
            if is_at_fault:
                self._files.make_room(stem, size + more, stems)
            if own is not None:
                self._files.write(file_name(stem, rank), own)
            if weights is not None:
                self._files.write(file_name(stem, rank, weights=True), to_bytes({"weights": weights}))

        self._files.in_background(incident.step, write)

    def _is_at(self, incident: Incident) -> bool:
        return self._progress.index == incident.step

    def _step_file(self, header: Header, tree: Tree, batch: Batch, prints: dict[str, int] | None) -> bytes:
        """The batch is left out if it takes more than this rank's share of the room."""
        incident, packer, rng = header.incident, Packer(), RngState.capture(self._watched.device)
        position, rng_before = self._feed.before_fetch(incident.step)
        left_out = HISTORY if self._includes_data else (*HISTORY, "subclass")
        run = {name: entry for name, entry in tree["run"].items() if name not in left_out}
        run |= {"index": incident.step, "data": position, "rng": (rng_before or rng).to_plain()}
        objects = {name: each for name, each in tree["objects"].items() if _is_light(each)}
        optimizers = {
            name: {"param_groups": each["param_groups"]} for name, each in tree["optimizers"].items()
        }
        step = {
            "state": uncopied({"run": run, "objects": objects, "optimizers": optimizers}),
            "rng": tuple(rng),
            "weight_prints": prints,
            "batch_prints": batch_prints(batch),
            "can_rewind": not self._feed.is_one_shot,
            "window": (batch.epoch, batch.offset, batch.ends_epoch) if isinstance(batch, Window) else None,
        }
        content = {
            "header": header.model_dump_json(),
            "step": packer.pack(step),
            "incident": incident.model_dump(mode="json"),
            "settings": header.overrides.settings_at(incident.step).model_dump(mode="json"),
            "rng": {**rng._asdict(), "numpy": packer.plain(rng.numpy)},
        }
        share = self._config.max_size // self._ranks.size
        room = self._config.max_size if self._ranks.rank == (incident.rank or 0) else share
        if self._includes_data and size_of(batch.pristine) < room:
            data = packer.pack(with_dicts(batch.pristine))
            data_entries = {"data": data if packer.is_whole else None, "batch": packer.plain(batch.pristine)}
            if len(stored := to_bytes(content | data_entries)) <= room:
                return stored
        return to_bytes({**content, "data": None, "batch": None})

    def _fitting(self, own: bytes | None, is_at_fault: bool) -> tuple[bytes | None, int]:
        """The files of all ranks, or else only that of the rank at fault, and the room that they take."""
        size = len(own or b"")
        of_all, of_one = map(int, self._ranks.sum([size, size * is_at_fault]))
        if of_all <= self._config.max_size:
            return own, of_all
        return own if is_at_fault and of_one <= self._config.max_size else None, of_one

    def _weights(
        self, header: Header, tree: Tree, is_at_fault: bool, room: int, may_copy: bool
    ) -> tuple[dict[str, Any] | None, int]:
        """All of them, or else the trained ones: a script that fine-tunes loads the frozen ones itself."""
        # A vetoed update reads none of the optimizer's state.
        left_out = ("run",) if header.lands else ("run", "optimizers")
        whole = {part: state for part, state in tree.items() if part not in left_out}
        frozen = {key for key, parameter in self._watched.parameters.items() if not parameter.requires_grad}
        tied = {id(self._watched.parameters[key]) for key in frozen}  # a model may have them under more keys
        trained = {
            name: {
                key: value
                for key, value in state.items()
                if f"{name}/{key}" not in frozen and id(value) not in tied
            }
            for name, state in tree["models"].items()
        }
        choices, writes = [whole, {**whole, "models": trained}], is_at_fault or header.is_sharded
        sizes = [_stored_size(each) if writes else 0 for each in choices]
        *totals, refusals = self._ranks.sum([*sizes, writes and not may_copy])
        for choice, total in zip(choices, totals, strict=True):
            if total <= room and not refusals:
                return self._unless_failed(partial(_packed, choice)) if writes else None, int(total)
        return None, 0


@torch.no_grad()
def weight_prints(watched: Watched) -> dict[str, int]:
    """Of this rank's parameters. They tell whether weights from elsewhere are those of the failed step."""
    return {key: stored_fingerprint(weight) for key, weight in watched.parameters.items()}


def batch_prints(batch: Batch) -> list[int]:
    return [stored_fingerprint(tensor) for _, tensor in tensors_in(batch.pristine) if not tensor.is_nested]


def _packed(tree: Tree) -> dict[str, Any]:
    return Packer().pack(uncopied(tree))


def _is_light(state: Any) -> bool:
    return sum(tensor.numel() for _, tensor in tensors_in(state)) <= SMALL_ELEMENTS


def _stored_size(tree: Tree) -> int:
    return size_of(tree) + _BYTES_PER_FILE + _BYTES_PER_TENSOR * sum(1 for _ in tensors_in(tree))
