"""MLflow."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from guard_agents.trackers.tracker import Entry, Tracker

_LONGEST_TAG = 5000
_MOST_NUMBERED_TAGS = 99


class MLflow(Tracker):
    """Metrics, and incidents as tags, which need no artifact store."""

    name = "MLflow"

    def __init__(self, client: Callable[[], Any], run_id: str) -> None:
        """Making the `client` may connect to a database."""
        self._client, self._run_id = client, run_id

    @classmethod
    def active(cls) -> Self | None:
        """MLflow keeps one for each thread."""
        mlflow = sys.modules.get("mlflow")
        if mlflow is None or not hasattr(mlflow, "active_run") or (run := mlflow.active_run()) is None:
            return None
        return cls(partial(mlflow.MlflowClient, mlflow.get_tracking_uri()), run.info.run_id)

    def write(self, entry: Entry) -> None:
        entities, now = sys.modules["mlflow.entities"], int(time.time() * 1000)
        metrics = [entities.Metric(key, value, now, entry.step) for key, value in entry.scalars.items()]
        number, keys = entry.scalars["guard/incidents"], ["guard/last_incident"]
        if number <= _MOST_NUMBERED_TAGS:
            keys.append(f"guard/incident_{number:02.0f}")
        tags = [entities.RunTag(key, str(entry.incident)[:_LONGEST_TAG]) for key in keys if entry.incident]
        self._client().log_batch(self._run_id, metrics=metrics, tags=tags)
