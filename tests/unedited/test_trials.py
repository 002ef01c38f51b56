"""Precision and pruning as remedies of a hand-written loop, whose next steps are the experiment."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import guard
from tests.support.training import NAN, assert_same_bits, batches, mlp, mse
from tests.support.unedited import exec_script

STEPS = 40


def train(model, loss_of, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-2)
    losses = []
    for step, batch in enumerate(batches(STEPS)):
        optimizer.zero_grad()
        loss = loss_of(step, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def loud_net():
    """Its second layer gives values beyond the range of fp16."""
    model = nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 1))
    with torch.no_grad():
        model[0].weight.mul_(1000)
        model[1].weight.mul_(1000)
    return model


def in_half(model, batch, dtype=torch.float16):
    with torch.autocast("cpu", dtype):
        return F.mse_loss(model(batch[0]).float(), batch[1])


def cures(ended):
    return [str(action) for action in ended.actions if action not in ("skip", "rollback")]


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_overflow_in_fp16_is_cured_by_bf16(tmp_path, ranks):
    def script():
        model = loud_net() if ranks == 1 else DistributedDataParallel(loud_net())
        return train(model, lambda _, batch: in_half(model, batch))

    ended = exec_script(script, tmp_path, ranks=ranks)
    assert cures(ended) == ["change_precision"]
    (cure,) = (incident for incident in ended.incidents if "change_precision" in incident.actions)
    assert (cure.step, cure.where, cure.phase) == (10, "1", "forward")
    assert ended.result[11:].isfinite().all()


def checkpointed(model):
    return model, lambda batch: in_half(lambda x: checkpoint(model, x, use_reentrant=False), batch)


def compiled(model):
    fast = torch.compile(model, backend="aot_eager")
    return model, lambda batch: in_half(fast, batch)


def sharded(model):
    fully_shard(model, mp_policy=MixedPrecisionPolicy(param_dtype=torch.float16, output_dtype=torch.float32))
    return model, lambda batch: mse(model, batch)


@pytest.mark.parametrize(
    ("form", "ranks"),
    [
        (checkpointed, 1),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(compiled, 1), (sharded, 2)]),
    ],
)
def test_the_trial_reaches_code_that_is_recomputed_compiled_or_sharded(tmp_path, form, ranks):
    def script():
        model, loss_of = form(loud_net())
        return train(model, lambda _, batch: loss_of(batch))

    ended = exec_script(script, tmp_path, ranks=ranks)
    assert cures(ended) == ["change_precision"]
    assert ended.result[11:].isfinite().all()


def test_a_fault_of_some_batches_gets_a_longer_trial(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step, (x, y) in enumerate(batches(60)):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                gain = 1e4 if step % 3 == 0 else 1
                output = model(x) * gain * gain
            F.mse_loss(output.float() / gain**2, y).backward()
            optimizer.step()

    ended = exec_script(script, tmp_path)
    assert cures(ended) == ["change_precision"]
    assert [incident.step for incident in ended.incidents] == [0, 3, 6, 9, 12, 30]


def test_a_fault_that_ends_by_itself_during_a_trial_earns_no_remedy(tmp_path):
    def script():
        model = mlp()

        def loss_of(step, batch):
            loss = in_half(model, batch)
            return (loss - 100).sqrt() if 10 <= step < 15 else loss

        train(model, loss_of)
        with torch.autocast("cpu", torch.float16):
            return model(batches(1)[0][0]).dtype

    ended = exec_script(script, tmp_path)
    assert ended.actions == ["skip"] * 5
    assert ended.result is torch.float16


def test_bad_data_starts_no_trial(tmp_path):
    def script():
        model = mlp()
        types = set()
        model[0].register_forward_hook(lambda module, args, output: types.add(output.dtype))
        train(
            model, lambda step, batch: in_half(model, (batch[0] * (NAN if 20 <= step < 26 else 1), batch[1]))
        )
        return types

    ended = exec_script(script, tmp_path)
    assert (ended.actions, ended.result) == (["skip"] * 6, {torch.float16})


def test_a_fault_in_every_precision_halts_with_none_of_them_listed(tmp_path):
    def script():
        model = mlp()
        train(model, lambda _, batch: (in_half(model, batch) - 100).sqrt())

    ended = exec_script(script, tmp_path)
    assert isinstance(ended.result, guard.Halted)
    assert ended.actions == ["skip"] * 7 + ["halt"]


@pytest.mark.parametrize("config", [{"search": True}, {"mode": "observe"}])
def test_nothing_is_tried_where_no_setting_may_change(tmp_path, config):
    def script():
        model = loud_net()
        return train(model, lambda _, batch: in_half(model, batch))

    ended = exec_script(script, tmp_path, config=config)
    assert not cures(ended)
    assert not ended.result.isfinite().any()


def test_adam_on_fp16_weights_gets_master_weights(tmp_path):
    def script():
        model = mlp().half()
        return train(model, lambda _, batch: F.mse_loss(model(batch[0].half()).float(), batch[1]))

    ended = exec_script(script, tmp_path)
    assert cures(ended) == ["change_precision"]
    assert ended.result[-5:].mean() < ended.result[:3].mean() / 2


def test_cast_weights_serve_the_evaluation_and_leave_the_export_alone(tmp_path):
    def script():
        model = loud_net().half()

        def loss_of(_, batch):
            with torch.no_grad():
                model(batch[0].half())
            return F.mse_loss(model(batch[0].half()).float(), batch[1])

        losses = train(model, loss_of, torch.optim.SGD(model.parameters(), 1e-2))
        exported = {name: tensor.half() for name, tensor in model.state_dict().items()}
        return losses, {tensor.dtype for tensor in (*exported.values(), *model.half().parameters())}

    ended = exec_script(script, tmp_path)
    losses, types = ended.result
    assert cures(ended) == ["change_precision"]
    assert losses[-20:].isfinite().all()
    assert types == {torch.float16}


def test_the_next_training_does_not_inherit_the_precision(tmp_path):
    def script():
        first = loud_net()
        kept = torch.optim.Adam(first.parameters(), 1e-2)
        train(first, lambda _, batch: in_half(first, batch), kept)
        second = mlp()
        types = []
        second[0].register_forward_hook(lambda module, args, output: types.append(output.dtype))
        train(second, lambda _, batch: in_half(second, batch))
        return set(types[1:])

    assert exec_script(script, tmp_path).result == {torch.float16}


def test_the_precision_key_holds_from_the_second_step_and_leaves_the_model_picklable(tmp_path):
    def script():
        model = mlp()
        types = []
        with model[0].register_forward_hook(lambda module, args, output: types.append(output.dtype)):
            train(model, lambda _, batch: mse(model, batch))
        torch.save(model, io.BytesIO())
        return set(types[1:]), copy.deepcopy(model)(batches(1)[0][0]).dtype

    ended = exec_script(script, tmp_path, config={"precision": "bf16"})
    assert ended.result == ({torch.bfloat16}, torch.float32)
    assert ended.incidents == []


class Standardise(nn.Module):
    """It divides by 0 for a unit that has no weight left."""

    def forward(self, x):
        return (x - x.mean(0)) / x.std(0)


def normed_net():
    return nn.Sequential(nn.Linear(6, 16, bias=False), Standardise(), nn.Linear(16, 1))


def test_the_scripts_masks_keep_their_sparsity_and_get_a_weight_in_each_channel(tmp_path):
    def script():
        model = normed_net()
        prune.l1_unstructured(model[0], "weight", amount=78)
        return train(model, lambda _, batch: mse(model, batch)), model[0].weight_mask

    ended = exec_script(script, tmp_path)
    losses, mask = ended.result
    assert cures(ended) == ["adjust_pruning"]
    assert losses[11:].isfinite().all()
    assert (mask == 0).sum() == 78 and mask.any(1).all()


def test_masks_that_were_not_at_fault_are_given_back(tmp_path):
    def script():
        model = loud_net()
        mask = torch.ones(16, 6)
        mask[3] = 0
        prune.custom_from_mask(model[0], "weight", mask)
        train(model, lambda _, batch: in_half(model, batch))
        return model[0].weight_mask, mask

    ended = exec_script(script, tmp_path)
    assert cures(ended) == ["change_precision"]
    assert_same_bits(*ended.result)


def test_the_guards_own_pruning_gets_back_the_weights_that_it_has_just_removed(tmp_path):
    def script():
        model = normed_net()
        return train(model, lambda _, batch: mse(model, batch)), model[0].weight.detach()

    pruning = {"final_sparsity": 78 / 96, "begin_step": 10, "end_step": 10, "include": ["0"]}
    ended = exec_script(script, tmp_path, config={"pruning": pruning})
    losses, weight = ended.result
    assert cures(ended) == ["adjust_pruning"]
    assert losses[-15:].isfinite().all()
    assert (weight == 0).sum() == 78 and weight.any(1).all()
