"""Runs Ray Train's `fit()` for one group of workers. The launcher calls `fit` as a Ray task.

The controller and the workers inherit the task's runtime environment. Cancelling the task is Ctrl-C to Ray
Train, which then aborts the run.
"""

import contextlib
import dataclasses
import functools
import traceback
from typing import Any

import ray
import ray.data
import ray.train
from ray.exceptions import RayActorError, RayError
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from guard.launch.backend import GuardBackendConfig
from guard.launch.job_spec import FitFailed, TrainJob
from guard.launch.mailbox import Mailbox
from guard.launch.messages import Unusable
from guard.launch.placement import Placement
from guard.launch.ray_internals import drop_idle_callbacks

# `ray.train` picks its classes on import, and type checkers see those of its old API.
_train: Any = ray.train


def fit(job: TrainJob, placement: Placement, mailbox: Mailbox) -> tuple[FitFailed | None, Any]:
    """Run the job to its end, with no retries. Return why Ray Train gave up, if it did, and its `Result`."""
    trainer = DataParallelTrainer(
        functools.partial(_work, job.work, mailbox),
        backend_config=GuardBackendConfig(mailbox),
        scaling_config=_scaling_config(job, placement),
        run_config=_train.RunConfig(**{**job.run_options, "failure_config": _no_retries()}),
        **job.trainer_options,
    )
    drop_idle_callbacks(trainer, reads_data=job.reads_data)
    try:
        with ray.data.DataContext.current(job.data_context or ray.data.DataContext.get_current()):
            return None, trainer.fit()
    except _train.WorkerGroupError as error:
        return FitFailed(str(error), failed_ranks=tuple(error.worker_failures)), None
    except _train.ControllerError as error:
        return FitFailed(str(error)), None
    except RayActorError:
        return FitFailed("Ray Train's controller died", is_controller_dead=True), None


def _work(work: Any, mailbox: Mailbox) -> Any:
    """Tell the launcher of any error, so that it can take a worker that fails in silence for dead."""
    try:
        return ray.get(work)(mailbox)
    except Exception:
        with contextlib.suppress(RayError):
            mailbox.post(Unusable(traceback.format_exc()))
        raise


def _scaling_config(job: TrainJob, placement: Placement) -> Any:
    selectors = placement.label_selectors(job.scaling_options.get("label_selector"))
    fixed = {"num_workers": placement.workers, "label_selector": selectors}
    return _train.ScalingConfig(**{**job.scaling_options, **fixed})


def _no_retries() -> Any:
    """Restarts are the launcher's. Newer releases of Ray count preemptions apart from other failures."""
    known = {field.name for field in dataclasses.fields(_train.FailureConfig)}
    limits = known & {"max_failures", "max_preemption_failures"}
    return _train.FailureConfig(**dict.fromkeys(limits, 0))
