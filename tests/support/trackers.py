"""Real trackers that keep to local files, and readers of what they wrote."""

import json
import struct
from collections import defaultdict

import pytest


def read_events(folder):
    """The steps and values of each scalar and text."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    series = defaultdict(list)
    for path in sorted(folder.rglob("*tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                text = b"".join(value.tensor.string_val).decode()
                series[value.tag.removesuffix("/text_summary")].append(
                    (event.step, text or value.simple_value)
                )
    return dict(series)


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}
    settings |= {"BASE_URL": "http://127.0.0.1:9", "X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}
    settings |= dict.fromkeys(("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path))
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def read_wandb(folder):
    """The rows and alerts of the one offline run. Its file is a LevelDB log of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    content, place, pending, records = path.read_bytes(), 7, b"", []
    while place + 7 <= len(content):
        if (left := -place % 2**15) and left < 7:
            place += left
            continue
        _, length, part = struct.unpack_from("<IHB", content, place)
        pending, place = pending + content[place + 7 : place + 7 + length], place + 7 + length
        if part in (1, 4):
            records.append(Record.FromString(pending))
            pending = b""
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        | {"_step": record.history.step.num}
        for record in records
        if record.HasField("history")
    ]
    return rows, [record.alert for record in records if record.HasField("alert")]


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    module = pytest.importorskip("mlflow")
    module.set_tracking_uri((tmp_path / "mlruns").as_uri())
    module.set_experiment("guarded")
    yield module
    module.end_run()


def read_mlflow(mlflow):
    """The metrics and tags of the one run."""
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    histories = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    return {
        key: [(each.step, each.value) for each in points] for key, points in histories.items()
    }, run.data.tags
