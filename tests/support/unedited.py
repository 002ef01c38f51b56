"""Runs a function as `guard exec` would run a script, in forked processes that have imported torch."""

import contextlib
import io
import os
import sys
from typing import Any, NamedTuple

import cloudpickle
import torch.distributed as dist
from wrapt import register_post_import_hook

import guard
from guard.runs.assignment import ASSIGNMENT_VARIABLE, Assignment
from guard.runs.run_folder import RunFolder
from tests.support.ranks import on_ranks
from tests.support.training import seed_everything


class Ended(NamedTuple):
    plain: Any
    """What the script returned without the guard, if that was asked for."""
    result: Any
    """What it returned, or the `Halted` or `SystemExit` that ended it."""
    stderr: str
    incidents: list

    @property
    def actions(self):
        return [str(action) for incident in self.incidents for action in incident.actions]


def exec_script(script, folder, *, ranks=1, config=None, plain=False, backend="gloo"):
    """Rank 0's end. `plain` may be another script, to be run without the guard.

    One rank has a process group only on NCCL.
    """

    def on_rank(rank):
        from guard_agents.adapters.deepspeed import hooks as deepspeed
        from guard_agents.frontends.unedited import hooks

        os.chdir(folder)
        if ranks == 1 and backend == "gloo":
            dist.destroy_process_group()
        seed_everything(0)
        expected = plain and (script if plain is True else plain)()
        assignment = Assignment(name="job", default_name="", job="a", config=config or {}, supervised=False)
        os.environ[ASSIGNMENT_VARIABLE] = assignment.model_dump_json()
        hooks.install()
        register_post_import_hook(deepspeed.install, "deepspeed.runtime.engine")
        seed_everything(0)
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            try:
                result = script()
            except (guard.Halted, SystemExit) as end:
                result = end
            hooks.current_script().close()
        return expected, result, stderr.getvalue()

    cloudpickle.register_pickle_by_value(sys.modules[script.__module__])
    ended = on_ranks(ranks, on_rank, backend=backend)[0]
    record = RunFolder(folder / "runs", "job").read_record()
    return Ended(*ended, list(record.incidents) if record else [])
