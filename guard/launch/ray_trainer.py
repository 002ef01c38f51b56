"""Ray Train's trainer as the launcher needs it: with no retries of its own, and in touch with it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import ray
from ray._private.worker import get_dashboard_url
from ray.exceptions import RayError
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback
from ray.train.v2._internal.execution.controller.controller import TrainController
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.train.v2.api.result import Result
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from guard.launch.backend import GuardBackendConfig
from guard.launch.mailbox import Mailbox
from guard.launch.messages import ControllerUp, Ending, Output, Release


@dataclass(frozen=True)
class JobSpec:
    """What the workers are to do."""

    work: Callable[[Mailbox], Any]
    scaling: ScalingConfig
    run_config: RunConfig
    is_private: bool
    """The Ray is the launcher's own."""
    reusable: bool = False
    """A worker can make another attempt."""
    on_output: Callable[[Output], None] = lambda _: None
    trainer_arguments: Mapping[str, Any] = field(default_factory=dict)


class _LauncherLink(ControllerCallback, WorkerGroupCallback):
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox

    def after_controller_start(self, train_run_context: Any) -> None:
        self._mailbox.post(ControllerUp(ray.get_runtime_context().current_actor))

    def before_worker_group_shutdown(self, worker_group: Any) -> None:
        """Ray Train ends all workers as soon as one has died, while the others may be saving."""
        with contextlib.suppress(RayError):
            self._mailbox.post(Ending())
            any(isinstance(order, Release) for order in self._mailbox.orders())


class RayTrainer(DataParallelTrainer):
    """`runtime_env` is for its controller, from which the workers inherit it."""

    def __init__(
        self, spec: JobSpec, scaling: ScalingConfig, mailbox: Mailbox, runtime_env: Mapping[str, Any]
    ) -> None:
        self._runtime_env = runtime_env
        link: Any = _LauncherLink(mailbox)
        run_config: Any = dataclasses.replace(
            spec.run_config,
            failure_config=FailureConfig(max_failures=0, max_preemption_failures=0),  # restarts are ours
            callbacks=[*(spec.run_config.callbacks or ()), link],
        )
        super().__init__(
            functools.partial(spec.work, mailbox),
            backend_config=GuardBackendConfig(),
            scaling_config=scaling,
            run_config=run_config,
            **spec.trainer_arguments,
        )

    def _create_default_callbacks(self) -> list[Any]:
        # Each starts a process. The cleaner asks the dashboard, and without one only delays the end.
        unused = {
            "PlacementGroupCleanerCallback": not get_dashboard_url(),
            "DatasetsCallback": not self.datasets,
        }
        return [each for each in super()._create_default_callbacks() if not unused.get(type(each).__name__)]

    def _initialize_and_run_controller(self, **arguments: Any) -> Result:
        variables = {"RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0"} | get_env_vars_to_propagate()
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor: Any = ray.remote(TrainController)
        controller = actor.options(
            num_cpus=0, scheduling_strategy=here, runtime_env={"env_vars": variables, **self._runtime_env}
        ).remote(**arguments)
        ray.get(controller.run.remote())
        result: Result = ray.get(controller.get_result.remote())
        return result
