"""All that a restore point holds: the watched objects, and the run's own position among them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from guard.errors import CheckpointError
from guard.records import Overrides
from guard_agents.data.cursor import Cursor, Position
from guard_agents.model import state_tree as trees
from guard_agents.model.extra_state import Unsaved
from guard_agents.model.state_tree import Tree
from guard_agents.model.user_masks import prune_as_saved
from guard_agents.step.runner import Stepper
from guard_agents.step.undo import clear_gradients
from guard_agents.tensors.rng import RngState, preserved_rng
from guard_agents.tensors.trees import cloned, tensors_in


class Stage(NamedTuple):
    """A call of `train`, and those that take up where it was left."""

    number: int
    epochs: int | None
    """Where it ends, if the user gave no limit."""


class RunState:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._watched = stepper.watched
        self._unsaved = Unsaved(stepper.watched)
        self.overrides = Overrides()
        self.stage = Stage(0, None)
        self.index = 0
        """The position of the next step."""
        self.updates = 0
        """Accepted steps on the way here."""
        self.floor = 0
        """No rollback goes to before this step."""
        self.cursor: Cursor | None = None
        self.position: Position | None = None
        """In the data, as last restored. A cursor that is made later starts from it."""
        self.probe: Callable[[], Any] | None = None
        self.surroundings: Any = None
        """A trainer's state, which changes between steps only. No replay rewinds it."""

    def capture(self) -> Tree:
        """Its tensors are the live ones."""
        stepper = self._stepper
        return {
            **trees.live_tree(self._watched),
            "masks": stepper.effects.pruner.masks(),
            "masters": dict(stepper.effects.masters.copies),
            "run": {
                "index": self.index,
                "updates": self.updates,
                "floor": self.floor,
                "stage": self.stage._asdict(),
                "world_size": stepper.ranks.size,
                "rng": RngState.capture(self._watched.device).to_plain(),
                "data": self.cursor.position() if self.cursor else self.position,
                "state": stepper.user_state,
                "unsaved": self._unsaved.changes(),
                "trends": stepper.trends.state_dict(),
                "pruning": stepper.effects.pruner.summary(),
                "surroundings": self.surroundings and self.surroundings.state_dict(),
                "exempt": sorted(stepper.soundness.exempt),
            },
        }

    def restore(self, tree: Tree) -> None:
        self.restore_training(tree)
        run, stepper = tree["run"], self._stepper
        stepper.trends.load_state_dict(run["trends"])
        self.restore_user_state(tree)
        if self.surroundings and (saved := run.get("surroundings")):
            self.surroundings.load_state_dict(trees.placed_as_now(saved, self.surroundings.state_dict()))
        self.seek(tree)

    def restore_user_state(self, tree: Tree) -> None:
        user_state = self._stepper.user_state
        saved = trees.placed_as_now(tree["run"]["state"], user_state)
        user_state.clear()
        user_state.update(saved)

    def restore_training(self, tree: Tree) -> None:
        """What steps change. The data, the detectors and `run.state` stay where they are."""
        run, stepper, watched = tree["run"], self._stepper, self._watched
        stepper.refresh()
        prune_as_saved(watched, tree["models"])
        stepper.soundness.exempt.update(run["exempt"])
        stepper.refresh()
        self._unsaved.restore(run["unsaved"])
        trees.add_saved_groups(watched, tree)
        stepper.refresh()
        trees.check_fit(watched, tree)
        settings = self.overrides.settings_at(run["index"])
        stepper.effects.cast_weights(settings)
        trees.restore(watched, tree)
        stepper.effects.pruner.restore(tree["masks"], run["pruning"])
        stepper.effects.masters.copies = {
            key: trees.placed_like(master, watched.parameters[key]) for key, master in tree["masters"].items()
        }
        stepper.effects.cast_weights(settings, again=True)
        stepper.soundness.reindex()
        clear_gradients(watched)
        RngState.from_plain(run["rng"]).restore(watched.device)
        self.index, self.updates, self.floor = run["index"], run["updates"], max(self.floor, run["floor"])

    def seek(self, tree: Tree) -> None:
        self.position = tree["run"]["data"]
        if self.cursor is not None and self.position is not None:
            self.cursor.seek(self.position)

    def run_probe(self) -> Any:
        """The user's probe, in evaluation mode and without a trace."""
        if self.probe is None:
            return None
        modes = [(module, module.training) for module in self._watched.modules.values()]
        syncs = [(wrapper, wrapper.require_forward_param_sync) for wrapper in self._stepper.ddp.wrappers]
        try:
            for module, _ in modes:
                module.training = False
            with torch.no_grad(), preserved_rng(self._watched.device):
                return {path: cloned(output).cpu() for path, output in tensors_in(self.probe())}
        finally:
            for module, training in modes:
                module.training = training
            for wrapper, sync in syncs:
                wrapper.require_forward_param_sync = sync
            self._watched.reshard()

    def prove(self, tree: Tree) -> None:
        """Raise on every rank unless the live state is the one that was saved."""
        problem = None
        if path := trees.first_difference(self._watched, tree):
            problem = f"after loading, {path} does not hold the saved bits"
        saved, run = tree["run"].get("probe"), tree["run"]
        same_setting = self.overrides.settings_at(run["index"]).precision == run.get("probe_precision")
        if saved is not None and same_setting and run["world_size"] == self._stepper.ranks.size:
            outputs = self.run_probe()
            if outputs is not None and not _are_close(saved, outputs):
                problem = "the probe gives another output than at the save: `state_dict` misses some state"
        if problems := [each for each in self._stepper.ranks.gather(problem) if each]:
            raise CheckpointError(f"the restore of step {run['index']} failed: {problems[0]}")


def _are_close(saved: dict[str, torch.Tensor], now: dict[str, torch.Tensor]) -> bool:
    try:
        torch.testing.assert_close(now, saved, equal_nan=True, check_dtype=False)
    except AssertionError:
        return False
    return True
