"""What a script does to its weights on purpose stands, and its routine writes cost it no protection."""

import copy
from functools import partial

import pytest
import torch
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

from guard_agents.comm.waits import Waiter
from guard_agents.model.watched import Watched
from guard_agents.step.edits import ScriptWrites
from tests.support.ranks import on_ranks
from tests.support.training import NAN, Job, assert_same_bits, batches, mlp, mse

wide = partial(mlp, 512)


def reset(job):
    job.bare.fc1.reset_parameters()
    job.bare.fc2.reset_parameters()


def scramble_through_data(job):
    job.bare.fc2.weight.data.normal_(std=0.5)


def swap_the_data(job):
    job.bare.fc2.weight.data = torch.randn_like(job.bare.fc2.weight)


def prune_by_hand(job):
    weight = job.bare.fc2.weight.data
    weight *= weight.abs() > weight.abs().median()


def prune_with_torch(job):
    prune.l1_unstructured(job.bare.fc1, "weight", 0.9)


@torch.no_grad()
def set_one_weight(job):
    job.bare.fc1.weight[0, 1] = 3.0


def clear_the_optimizer(job):
    job.optimizer.state.clear()


def zero_the_moments_through_data(job):
    for state in job.optimizer.state.values():
        state["exp_avg"].data.zero_()


def load_other_weights(job):
    job.bare.load_state_dict(wide().state_dict())


def freeze_a_layer(job):
    job.bare.fc1.requires_grad_(False)


def clamp(job):
    job.bare.fc2.weight.data.clamp_(-0.05, 0.05)


def decay(job):
    for weight in job.bare.parameters():
        weight.data *= 0.999


def add_noise(job):
    job.bare.fc1.weight.data += 0.2 * torch.randn_like(job.bare.fc1.weight)


def swap_in_and_out(job):
    own = copy.deepcopy(job.bare.state_dict())
    load_other_weights(job)
    job.bare.load_state_dict(own)


def follow(job, share):
    for follower, weight in zip(job.follower.parameters(), job.bare.parameters(), strict=True):
        follower.data.lerp_(weight.data, share)


def steps_with_an_edit(write, at, **job_options):
    job = Job(wide, **job_options)
    job.follower = copy.deepcopy(job.bare)
    watched = Watched([job.model, job.optimizer, job.follower])
    writes = ScriptWrites(watched, Waiter(), has_body=True)
    job.optimizer.register_step_pre_hook(lambda *_: writes.before_update())
    job.optimizer.register_step_post_hook(lambda *_: writes.after_update())
    edited = []
    for index, batch in enumerate(batches(40)):
        if index in at:
            write(job)
        watched.refresh()
        writes.begin_step(counts=True)
        job.step(batch)
        writes.end_step()
        if writes.take(has_failed=False).is_edit:
            edited.append(index)
    return edited


EDITS = [
    reset,
    scramble_through_data,
    swap_the_data,
    prune_by_hand,
    prune_with_torch,
    set_one_weight,
    clear_the_optimizer,
    zero_the_moments_through_data,
    load_other_weights,
    freeze_a_layer,
]


@pytest.mark.parametrize("at", [5, 30])
@pytest.mark.parametrize("write", EDITS)
def test_an_edit_is_noticed_in_the_next_step(write, at):
    assert steps_with_an_edit(write, {at}) == [at]


@pytest.mark.parametrize(
    ("write", "at"), [(clamp, range(40)), (decay, range(40)), (swap_in_and_out, {10, 35}), (reset, ())]
)
def test_a_write_no_larger_than_an_update_is_no_edit(write, at):
    assert steps_with_an_edit(write, at) == []


def test_a_layer_that_is_frozen_and_thawed_in_turn_is_an_edit_only_once():
    def toggle(job):
        job.bare.fc1.requires_grad_(not job.bare.fc1.weight.requires_grad)

    assert steps_with_an_edit(toggle, range(10, 40, 3)) == [10]


def slow_head(weights):
    *body, head, bias = weights
    return torch.optim.Adam([{"params": body, "lr": 0.1}, {"params": [head, bias], "lr": 1e-4}])


@pytest.mark.parametrize(("at", "edits"), [({20, 30}, [20, 30]), (range(20, 40), [20])])
def test_a_new_layer_is_an_edit_although_other_layers_move_further_in_each_update(at, edits):
    assert steps_with_an_edit(lambda job: job.bare.fc2.reset_parameters(), at, optimizer=slow_head) == edits


def test_a_large_write_on_every_step_becomes_a_habit():
    assert steps_with_an_edit(add_noise, range(10, 40)) == [10, 11, 12]


@pytest.mark.parametrize("share", [0.5, 1.0])
def test_a_copy_that_catches_up_every_few_steps_is_an_edit_only_the_first_time(share):
    assert steps_with_an_edit(partial(follow, share=share), {12, 24, 36}) == [12]


def test_a_new_teacher_is_an_edit_although_it_is_averaged_on_every_step():
    writes = []

    def average_or_replace(job):
        writes.append(follow(job, 0.1))
        if len(writes) == 30:
            job.follower.fc2.weight.data.normal_()

    assert steps_with_an_edit(average_or_replace, range(40)) == [29]


