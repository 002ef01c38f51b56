"""All that a restore point holds: the watched objects, and whatever else has registered itself."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from guard_agents.model import state_tree
from guard_agents.model.state_tree import Tree
from guard_agents.model.user_masks import prune_as_saved
from guard_agents.model.watched import Watched
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.step.changes import ModelChanges
from guard_agents.step.edits import ScriptWrites
from guard_agents.step.progress import Progress
from guard_agents.step.undo import clear_gradients
from guard_agents.tensors.trees import cloned, copy_tree, same
from guard_agents.torch_internals.hooks import unseen_by_autograd


class Scope(IntEnum):
    """When an entry is loaded. A restore goes through the scopes in this order, as far as it needs to."""

    FORM = 0
    """Before the weights, because it decides which tensors there are."""
    TRAINING = 1
    """What steps change. This much takes back a failed step."""
    POSITION = 2
    """What a replay of earlier steps rewinds as well, such as the data."""
    HISTORY = 3
    """What only a rollback or a resume rewinds, such as the detectors and a trainer's logs."""


class _Entry(NamedTuple):
    save: Callable[[], Any]
    load: Callable[[Any], object] | None
    scope: Scope
    per_rank: bool

    @property
    def is_the_ranks_own(self) -> bool:
        return self.per_rank and self.scope is not Scope.HISTORY


class RunState:
    """The run as one tree, and the way back from one."""

    def __init__(
        self,
        watched: Watched,
        progress: Progress,
        applier: SettingsApplier,
        changes: ModelChanges,
        writes: ScriptWrites,
        *,
        goes_forward: bool,
    ) -> None:
        """With `goes_forward`, a restore leaves the position and the optimizers' settings alone."""
        self.goes_forward = goes_forward
        self._watched = watched
        self._progress = progress
        self._applier = applier
        self._changes = changes
        self._writes = writes
        self.is_half_restored = False
        self._entries: dict[str, _Entry] = {}

    def register(
        self,
        name: str,
        save: Callable[[], Any],
        load: Callable[[Any], object] | None = None,
        scope: Scope = Scope.TRAINING,
        *,
        per_rank: bool = True,
    ) -> None:
        """Have `save()` kept in every restore point. Its name is part of the checkpoint format.

        `load` is not called for a checkpoint that lacks the entry, as one of an earlier release may.
        What is not `per_rank` goes with the model. Tensors under a parameter's key are spread as it is.
        """
        self._entries[name] = _Entry(save, load, scope, per_rank)

    def capture(self, *, with_rank_entries: bool = True) -> Tree:
        """Its tensors are the live ones."""
        run = self.rank_entries() if with_rank_entries else {}
        tree = {**state_tree.live_tree(self._watched), "run": run}
        for name, entry in self._entries.items():
            if not entry.is_the_ranks_own:
                (run if entry.per_rank else tree)[name] = entry.save()
        return tree

    def rank_entries(self) -> dict[str, Any]:
        """Those of the tree's `run` that no other rank could supply."""
        progress = self._progress
        own = {name: entry.save() for name, entry in self._entries.items() if entry.is_the_ranks_own}
        return {"index": progress.index, "updates": progress.updates, "floor": progress.floor, **own}

    def restore(self, tree: Tree, up_to: Scope = Scope.HISTORY) -> None:
        self._writes.pause()
        if not self.goes_forward:
            self._restore(tree, up_to)
            return
        index, optimizers = self._progress.index, self._watched.optimizers_and_parts()
        groups = [copy_tree(state_tree.group_settings(each), cloned, same) for each in optimizers]
        with unseen_by_autograd([*self._watched.parameters.values(), *self._watched.buffers().values()]):
            self._restore(tree, up_to)
        for optimizer, settings in zip(optimizers, groups, strict=True):
            state_tree.restore_group_settings(optimizer, settings)
        self._progress.index = index

    def _restore(self, tree: Tree, up_to: Scope) -> None:
        run, watched, progress = tree["run"], self._watched, self._progress
        self._changes.refresh()
        prune_as_saved(watched, tree["models"])
        self._changes.refresh()
        self._load(tree, Scope.FORM)
        state_tree.add_saved_groups(watched, tree)
        self._changes.refresh()
        state_tree.check_fit(watched, tree)
        settings = progress.overrides.settings_at(run["index"])
        self._applier.note_own_moments()
        self._applier.cast_weights(settings)
        self.is_half_restored = True
        state_tree.restore(watched, tree)
        self._load(tree, Scope.TRAINING)
        self._applier.cast_weights(settings, again=True)
        self._changes.reindex()
        clear_gradients(watched)
        progress.index, progress.updates = run["index"], run["updates"]
        progress.floor = max(progress.floor, run["floor"])
        self.restore_more(tree, up_to)
        self.is_half_restored = False

    def restore_more(self, tree: Tree, up_to: Scope) -> None:
        """The scopes after `TRAINING`."""
        for scope in Scope:
            if Scope.TRAINING < scope <= up_to:
                self._load(tree, scope)

    def _load(self, tree: Tree, scope: Scope) -> None:
        for name, entry in self._entries.items():
            saved = (tree["run"] if entry.per_rank else tree).get(name)
            if entry.scope is scope and entry.load is not None and saved is not None:
                entry.load(saved)
