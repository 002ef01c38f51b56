"""An operator's commands on a live job of two real ranks."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.deployment import GUARD, patiently, run
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow

RATE = 0.01


def train_until_stopped(rank, folder):
    """Each accepted step's index, and the learning rate and type that it really ran with."""
    import time

    import torch

    import guard

    torch.manual_seed(0)
    layer, types = torch.nn.Linear(4, 1), []
    layer.register_forward_hook(lambda module, inputs, output: types.append(output.dtype))
    model = guard.prepare(torch.nn.Sequential(layer))
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    batches = torch.randn(2, 50, 32, 5)[rank].unbind()

    def train_step(batch):
        optimizer.zero_grad()
        loss = (model(batch[:, :4]) - batch[:, 4:]).square().mean()
        loss.backward()
        before = layer.bias.item()
        optimizer.step()
        rate = (before - layer.bias.item()) / layer.bias.grad.item()
        return {"loss": loss, "rate": rate, "bf16": float(types.pop() == torch.bfloat16)}

    seen = []
    watched = guard.watch(model, optimizer, name="job", dir=folder, config={"checkpoint": {"every": 40}})
    for step in watched.train(train_step, batches, steps=8000):
        seen.append((step.index, step.metrics["rate"], bool(step.metrics["bf16"])))
        time.sleep(0.01 * (1 + rank))  # ranks out of step with each other must still act together
    return seen, layer.weight.tolist()


def operate(folder):
    def guard(*arguments, check=True):
        return run(*GUARD, *arguments, "--dir", folder, "--name", "job", check=check).stdout

    def status_once_healthy():
        runs = json.loads(guard("status", "--json", check=False) or "[]")
        return runs and runs[0]["healthy_checkpoint"] and runs[0]

    try:
        said = {"status": patiently(status_once_healthy)}
        said["set"] = json.loads(guard("set", "--lr-factor", "0.25", "--precision", "bf16", "--json"))
        said["report"] = json.loads(guard("report", "--json"))
        said["rollback"] = json.loads(guard("rollback", "--json"))
        said["table"] = guard("status")
    finally:
        stop = guard("stop", check=False)
    return said | {"stop": stop, "last report": json.loads(guard("report", "--json"))}


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("operating"))
    with ThreadPoolExecutor() as pool:
        operator = pool.submit(operate, folder)
        ranks = on_ranks(2, train_until_stopped, folder, timeout=200)
        return operator.result(), ranks


def test_status_shows_both_ranks_and_then_the_overrides(session):
    said, _ = session
    assert (said["status"]["state"], said["report"]["state"]) == ("running", "running")
    assert [rank["rank"] for rank in said["status"]["ranks"]] == [0, 1]
    assert "lr x0.25, bf16" in said["table"]


def test_set_takes_effect_on_both_ranks_at_the_step_that_it_names(session):
    said, ranks = session
    order = said["set"]
    assert (order["state"], order["confirmed"]) == ("applied", 2)
    for seen, _ in ranks:
        before, after = seen[order["step"] - 1 : order["step"] + 1]
        assert before == (order["step"] - 1, pytest.approx(RATE, rel=0.1), False)
        assert after == (order["step"], pytest.approx(RATE / 4, rel=0.1), True)


def test_rollback_takes_both_ranks_to_the_step_that_it_names_and_keeps_the_overrides(session):
    said, ranks = session
    order = said["rollback"]
    assert (order["state"], order["confirmed"]) == ("applied", 2)
    first, second = ([index for index, *_ in seen] for seen, _ in ranks)
    assert first == second
    [back] = (place for place in range(1, len(first)) if first[place] != first[place - 1] + 1)
    assert first[back] == order["step"] < first[back - 1]
    for seen, _ in ranks:
        assert seen[back][1:] == (pytest.approx(RATE / 4, rel=0.1), True)


def test_stop_ends_both_ranks_at_the_step_that_it_names_with_their_state_saved(session):
    said, ((seen, weights), (other_seen, other_weights)) = session
    step, report = seen[-1][0] + 1, said["last report"]
    assert f"Took effect at step {step} (2 of 2 ranks confirmed)" in said["stop"]
    assert (other_seen[-1][0] + 1, other_weights) == (step, weights)
    assert report["state"] == "stopped"
    assert step in {
        each["step"] for each in report["checkpoints"] if each["state"] in ("verified", "healthy")
    }
    assert [each["kind"] for each in report["incidents"]].count("command") == 3
