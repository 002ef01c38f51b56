"""In an unedited script too, an experiment decides whether a rise of the loss is a fault."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from guard.runs.run_folder import RunFolder
from guard_agents.step.detectors import Detectors
from tests.sharded.test_deepspeed import UNTESTED
from tests.support.layouts import Fsdp, Zero
from tests.support.training import assert_same_bits, batches, mlp, mse, stateful_mlp, whole
from tests.support.unedited import exec_script

pytestmark = pytest.mark.slow


def train(noise=lambda step: 0.0, weight=lambda step: 1.0, rate=lambda step: 0.01, scale=None):
    bare = stateful_mlp()
    model = DistributedDataParallel(bare) if dist.is_initialized() else bare
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=scale is not None)
    data = batches(600, dist.get_rank() if dist.is_initialized() else 0)
    for step in range(300):
        optimizer.param_groups[0]["lr"] = rate(step)
        optimizer.zero_grad()
        for x, y in data[2 * step : 2 * step + 2]:
            loss = mse(model, (x, y + noise(step) * torch.randn_like(y)))
            scaler.scale(weight(step) * loss / 2).backward()
        scaler.step(optimizer)
        scaler.update()
    return [bare.state_dict(), torch.get_rng_state(), mse(bare.eval(), data[0]).item()]


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({"noise": lambda step: 1.0 * (step >= 170)}, 1),
        ({"weight": lambda step: 1 + max(0, step - 150) / 10, "scale": 256.0}, 1),
        ({"noise": lambda step: 1.0 * (step >= 170)}, 2),
    ],
)
def test_a_loss_that_is_meant_to_rise_is_left_alone(tmp_path, options, ranks):
    ended = exec_script(lambda: train(**options), tmp_path, ranks=ranks, plain=True)
    assert ended.actions == [], ended.stderr
    assert any("weights are not to blame" in each.message for each in ended.incidents)
    assert "the loss rose" not in ended.stderr
    assert_same_bits(ended.result, ended.plain)


def forget_earlier_rates():
    """As after a resume. The first cut is then only a halving, and too small."""
    Detectors.rate_at = lambda *_: None


@pytest.mark.parametrize("knows_earlier_rates", [True, False])
def test_a_rise_that_the_earlier_weights_do_not_have_is_rolled_back(tmp_path, knows_earlier_rates):
    def script():
        if not knows_earlier_rates:
            forget_earlier_rates()
        return train(rate=lambda step: min(0.01 * 1.5 ** max(step - 150, 0), 1.0))

    ended = exec_script(script, tmp_path)
    assert "lower_lr" in ended.actions and "the weights have got worse" in ended.stderr, ended.stderr
    was_cut_again = "at the lower learning rate the loss still went" in ended.stderr
    assert was_cut_again != knows_earlier_rates and ended.result[2] < 0.2, ended.stderr


@pytest.mark.parametrize(
    "layout",
    [Fsdp, pytest.param(partial(Zero, 3, **UNTESTED), marks=pytest.mark.extra)],
    ids=["FSDP2", "ZeRO-3"],
)
@pytest.mark.parametrize("is_healthy", [True, False])
def test_a_sharded_model_is_judged_too(tmp_path, layout, is_healthy):
    def script():
        job = layout()
        for step, (x, y) in enumerate(job.data(125 if is_healthy else 150)):
            for group in job.optimizer.param_groups:
                group["lr"] = 0.02 if is_healthy or step < 85 else 1.0
            job.step((x, y + 2 * torch.randn_like(y) * (is_healthy and step >= 85)))
        return job.bits()

    ended = exec_script(script, tmp_path, ranks=2, plain=is_healthy)
    rise = next(each for each in ended.incidents if each.kind == "divergence")
    assert "the weights of step" in rise.message and ("rollback" in rise.actions) != is_healthy, ended.stderr
    if is_healthy:
        assert_same_bits(ended.result, ended.plain)


class Critic(torch.nn.Module):
    """Its loss grows with the values, whose targets it makes in its own `forward`."""

    def __init__(self, stop):
        super().__init__()
        self.value = mlp()
        self.stop = stop

    def forward(self, states):
        goes_on = torch.rand(len(states), 1) > 0.05
        target = 1 + goes_on * self.stop(self.value, states.roll(1, 0))
        return (self.value(states) - target).square().mean()


def detached(value, states):
    return value(states).detach()


@torch.no_grad()
def without_gradient(value, states):
    return value(states)


@pytest.mark.parametrize(
    ("stop", "compiles"), [(detached, False), (without_gradient, False), (detached, True)]
)
def test_a_sharded_model_may_make_its_own_targets(tmp_path, stop, compiles):
    def script():
        model = fully_shard(Critic(stop))
        if compiles:
            model.compile(backend="aot_eager")
        optimizer = torch.optim.Adam(model.parameters(), 4e-3)
        for states, _ in batches(70, dist.get_rank(), size=128):
            optimizer.zero_grad()
            model(states).backward()
            optimizer.step()
        return whole(model.state_dict())

    ended = exec_script(script, tmp_path, ranks=2, plain=True)
    assert not ended.actions and any(
        "targets have probably moved" in each.message for each in ended.incidents
    )
    assert_same_bits(ended.result, ended.plain)


def test_a_model_that_is_sharded_and_compiled_is_rolled_back_when_it_diverges(tmp_path):
    def script():
        model = fully_shard(mlp())
        model.compile(backend="aot_eager")
        optimizer = torch.optim.Adam(model.parameters())
        for step, batch in enumerate(batches(150, dist.get_rank())):
            optimizer.param_groups[0]["lr"] = 0.02 if step < 85 else 2.0
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()

    ended = exec_script(script, tmp_path, ranks=2)
    assert "rollback" in ended.actions, ended.stderr


@pytest.mark.parametrize("compiled", ["model", "loss", "update"])
def test_compiled_code_is_neither_recompiled_nor_run_eagerly(tmp_path, compiled):
    def script():
        graphs, runs = [], []

        def backend(graph, _):
            graphs.append(graph)
            return lambda *inputs: runs.append(1) or graph(*inputs)

        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        parts = {
            "model": model,
            "loss": lambda guess, y: (guess - y).square().mean(),
            "update": optimizer.step,
        }
        torch.compiler.reset()
        parts[compiled] = torch.compile(parts[compiled], backend=backend)
        for step, (x, y) in enumerate(batches(125)):
            if step == 10:
                settled = len(graphs)
            runs.clear()
            optimizer.zero_grad()
            parts["loss"](parts["model"](x), y + torch.randn_like(y) * (step >= 85)).backward()
            parts["update"]()
            assert runs and (step < 10 or len(graphs) == settled)
        return model.state_dict()

    ended = exec_script(script, tmp_path, plain=True)
    assert not ended.actions and "the weights of step" in ended.incidents[0].message, ended.stderr
    assert_same_bits(ended.result, ended.plain)


@pytest.mark.parametrize("factor", [300, 1000])
def test_repeated_rollbacks_give_up_no_sound_weights_and_no_sound_file(tmp_path, factor):
    def script():
        forget_earlier_rates()
        inputs = torch.randn(2048, 16)
        labels = (inputs @ torch.randn(16, 4) + 0.7 * torch.randn(2048, 4)).argmax(1)
        model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
        optimizer = torch.optim.Adam(model.parameters(), 2e-3)
        best = float("inf")
        for step in range(260):
            optimizer.param_groups[0]["lr"] *= factor ** (1 / 12) if 145 <= step < 157 else 1
            rows = torch.randint(2048, (64,))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
            optimizer.step()
            loss = torch.nn.functional.cross_entropy(model(inputs), labels).item()
            if step % 26 == 25 and loss < best:
                best = loss
                torch.save({"model": model.state_dict(), "loss": loss}, "best.pt")
        return best, torch.load("best.pt")["loss"]

    ended = exec_script(script, tmp_path)
    best, in_file = ended.result
    assert ended.actions.count("rollback") >= 2 and in_file == best < 0.53, ended.stderr


def test_a_range_test_of_the_rate_and_the_training_after_it_are_left_alone(tmp_path):
    def script():
        inputs = torch.randn(300, 32, 8)
        model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
        optimizer = torch.optim.Adam(model.parameters())
        start = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        losses = []
        for step, rows in enumerate(inputs):
            if step == 250:
                model.load_state_dict(start[0])
                optimizer.load_state_dict(start[1])
            optimizer.param_groups[0]["lr"] = 1e-6 * 1.075**step if step < 250 else 3e-3
            optimizer.zero_grad()
            loss = (model(rows) - rows[:, :1].sin()).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    ended = exec_script(script, tmp_path, plain=True)
    assert max(ended.plain) > 100 and ended.result == ended.plain and ended.actions == []


def test_the_first_cut_takes_back_a_jump_of_the_schedule(tmp_path):
    ended = exec_script(lambda: train(rate=lambda step: 0.01 if step < 150 else 0.5), tmp_path)
    assert ended.actions == ["rollback", "lower_lr"], ended.stderr
    record = RunFolder(tmp_path / "runs", "job").read_record()
    assert record.overrides.latest.lr_factor == pytest.approx(0.01 / 0.5)


class OwnSign(torch.optim.Optimizer):
    """It is none of torch's, so the guard rehearses its first lowered update."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.0})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
            weight.sub_(mean.lerp_(weight.grad, 0.1).sign(), alpha=self.param_groups[0]["lr"])


def test_the_rehearsal_of_a_remedy_does_not_pass_for_a_write_of_the_script(tmp_path):
    def script():
        forget_earlier_rates()
        model = mlp()
        optimizer = OwnSign(model.parameters())
        optimizer.register_step_post_hook(lambda *_: None)  # what follows the update may then be its write
        for step, batch in enumerate(batches(300, size=64)):
            optimizer.param_groups[0]["lr"] = min(0.005 * 1.5 ** max(step - 150, 0), 1.0)
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()

    exec_script(script, tmp_path)
    first, second, *_ = RunFolder(tmp_path / "runs", "job").read_record().overrides.remedies
    assert second.rolled_back and second.from_step <= first.seen_at + 1


def test_a_habit_of_clearing_the_optimizer_that_begins_with_the_fault_blocks_no_rollback(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        for step, batch in enumerate(batches(200, size=64)):
            optimizer.param_groups[0]["lr"] = 0.01 if step < 120 else 2.0
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
            if step >= 120:
                optimizer.state.clear()

    ended = exec_script(script, tmp_path)
    assert ended.actions[:2] == ["rollback", "lower_lr"], ended.stderr
