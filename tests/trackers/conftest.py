from tests.support.trackers import mlflow, wandb  # noqa: F401
