"""Ray's TorchTrainer, with the guard's coordinator and restarts around it."""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

from ray.train.constants import DEFAULT_STORAGE_PATH
from ray.train.torch import TorchConfig
from ray.train.v2.api.config import RunConfig
from ray.train.v2.api.exceptions import WorkerGroupError
from ray.train.v2.api.result import Result
from ray.train.v2.torch.torch_trainer import TorchTrainer

from guard.config import ConfigSource
from guard.errors import UsageError
from guard.launch.arguments import new_assignment
from guard.launch.connection import connect_to_ray
from guard.launch.exits import WorkerFailed
from guard.launch.function_worker import call_function
from guard.launch.ray_trainer import JobSpec
from guard.launch.supervision import supervise
from guard.records.base import new_id

logger = logging.getLogger(__name__)

_NAME_THAT_RAY_MADE_UP = re.compile(r"ray_train_run-[\d_-]+")


class GuardedTrainer(TorchTrainer):
    """Takes the arguments of `TorchTrainer`, plus `guard_config`.

    The training function calls `guard.watch` and `run.train`. The name and the storage path of `run_config`,
    where given, are the run's name and folder. Its `failure_config` is not used: the guard restarts dead and
    hung workers within `max_restarts`, and never retries an error in the function.
    """

    # Ray annotates these with the classes of its old API.
    run_config: Any
    scaling_config: Any

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        guard_config: ConfigSource = None,
        **arguments: Any,
    ) -> None:
        super().__init__(train_loop_per_worker, **arguments)
        if type(self.backend_config) is not TorchConfig:
            raise UsageError(f"GuardedTrainer supports TorchConfig, not {type(self.backend_config).__name__}")
        self._assignment = new_assignment(*_name_and_dir(self.run_config), guard_config)

    def fit(self) -> Result:
        """Raises `guard.Halted`, or Ray's `WorkerGroupError` for an error in the function."""
        torch_config: Any = self.backend_config
        with connect_to_ray(None, quiet=False) as is_private:
            spec = JobSpec(
                work=functools.partial(
                    call_function, self._get_train_func(), torch_config.backend, torch_config.timeout_s
                ),
                scaling=self.scaling_config,
                run_config=self.run_config,
                is_private=is_private,
                trainer_arguments={
                    "datasets": self.datasets,
                    "dataset_config": self.data_config,
                    "validation_config": self.validation_config,
                },
            )
            try:
                return supervise(spec, self._assignment.replace(job=new_id()))
            except WorkerFailed as error:
                raise WorkerGroupError(str(error), {error.exit.rank: error}) from None


def _name_and_dir(run_config: RunConfig) -> tuple[str | None, str | None]:
    name = None if _NAME_THAT_RAY_MADE_UP.fullmatch(run_config.name or "") else run_config.name
    if run_config.storage_filesystem is not None:
        logger.warning(
            "the guard cannot use a storage_filesystem: it keeps the run in the `dir` of guard.watch"
        )
        return name, None
    return name, None if run_config.storage_path == DEFAULT_STORAGE_PATH else run_config.storage_path
