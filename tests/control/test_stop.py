"""An operator is told that a run has stopped only once its state is saved."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import typer

from guard.cli.operator import LiveRun
from guard.coordinator.history import load_history
from guard.records import Command, Kind
from tests.support.training import Job, batches, mlp


def stop(dir):
    """Returns the exit code, and the checkpoints that were whole when the operator got the answer."""
    code = 0
    try:
        LiveRun(str(dir), "job").order(Command(verb="stop"), 60, as_json=True)
    except typer.Exit as end:
        code = end.exit_code
    return code, [int(file.parent.name.split("-")[1]) for file in dir.glob("job/checkpoints/*/state.json")]


@contextlib.contextmanager
def unwritable(checkpoints):
    moved = checkpoints.rename(checkpoints.with_name("moved"))
    checkpoints.touch()
    yield
    checkpoints.unlink()
    moved.rename(checkpoints)


def test_a_stop_that_cannot_save_is_refused_and_the_next_one_loses_no_step(tmp_path):
    job = Job(mlp)
    steps = job.watch(tmp_path).train(job.step, batches(50), steps=10**7)
    while not list(tmp_path.glob("job/checkpoints/*/state.json")):
        next(steps)
    with ThreadPoolExecutor() as operator:
        with unwritable(tmp_path / "job/checkpoints"):
            refused = operator.submit(stop, tmp_path)
            while not refused.done():
                next(steps)
        applied = operator.submit(stop, tmp_path)
        list(steps)
    assert refused.result()[0] == 1
    code, saved = applied.result()
    assert (code, max(saved)) == (0, job.run.index)
    history = load_history(tmp_path, "job")
    assert [order.state for order in history.orders] == ["refused", "applied"]
    assert [each.actions for each in job.incidents if each.kind is Kind.COMMAND] == [(), ("halt",)]
    assert Kind.CHECKPOINT_FAILED in [each.kind for each in job.incidents]
    assert Job(mlp).watch(tmp_path).index == job.run.index
