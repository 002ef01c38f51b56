"""Proves that a restore gave back the state that was saved."""

from collections.abc import Callable
from typing import Any

import torch

from guard.errors import CheckpointError
from guard_agents.comm.collectives import Collectives
from guard_agents.model.state_tree import Tree, first_difference
from guard_agents.model.watched import Watched
from guard_agents.parallel.topology import Topology
from guard_agents.step.progress import Progress
from guard_agents.tensors.rng import preserved_rng
from guard_agents.tensors.trees import cloned, tensors_in


class Verifier:
    """Compares the live bits with a checkpoint's, and the outputs of the user's probe if there is one."""

    def __init__(self, watched: Watched, topology: Topology, progress: Progress, ranks: Collectives) -> None:
        self._watched = watched
        self._topology = topology
        self._progress = progress
        self._ranks = ranks
        self.probe: Callable[[], Any] | None = None

    def entries(self) -> dict[str, Any]:
        """What a checkpoint has to hold for `verify`."""
        return {"probe": self._outputs(), "probe_precision": self._progress.settings.precision}

    def verify(self, tree: Tree) -> None:
        """Raises on every rank unless the live state is the one that was saved."""
        run, problem = tree["run"], None
        if path := first_difference(self._watched, tree):
            problem = f"after loading, {path} does not hold the saved bits"
        same_setting = self._progress.settings.precision == run.get("probe_precision")
        if run.get("probe") is not None and same_setting and run["world_size"] == self._ranks.size:
            outputs = self._outputs()
            if outputs is not None and not _are_close(run["probe"], outputs):
                problem = "the model's output differs from that at the save: `state_dict` misses some state"
        if problems := [each for each in self._ranks.gather(problem) if each]:
            raise CheckpointError(f"the restore of step {run['index']} failed: {problems[0]}")

    def _outputs(self) -> dict[str, torch.Tensor] | None:
        """Of the user's probe, in evaluation mode and without a trace."""
        if self.probe is None:
            return None
        modes = [(module, module.training) for module in self._watched.modules.values()]
        try:
            for module, _ in modes:
                module.training = False
            with self._topology.evaluating(), torch.no_grad(), preserved_rng(self._watched.device):
                return {path: cloned(output).cpu() for path, output in tensors_in(self.probe())}
        finally:
            for module, training in modes:
                module.training = training


def _are_close(saved: dict[str, torch.Tensor], now: dict[str, torch.Tensor]) -> bool:
    try:
        torch.testing.assert_close(now, saved, equal_nan=True, check_dtype=False)
    except AssertionError:
        return False
    return True