def test_masks_on_every_step_are_an_edit_only_when_they_grow():
    masks = []

    def mask(job):
        weight = job.bare.fc2.weight.data
        if len(masks) in (0, 20):
            masks.append(weight.abs() > weight.abs().quantile(0.3 if masks else 0.1))
        else:
            masks.append(masks[-1])
        weight *= masks[-1]

    assert steps_with_an_edit(mask, range(40)) == [20]


@pytest.mark.parametrize("write", [reset, scramble_through_data, load_other_weights])
def test_a_run_that_resets_its_weights_has_the_plain_loops_bits(tmp_path, write):
    def train(run):
        job = Job(mlp if write is not load_other_weights else wide)
        return run(job, lambda index: index == 130 and write(job)), job

    expected, _ = train(lambda job, body: job.plain(batches(200), body=body))
    bits, job = train(lambda job, body: job.guarded(tmp_path, batches(200), body=body))
    assert_same_bits(bits, expected)
    assert job.actions == []


def after_a_fault_that_follows_a_reset(folder, rank=0):
    job, spoilt = Job(mlp), []

    def body(index):
        if index == 60 and not spoilt:
            torch.manual_seed(1)
            reset(job)
        if index == 66 and not spoilt:
            spoilt.append(index)
            job.bare.fc1.weight.data[0, 0] = NAN

    job.guarded(folder, batches(80, rank), body=body)
    return job.indices[67], job.actions


def test_a_rollback_stops_short_of_an_edit(tmp_path):
    assert after_a_fault_that_follows_a_reset(tmp_path) == (62, ["rollback"])


def test_all_ranks_stop_short_of_an_edit(tmp_path):
    results = on_ranks(2, lambda rank: after_a_fault_that_follows_a_reset(tmp_path, rank))
    assert results == [(62, ["rollback"])] * 2


@pytest.mark.parametrize("write", [scramble_through_data, clear_the_optimizer])
def test_a_bad_batch_right_after_an_edit_costs_only_that_batch(tmp_path, write):
    data = batches(50)
    data[31][0][0, 0] = NAN
    plain = Job()
    expected = plain.plain(data, without={31}, body=lambda index: index == 30 and write(plain))
    job = Job()
    assert_same_bits(job.guarded(tmp_path, data, body=lambda index: index == 30 and write(job)), expected)
    assert job.actions == ["skip"]


def average_after_each_update(job):
    average = AveragedModel(job.bare)
    job.extras = [average]
    job.after_update = lambda: average.update_parameters(job.bare)
    return job


def test_a_bad_batch_right_after_an_edit_leaves_no_trace_in_an_average(tmp_path):
    data = batches(50)
    data[31][0][0, 0] = NAN
    plain = average_after_each_update(Job(mlp))
    expected = plain.plain(data, without={31}, body=lambda index: index == 30 and reset(plain))
    job = average_after_each_update(Job(mlp))
    assert_same_bits(job.guarded(tmp_path, data, body=lambda index: index == 30 and reset(job)), expected)
    assert job.actions == ["skip"]


def test_a_step_that_writes_an_average_is_not_vetoed_on_suspicion_if_its_data_cannot_go_back(tmp_path):
    def job_with_a_second_term():
        job = average_after_each_update(Job(mlp))
        job.loss = lambda model, batch: mse(model, batch) * (1000 if job.scheduler.last_epoch >= 70 else 1)
        return job

    job = job_with_a_second_term()
    bits = job.guarded(tmp_path, iter(batches(80)))
    assert_same_bits(bits, job_with_a_second_term().plain(batches(80)))


@pytest.mark.parametrize("register", ["register_step_pre_hook", "register_step_post_hook"])
def test_a_rollback_stops_short_of_an_edit_in_a_step_hook(tmp_path, register):
    job = Job(mlp)

    def body(index):
        if index == 0:
            getattr(job.optimizer, register)(lambda *_: reset(job) if job.run.index == 60 else None)
        if index == 66 and not job.actions:
            job.bare.fc1.weight.data[0, 0] = NAN

    job.guarded(tmp_path, batches(80), body=body)
    assert job.actions == ["rollback"]
    assert job.indices[67] > 60


def test_a_restore_leaves_the_optimizers_tensors_where_they_are(tmp_path):
    job, addresses = Job(mlp), []

    def body(index):
        states = job.optimizer.state.values()
        addresses.append([tensor.data_ptr() for state in states for tensor in state.values()])
        if len(addresses) == 30:
            job.bare.fc1.weight.data[0, 0] = NAN

    job.guarded(tmp_path, batches(35), body=body)
    assert job.actions == ["rollback"]
    assert all(each == addresses[0] for each in addresses)


def test_a_fused_update_that_the_scaler_skips_is_no_write(tmp_path, monkeypatch):
    taken, take = [], ScriptWrites.take
    monkeypatch.setattr(
        ScriptWrites, "take", lambda *args, **more: taken.append(take(*args, **more)) or taken[-1]
    )
    job = Job(mlp, partial(torch.optim.AdamW, fused=True), scale=64.0)
    job.before_update = lambda: job.run.index == 3 and job.bare.fc1.weight.grad.fill_(torch.inf)
    job.guarded(tmp_path, batches(6))
    assert job.scaler.get_scale() == 32 and not any(map(any, taken))
