"""Hand-written loops that have never heard of the guard."""

import contextlib
import copy
import gc
import os
import re
import subprocess
import sys
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import guard
from guard.coordinator.history import load_history
from tests.support.training import NAN, Job, assert_same_bits, batches, layers, mlp, mse, stateful_mlp, whole
from tests.support.unedited import exec_script


def is_finite(*modules):
    return all(
        bool(each.isfinite().all()) for module in modules for each in whole(module.state_dict()).values()
    )


def loop(bad=(), left_out=(), wrap=lambda model: model, scale=None, fused=None, net=stateful_mlp):
    """Accumulation, clipping, a scheduler, an evaluation and an EMA."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    model = wrap(bare := net())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=fused)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=scale is not None)
    data = batches(60, rank)
    for step in range(30):
        buffers = copy.deepcopy(dict(bare.named_buffers()))
        for x, y in data[2 * step : 2 * step + 2]:
            loss = mse(model, (x * NAN if step in bad and rank == 0 else x, y)) / 2
            scaler.scale(loss).backward()
        if step in left_out:
            bare.load_state_dict(buffers, strict=False)
        else:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        if step % 10 == 9:
            with torch.no_grad():
                mse(model.eval(), data[0])
            model.train()
    return [whole(bare.state_dict()), whole(optimizer.state_dict()["state"]), torch.get_rng_state()]


SHAPES = {
    "plain": ({}, 1),
    "scaler": ({"scale": 2.0**10}, 1),
    "fused scaler": ({"scale": 2.0**10, "fused": True}, 1),
    "compiled": ({"wrap": lambda model: torch.compile(model, backend="aot_eager")}, 1),
    "ddp": ({"wrap": DistributedDataParallel}, 2),
    "fsdp2": ({"wrap": fully_shard, "net": mlp}, 2),
}


@pytest.mark.parametrize("shape", ["plain", "ddp"])
def test_a_healthy_run_keeps_its_bits_and_hears_one_line(tmp_path, shape):
    options, ranks = SHAPES[shape]
    ended = exec_script(lambda: loop(**options), tmp_path, ranks=ranks, plain=True)
    assert_same_bits(ended.result, ended.plain)
    (line,) = (each for each in ended.stderr.splitlines() if each.startswith("guard"))
    assert "Sequential (241 trainable parameters), AdamW, a scheduler" in line and "as run job" in line
    assert "Mode:   repair" in ended.stderr and "Limits: " in ended.stderr
    assert ended.incidents == []


@pytest.mark.parametrize("shape", SHAPES)
def test_a_bad_batch_costs_its_update_and_nothing_else(tmp_path, shape):
    options, ranks = SHAPES[shape]
    ended = exec_script(
        lambda: loop(bad={12}, **options), tmp_path, ranks=ranks, plain=lambda: loop(left_out={12}, **options)
    )
    assert_same_bits(ended.result, ended.plain)
    assert [(each.step, each.actions) for each in ended.incidents] == [(12, ("skip",))]


def test_a_bad_first_batch(tmp_path):
    ended = exec_script(lambda: loop(bad={0}), tmp_path, plain=lambda: loop(left_out={0}))
    assert_same_bits(ended.result, ended.plain)


@pytest.mark.parametrize("has_own_group", [False, True])
def test_ranks_that_average_by_hand_veto_together(tmp_path, has_own_group):
    def script():
        group = dist.new_group([0, 1]) if has_own_group else None
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for step, batch in enumerate(batches(12, dist.get_rank())):
            optimizer.zero_grad()
            mse(model, batch).backward()
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad, group=group)
            if (step, dist.get_rank()) == (7, 1):
                model.fc1.bias.grad[0] = NAN
            optimizer.step()
        weights = [torch.empty(24) for _ in range(2)]
        dist.all_gather(weights, model.fc1.bias.detach())
        return torch.equal(*weights)

    ended = exec_script(script, tmp_path, ranks=2)
    assert (ended.result, ended.actions) == (True, ["skip"])


def test_no_finite_gradient_is_vetoed(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        for step, batch in enumerate(batches(70)):
            optimizer.zero_grad()
            model.fc2.weight.register_hook(lambda gradient: gradient * 1e5) if step == 60 else None
            mse(model, (batch[0], batch[1] * (1e5 if step == 40 else 1))).backward()
            optimizer.step()
        return model.state_dict()

    ended = exec_script(script, tmp_path, plain=True)
    assert_same_bits(ended.result, ended.plain)
    assert ended.actions == []


def gan(bad=(), critic_steps=1):
    generator, critic = layers(fc=nn.Linear(3, 6)), stateful_mlp()
    for_critic, for_generator = (torch.optim.Adam(each.parameters(), 1e-3) for each in (critic, generator))
    for step, (real, _) in enumerate(batches(25)):
        fake = generator(torch.randn(24, 3))
        for _ in range(critic_steps):
            critic.zero_grad()
            nn.BCELoss()(critic(real * NAN if step in bad else real).sigmoid(), torch.ones(24, 1)).backward()
            F.softplus(critic(fake.detach())).mean().backward()
            for_critic.step()
        generator.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        for_generator.step()
    return [generator.state_dict(), critic.state_dict(), is_finite(generator, critic)]


@pytest.mark.parametrize("critic_steps", [1, 3])
def test_one_round_of_all_optimizers_is_a_step(tmp_path, critic_steps):
    ended = exec_script(lambda: gan({9}, critic_steps), tmp_path)
    assert ended.result[2] and [(each.step, each.actions) for each in ended.incidents] == [(9, ("skip",))]


def test_a_healthy_gan_keeps_its_bits(tmp_path):
    ended = exec_script(gan, tmp_path, plain=True)
    assert_same_bits(ended.result, ended.plain)


def test_a_hidden_state_that_carries_a_bad_batch_is_left_alone_and_the_run_halts(tmp_path):
    def script():
        model, hidden = nn.GRU(6, 1), torch.zeros(1, 1)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        with pytest.raises(guard.Halted):
            for step, (x, y) in enumerate(batches(20)):
                output, hidden = model(x * NAN if step == 8 else x, hidden.detach())
                optimizer.zero_grad()
                F.mse_loss(output, y).backward()
                optimizer.step()
        return bool(hidden.isnan().all()), is_finite(model)

    ended = exec_script(script, tmp_path)
    assert ended.result == (True, True) and set(ended.actions) == {"skip", "halt"}
    assert ended.incidents[-1].phase == "input"


def test_an_optimizer_that_never_steps_is_not_waited_for(tmp_path):
    def script():
        spare = torch.optim.SGD(mlp().parameters(), 0.1)
        return loop(bad={20}), spare.defaults

    ended = exec_script(script, tmp_path, plain=lambda: (mlp(), loop(left_out={20}))[1])
    assert_same_bits(ended.result[0], ended.plain)
    assert [incident.step for incident in ended.incidents if incident.actions] == [20]


def test_a_divergence_takes_back_the_weights_the_averages_and_the_saved_file(tmp_path):
    def script():
        model = mlp()
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.97))
        shadow = {name: value.clone() for name, value in model.state_dict().items()}
        kept, masks = copy.deepcopy(model), [torch.ones_like(each) for each in model.parameters()]
        idle = {name: value.clone() for name, value in model.state_dict().items()}
        optimizer = torch.optim.SGD(model.parameters(), 0.03)
        data, rates = batches(420), []
        for step, batch in enumerate(data):
            optimizer.param_groups[0]["lr"] = 0.03 if step < 300 else 1.0
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
            rates.append(optimizer.param_groups[0]["lr"])
            average.update_parameters(model)
            for name, value in model.state_dict().items():
                shadow[name].lerp_(value, 0.03)
                if step >= 150:
                    idle[name].lerp_(value, 0.03)
            if step == 20:
                late = [each.detach().clone() for each in model.parameters()]
            for mean, weight in zip(late, model.parameters(), strict=True) if step >= 20 else ():
                mean.lerp_(weight.detach(), 0.03)
            if step in (100, 200, 301):
                kept.load_state_dict(model.state_dict())
                masks[0][step // 100] = 0
                on_purpose = copy.deepcopy([kept.state_dict(), masks])
            if step % 3 == 0:
                torch.save(model.state_dict(), "last.pt")
        assert_same_bits([kept.state_dict(), masks], on_purpose)
        losses, late = [], dict(zip(shadow, late, strict=True))
        averages = [average.module.state_dict(), shadow, idle, late]
        for state in (model.state_dict(), *averages, torch.load("last.pt")):
            (judge := mlp()).load_state_dict(state)
            losses.append(mse(judge, data[0]).item())
        return losses, set(rates), sorted(each.name for each in tmp_path.iterdir())

    ended = exec_script(script, tmp_path)
    losses, rates, files = ended.result
    assert max(losses) < 0.3 and rates == {0.03, 1.0} and files == ["last.pt", "last.pt.rejected", "runs"], (
        ended.stderr
    )
    assert {"rollback", "lower_lr"} <= set(ended.actions)
    assert "not rewound" in ended.stderr and "Put back the earlier" in ended.stderr
    assert not list(tmp_path.rglob(".guard-*"))


class Root(nn.Module):
    def forward(self, hidden):
        return hidden + (hidden * 0).sqrt()


class WithAverage(nn.Module):
    """It holds the model, as the wrappers of EMA libraries do, and catches up with it every ten steps."""

    def __init__(self, model):
        super().__init__()
        self.online = model
        self.average = copy.deepcopy(model).requires_grad_(False)
        self.register_buffer("step", torch.tensor(0))

    def update(self):
        self.step += 1
        if self.step % 10 == 0:
            for mean, weight in zip(self.average.parameters(), self.online.parameters(), strict=True):
                mean.lerp_(weight.detach(), 0.5)


def test_a_warm_up_that_goes_on_past_a_fault_is_cut_from_the_rate_at_which_that_began(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 2.5)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.002, total_iters=400)
        for batch in batches(400):
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
            scheduler.step()

    first = next(each for each in exec_script(script, tmp_path).incidents if "rollback" in each.actions)
    assert float(re.search(r"learning rate to ([\d.]+) times", first.message)[1]) < 0.45


def test_data_that_was_bad_before_a_rise_of_the_loss_is_not_put_down_to_the_rate(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step, (x, y) in enumerate(batches(200)):
            optimizer.zero_grad()
            is_bad = step > 70 and step % 3 == 0
            mse(model, (x * NAN if is_bad else x, y if step < 130 else -3 * y)).backward()
            optimizer.step()

    ended = exec_script(script, tmp_path)
    assert "skip" in ended.actions and "lower_lr" not in ended.actions


def test_a_cut_for_a_jump_of_the_rate_ends_with_that_jump(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.03)
        moves = []
        for step, batch in enumerate(batches(330)):
            optimizer.param_groups[0]["lr"] = 1.0 if 200 <= step < 300 else 0.03
            optimizer.zero_grad()
            mse(model, batch).backward()
            before = model.fc2.bias.clone()
            optimizer.step()
            if step == 329:
                moves = (before - model.fc2.bias) / model.fc2.bias.grad
        return moves.item()

    ended = exec_script(script, tmp_path)
    assert "lower_lr" in ended.actions and ended.result == pytest.approx(0.03, rel=0.1)


def test_a_wrappers_average_goes_back_while_its_step_counter_goes_on(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        wrapper = WithAverage(model)
        data = batches(260)
        data[40][0][0, 0] = NAN
        for step, batch in enumerate(data):
            optimizer.param_groups[0]["lr"] = 3.0 if 160 <= step < 180 else 0.01
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
            wrapper.update()
        return int(wrapper.step), mse(wrapper.average, data[0]).item()

    ended = exec_script(script, tmp_path)
    steps, loss = ended.result
    assert ended.actions[:2] == ["skip", "rollback"], ended.stderr
    assert steps == 260
    assert loss < 0.1


def test_a_file_saved_just_before_a_blow_up_stays(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for step, batch in enumerate(batches(130)):
            if step in (50, 100):
                torch.save({"model": model.state_dict(), "step": step}, "best.pt")
            optimizer.param_groups[0]["lr"] = 20.0 if 100 <= step < 104 else 0.01
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
        return torch.load("best.pt")["step"]

    ended = exec_script(script, tmp_path)
    assert "rollback" in ended.actions, ended.stderr
    assert ended.result == 100
    assert [path.name for path in tmp_path.glob("best*")] == ["best.pt"]


def test_a_metric_that_is_nan_costs_no_checkpoint_whatever_its_shape(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        for step, batch in enumerate(batches(3)):
            mse(model, batch).backward()
            optimizer.step()
            scores = torch.full_like(model.fc1.bias, NAN)
            torch.save({"model": model.state_dict(), "step": step, "scores": scores}, "nested.pt")
            torch.save({**model.state_dict(), "step": step, "scores": scores}, "flat.pt")
        return [torch.load(name)["step"] for name in ("nested.pt", "flat.pt")]

    assert exec_script(script, tmp_path).result == [2, 2]


def test_a_buffer_that_the_script_sets_outlasts_a_skip_and_a_rollback(tmp_path):
    def script():
        model = stateful_mlp()
        model.register_buffer("temperature", torch.ones(()))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        data = batches(140)
        data[30][0][0, 0] = NAN
        for step, batch in enumerate(data):
            if step in (30, 101):
                model.temperature.mul_(0.5)
            optimizer.param_groups[0]["lr"] = 50.0 if 100 <= step < 104 else 0.01
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
        return model.temperature.item(), model.norm.running_var.max().item()

    ended = exec_script(script, tmp_path)
    temperature, variance = ended.result
    assert ended.actions[:2] == ["skip", "rollback"], ended.stderr
    assert temperature == 0.25
    assert variance < 10


class Lookahead(torch.optim.Optimizer):
    """Like those of several libraries, it never calls `Optimizer.__init__`, so no hook ever sees it."""

    def __init__(self, inner):
        self.inner = inner
        self.param_groups = inner.param_groups
        self.state = {weight: {"slow": weight.detach().clone()} for weight in inner.param_groups[0]["params"]}
        self.steps = 0

    def step(self):
        self.inner.step()
        self.steps += 1
        if self.steps % 5 == 0:
            for weight, slots in self.state.items():
                weight.data.copy_(slots["slow"].lerp_(weight.data, 0.5))


def test_a_rollback_takes_back_the_slow_weights_of_a_wrapper(tmp_path):
    def script():
        model = mlp()
        optimizer = Lookahead(torch.optim.Adam(model.parameters(), 0.01))
        data = batches(200)
        for step, batch in enumerate(data):
            optimizer.param_groups[0]["lr"] = 20.0 if 150 <= step < 155 else 0.01
            model.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
        return mse(model, data[0]).item()

    ended = exec_script(script, tmp_path)
    assert ended.actions == ["rollback", "lower_lr"], ended.stderr
    assert ended.result < 0.1


def test_a_fault_on_every_step_ends_in_an_explained_halt(tmp_path):
    def script():
        model = layers(fc1=nn.Linear(6, 4), root=Root(), fc2=nn.Linear(4, 1))
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in batches(30):
            with contextlib.suppress(Exception):  # as a script does that goes on whatever went wrong
                optimizer.zero_grad()
                mse(model, batch).backward()
                optimizer.step()

    ended = exec_script(script, tmp_path)
    halt = ended.incidents[-1]
    assert (halt.operation, halt.where, halt.phase) == ("sqrt", "root", "backward") and "halt" in halt.actions
    assert halt.source.endswith(f":{Root.forward.__code__.co_firstlineno + 1}") and "epsilon" in halt.message
    assert ended.result.code == 1 and "lower_lr" not in ended.actions


def test_a_halt_ends_only_its_own_training(tmp_path):
    def script():
        with pytest.raises(guard.Halted):
            loop(bad=range(30))
        torch.manual_seed(0)
        return loop(bad={12})

    ended = exec_script(script, tmp_path, plain=lambda: loop(left_out={12}))
    assert_same_bits(ended.result, ended.plain)


def test_a_container_is_vetoed_and_cut_although_its_model_is_frozen_out_of_sight(tmp_path):
    class Container(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups[0]["params"], {"lr": 5.0})
            self.optimizers = [inner]

        def step(self, closure):
            return self.optimizers[0].step(closure)

    def script():
        model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 1))
        optimizer, rates = Container(inner := torch.optim.SGD(model.parameters(), 0.02, 0.5)), []
        inner.register_step_post_hook(lambda *_: rates.append(inner.param_groups[0]["lr"]))
        gc.freeze()
        frozen = gc.get_freeze_count()

        def closure():
            model.zero_grad()
            mse(model, (x * NAN if step == 5 else x, y)).backward()

        for step, (x, y) in enumerate(batches(130)):  # noqa: B007
            inner.param_groups[0]["lr"] = 0.02 if step < 60 else 1.6
            optimizer.step(closure)
        return is_finite(model), rates[-1], gc.get_freeze_count() <= frozen

    ended = exec_script(script, tmp_path)
    is_sound, rate, is_still_frozen = ended.result
    assert ended.actions[0] == "skip" and "lower_lr" in ended.actions, ended.stderr
    assert is_sound and rate <= 1.6 / 2 and is_still_frozen


def test_compiled_code_is_not_run_eagerly_to_trace_a_fault(tmp_path):
    def wrap(model):
        def refuse_to_run_eagerly(module, _):
            assert torch.compiler.is_compiling()

        model.fc1.register_forward_pre_hook(refuse_to_run_eagerly)
        return torch.compile(model, backend="eager")

    assert exec_script(lambda: loop(bad={5, 7, 9}, wrap=wrap), tmp_path).actions == ["skip"] * 3


def test_a_fault_that_recurs_is_traced_to_its_line(tmp_path):
    ended = exec_script(lambda: loop(bad={5, 11, 17}), tmp_path)
    assert ended.actions == ["skip"] * 3
    assert [each.source is not None for each in ended.incidents] == [False, False, True]


def test_an_update_that_spoils_the_weights_is_rolled_back(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.03)
        for step, batch in enumerate(batches(30)):
            optimizer.param_groups[0]["lr"] = NAN if step == 20 else 0.03
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
        return is_finite(model)

    ended = exec_script(script, tmp_path)
    assert (ended.result, ended.actions) == (True, ["rollback"])


def test_the_scripts_own_saves(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.03)
        mse(model, batches(1)[0]).backward()
        optimizer.step()
        torch.save({"model": model.state_dict()}, "model.pt")
        good = (tmp_path / "model.pt").read_bytes()
        with pytest.raises(Exception, match="pickle"):
            torch.save({"model": model.state_dict(), "hook": lambda: None}, "model.pt")
        torch.save({"model": {key: value * NAN for key, value in model.state_dict().items()}}, "model.pt")
        for _ in range(2):
            torch.save({"accuracy of each class": torch.full((7,), NAN)}, "metrics.pt")
        return good

    ended = exec_script(script, tmp_path)
    assert (tmp_path / "model.pt").read_bytes() == ended.result
    assert sorted(each.name for each in tmp_path.iterdir()) == [
        "metrics.pt",
        "model.pt",
        "model.pt.rejected",
        "runs",
    ]
    assert [each.kind for each in ended.incidents] == ["checkpoint_damaged"]


def test_a_bad_model_that_is_saved_to_an_open_file(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.03)
        mse(model, batches(1)[0]).backward()
        optimizer.step()
        for factor in (1, NAN):
            model.fc1.weight.data *= factor
            with (tmp_path / "model.pt").open("wb") as file:
                torch.save(model, file)

    assert "Put back the earlier" in exec_script(script, tmp_path).stderr
    assert is_finite(torch.load(tmp_path / "model.pt", weights_only=False))


def test_each_fold_is_a_run_and_is_freed_when_the_script_drops_it(tmp_path):
    def script():
        made = []
        for _ in range(2):
            loop(bad={12}, net=lambda: made.append(weakref.ref(model := stateful_mlp())) or model)
            gc.collect()
        return [each() for each in made]

    ended = exec_script(script, tmp_path)
    assert ended.result == [None, None] and ended.stderr.count("Skipped the update") == 2
    assert sorted(each.name for each in (tmp_path / "runs").iterdir()) == ["job", "job-2"]


def test_a_second_start_from_the_top_forgets_the_first_ones_remedies(tmp_path):
    def script(lr):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr)
        for batch in batches(60):
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
        return model.state_dict()

    assert "lower_lr" in exec_script(lambda: script(1.5), tmp_path).actions
    ended = exec_script(lambda: script(0.02), tmp_path, plain=True)
    assert_same_bits(ended.result, ended.plain)
    assert ended.incidents[-1].kind == "new_start"


def test_where_the_guard_cannot_work_it_says_so_and_steps_aside(tmp_path):
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked" / "runs").write_text("a file")

    def script():
        os.chdir(tmp_path / "blocked")
        return loop()

    ended = exec_script(script, tmp_path, plain=True)
    assert_same_bits(ended.result, ended.plain)
    assert "goes on unguarded" in ended.stderr


def test_ranks_with_uneven_inputs_are_left_alone(tmp_path):
    def script():
        model = DistributedDataParallel(mlp())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with model.join():
            for batch in batches(3 + 2 * dist.get_rank()):
                mse(model, batch).backward()
                optimizer.step()
        return "done"

    ended = exec_script(script, tmp_path, ranks=2)
    assert ended.result == "done" and "different numbers of steps" in ended.stderr


def test_a_script_that_calls_the_guard_is_guarded_once(tmp_path):
    def script():
        data = batches(10)
        data[4][0][0, 0] = NAN
        job = Job()
        job.guarded(None, data)
        return job.indices

    ended = exec_script(script, tmp_path)
    assert ended.result == [0, 1, 2, 3, 5, 6, 7, 8, 9] and "guarding" not in ended.stderr
    assert [each.message.endswith("preprocessing.") for each in ended.incidents] == [True]


def test_a_training_before_the_scripts_own_guard_gives_up_the_name(tmp_path):
    def script():
        Job().plain(batches(12))
        job = Job()
        job.guarded(None, batches(10))
        return job.indices

    assert exec_script(script, tmp_path).result == list(range(10))
    assert exec_script(script, tmp_path).result == []  # it has resumed its own run, which was complete
    assert sorted(each.name for each in (tmp_path / "runs").iterdir()) == ["job", "job-plain"]


def test_an_idle_script_hangs_and_a_busy_one_does_not(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step, batch in enumerate(batches(8)):
            mse(model, batch).backward()
            optimizer.step()
            until = time.monotonic() + 4 * (step == 2)
            while time.monotonic() < until:
                mse(model, batch)
            time.sleep(7 * (step == 5))
        time.sleep(1.5)

    exec_script(script, tmp_path, config={"hang_timeout": 2})
    assert [(each.kind, each.step) for each in load_history(tmp_path / "runs", "job").incidents] == [
        ("hang", 6)
    ]


def test_a_divergence_points_to_the_gradients_that_were_never_cleared(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.03)
        for step, batch in enumerate(batches(150)):
            optimizer.param_groups[0]["lr"] = 0.001 if step < 80 else 3.0
            mse(model, batch).backward()
            optimizer.step()

    rollback = next(each for each in exec_script(script, tmp_path).incidents if "rollback" in each.actions)
    assert "fix that mistake first" in rollback.message


def test_an_operator_stops_the_script(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        for step, batch in enumerate(batches(20) * 200):
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
            time.sleep(0.02)
            if step == 3:
                subprocess.Popen([sys.executable, "-m", "guard", "stop", "--name", "job"])

    ended = exec_script(script, tmp_path)
    assert ended.result.code == 0 and ended.actions == ["halt"]
    assert guard.load(tmp_path / "runs" / "job", mlp()).warnings == []
