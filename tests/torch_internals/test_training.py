"""Each private name of torch that a step relies on still does what we take it to do."""

import datetime
import traceback

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling

from guard_agents.torch_internals import (
    ddp,
    dispatch,
    distributed,
    fsdp,
    loaders,
    modules,
    optimizers,
    tensors,
)
from tests.support.ranks import on_ranks


def test_a_modules_own_tables():
    module = nn.Sequential(nn.Linear(2, 2, bias=False))
    module.register_buffer("cache", None, persistent=False)
    module.register_buffer("count", torch.zeros(1))
    assert list(modules.own_modules(module)) == ["0"]
    assert modules.own_parameters(module[0]) == {"weight": module[0].weight, "bias": None}
    assert modules.own_buffers(module) == {"cache": None, "count": module.count}


def test_the_names_that_were_pruned():
    assert modules.pruned_names(prune.identity(nn.Linear(2, 2), "bias")) == ["bias"]


def test_a_state_dict_carries_its_modules_versions():
    norm = nn.BatchNorm1d(2)
    state = modules.empty_state_like(norm.state_dict())
    state.update({key: value for key, value in norm.state_dict().items() if key != "num_batches_tracked"})
    assert norm.load_state_dict(state, strict=False).missing_keys == ["num_batches_tracked"]


def test_compiled_code_is_forgotten():
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(torch.ones(1))
    modules.forget_compiled_code()
    compiled(torch.ones(1))
    assert len(graphs) == 2


def test_fused_operations_and_version_counters():
    pair = [torch.zeros(2), torch.zeros(1)]
    tensors.foreach_copy(pair, [torch.tensor([3.0, 4.0]), torch.ones(1)])
    tensors.foreach_scale(pair, 2.0)
    assert [float(norm) for norm in tensors.foreach_norm(pair, None)] == [10.0, 2.0]
    before = tensors.versions(pair)
    pair[1].add_(1)
    assert tensors.versions(pair) == [before[0], before[1] + 1]


def test_a_view_is_told_from_a_copy():
    whole = torch.zeros(4)
    assert tensors.is_view(whole[:2])
    assert not tensors.is_view(whole[:2].clone())


def test_a_scalers_state():
    weight, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", init_scale=8.0)
    optimizer = torch.optim.SGD([weight], 0.1)
    assert optimizers.takes_hooks(optimizer)
    assert (optimizers.scale_of(scaler), optimizers.scaler_state(scaler)) == (8.0, ())
    scaler.scale(weight * torch.inf).backward()
    before = optimizers.scaler_state(scaler)
    scaler.unscale_(optimizer)
    optimizers.forget_unscaling(scaler)
    scaler.unscale_(optimizer)  # which would raise a second time
    scaler.update()
    assert optimizers.scale_of(scaler) == 4.0
    optimizers.set_scaler_state(scaler, before)
    assert scaler.get_scale() == 8.0


def test_operations_and_their_nodes():
    seen, numbers = [], []

    class Recorder(dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            frames = [frame.name for frame in traceback.extract_stack()]
            node = dispatch.running_node()
            seen.append((dispatch.kernel_name(func), dispatch.writes_in_place(func), node and node.name))
            numbers.append(node.number if node else dispatch.newest_node_number())
            assert (dispatch.BACKWARD_ENTRY in frames) == (node is not None)
            return func(*args, **(kwargs or {}))

    weight = nn.Parameter(torch.ones(()))
    weight.grad = torch.zeros(())
    with Recorder():
        weight.exp().backward()
    assert numbers[seen.index(("exp", False, None))] == numbers[seen.index(("mul", False, "ExpBackward0"))]
    assert ("add_", True, dispatch.GRADIENT_SINK) in seen


def test_a_loaders_iterator_and_its_watch_on_workers():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    assert loaders.iterates_as_usual(loader) and not loaders.has_persistent_iterator(loader)
    list(loader)
    assert loaders.has_persistent_iterator(loader)
    loaders.drop_persistent_iterator(loader)
    assert not loaders.has_persistent_iterator(loader)
    check = signal_handling._error_if_any_worker_fails
    with loaders.excusing_terminated_workers(print):
        assert signal_handling._error_if_any_worker_fails is not check


def test_the_default_group():
    def check(rank):
        before = distributed.collectives_started()
        dist.all_reduce(torch.ones(1))
        distributed.default_store().set(f"from {rank}", "hello")
        heard = distributed.default_store().get(f"from {1 - rank}")
        return distributed.collectives_started() - before, heard, distributed.default_timeout()

    assert on_ranks(2, check) == [(1, b"hello", datetime.timedelta(seconds=90))] * 2


def test_ddps_reducer():
    def check(rank):
        wrapper, calls = DistributedDataParallel(nn.Linear(1, 1)), []
        wrapper.module.bias.register_hook(lambda _: ddp.call_after_backward(lambda: calls.append(rank)))
        for _ in range(2):
            wrapper(torch.ones(1)).backward()
        was_rebuilt = ddp.has_rebuilt_buckets(wrapper)
        ddp.replace_reducer(wrapper)
        wrapper.zero_grad()
        if rank == 0:
            wrapper(torch.ones(1)).backward()
            return was_rebuilt, ddp.has_rebuilt_buckets(wrapper), len(calls), wrapper.module.bias.grad.item()
        return ddp.join_gradient_sync(wrapper, with_buffers=True)

    assert on_ranks(2, check)[0] == (True, False, 3, 0.5)


def test_ddps_hook_and_the_order_of_its_buckets():
    def check(rank):
        wrapper, calls = DistributedDataParallel(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))), []

        def counted(hook):
            def counting(state, bucket):
                calls.append(bucket.index())
                return hook(state, bucket)

            return counting

        wrapper.register_comm_hook(dist.group.WORLD, allreduce_hook)
        ddp.replace_reducer(wrapper, counted)
        for _ in range(4):
            wrapper(torch.ones(1)).backward()
        assert ddp.hook_states(wrapper) == [dist.group.WORLD] and calls == [0] * 4
        first_to_arrive = ddp.reduced_parameters(wrapper)[ddp.gradient_order(wrapper)[0]]
        assert first_to_arrive is wrapper.module[1].bias

    on_ranks(2, check)


def test_fsdps_policy_and_shards():
    def check(rank):
        module = fully_shard(nn.Linear(2, 4), mp_policy=MixedPrecisionPolicy(torch.float16))
        module(torch.ones(2)).sum().backward()
        assert fsdp.is_root(module) and fsdp.mixed_precision_policy(module).param_dtype is torch.float16
        fsdp.set_mixed_precision_policy(module, MixedPrecisionPolicy(torch.bfloat16))
        weight = module.weight
        assert tensors.is_sharded(weight) and tensors.local(weight).shape == (2, 2)
        return tensors.shard_offset(weight), module(torch.ones(2)).dtype

    assert on_ranks(2, check) == [((0, 0), torch.bfloat16), ((2, 0), torch.bfloat16)]
