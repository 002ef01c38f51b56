import os
import resource
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

import guard
from guard.records import CheckpointState as State
from guard_agents.checkpoints import shared_folder
from guard_agents.checkpoints.reader import CheckpointReader
from guard_agents.checkpoints.storage import Folder
from guard_agents.comm.exchange import gather_json
from guard_agents.tensors.shards import Shard
from tests.support.checkpoints import (
    adam,
    flip_bit,
    identical,
    mlp,
    open_store,
    outputs,
    small_tree,
    train,
    tree_of,
)
from tests.support.ranks import Killed, on_ranks


def failure_of(work):
    try:
        work()
    except guard.GuardError as error:
        return type(error).__name__, str(error)
    return None


def own_tree(rank):
    shared = {f"layer{n}": torch.full((50_000,), float(n)) for n in range(4)}
    lookalike = torch.zeros(8, dtype=torch.bool).index_fill(0, torch.tensor([[0, 7], [3, 6]][rank]), True)
    own = {
        "running_mean": torch.full((3,), float(rank)),
        f"stage{rank}": torch.ones(rank + 1),
        "m": lookalike,
    }
    return {"models": {"model": shared | own}, "run": {"seed": rank, "seen": list(range(rank))}}


def save_and_read(rank, folder):
    assert gather_json({"of": "é" * rank}, dist.group.WORLD) == [{"of": ""}, {"of": "é"}]
    store = open_store(folder)
    report = store.save(own_tree(rank), step=1, revision=0).result()
    assert identical(store.read(report.name, {}), own_tree(rank))
    poisoned = own_tree(rank)
    poisoned["models"]["model"]["running_mean"][0] = float("nan") if rank == 1 else 0
    rejected = store.save(poisoned, step=2, revision=0).result()
    if rank == 0:
        flip_bit(folder / report.name / "rank-1.json", 99)
    dist.barrier()
    return report, rejected, failure_of(lambda: store.read(report.name, {}))


def test_each_rank_gets_its_own_bits_and_all_agree_on_faults(tmp_path):
    first, second = on_ranks(2, save_and_read, tmp_path)
    assert first == second
    report, rejected, (kind, message) = first
    sizes = [file.stat().st_size for file in (tmp_path / report.name).glob("*.distcp")]
    assert len(sizes) == 2 and all(400_000 < size < 420_000 for size in sizes)  # once, and half each
    assert rejected.state is State.REJECTED and "running_mean" in rejected.reason
    assert kind == "CheckpointError" and "rank-1.json is damaged" in message


def fill_the_disk(rank, folder):
    store = open_store(folder, keep=1)
    good = store.save(small_tree(rank), step=1, revision=0).result()
    if rank == 0:
        store.mark(good.name, State.HEALTHY)
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, unlimited[1]))
    failure = failure_of(store.save(small_tree(rank, size=50_000), step=2, revision=0).result)
    resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    dist.barrier()
    left = [path.name for path in folder.iterdir()]
    dist.barrier()
    assert left == [good.name] and identical(store.read(good.name, {}), small_tree(rank))
    return failure, store.save(small_tree(rank), step=2, revision=0).result().state


def test_a_write_that_fails_on_one_rank_fails_on_all_and_costs_nothing(tmp_path):
    first, second = on_ranks(2, fill_the_disk, tmp_path)
    (_, message), next_state = first
    assert first == second and next_state is State.VERIFIED
    assert "File too large" in message and "rank 1" in message


def die_while_writing(rank, folder):
    store = open_store(folder)
    store.save(small_tree(rank), step=1, revision=0).result()
    if rank == 0:  # the kernel ends the process at a set byte of its file, with no clean-up
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
    else:
        threading.Thread(target=kill_once_writing, args=(folder,), daemon=True).start()
    store.save(small_tree(rank, size=500_000), step=2, revision=0).exception()
    time.sleep(60)


def kill_once_writing(folder):
    while not list(folder.glob("step-00000002-*/__0_0.distcp")):
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGKILL)


def resume(rank, folder):
    store = open_store(folder)
    (report,) = store.list()
    assert identical(store.read(report.name, {}), small_tree(rank))
    store.save(small_tree(rank), step=2, revision=0).result()
    store.close()
    return sorted(path.name for path in folder.iterdir()) == [each.name for each in store.list()]


def test_a_killed_write_is_ignored_and_cleaned(tmp_path):
    assert on_ranks(2, die_while_writing, tmp_path, may_die=True) == [Killed, Killed]
    assert len(list(tmp_path.iterdir())) == 2
    assert on_ranks(2, resume, tmp_path) == [True, True]


def open_own_folder(rank, folder):
    shared_folder.PATIENCE = 0.2
    return failure_of(lambda: open_store(folder / f"node{rank}"))


def test_a_folder_that_the_ranks_do_not_share_is_refused_at_the_start(tmp_path):
    for kind, message in on_ranks(2, open_own_folder, tmp_path):
        assert kind == "UsageError" and "do not share" in message and "rank 1" in message


def sharded_mlp(seed):
    model = mlp(seed, hidden=7)  # uneven on 2 and on 3 ranks; and on 3, the last shard of fc2 is empty
    fully_shard(model.fc1)
    return fully_shard(model)


def whole_state(model, optimizer):
    moments = {name: optimizer.state[p]["exp_avg"].full_tensor() for name, p in model.named_parameters()}
    return {key: value.full_tensor() for key, value in model.state_dict().items()}, moments


def train_sharded(rank, folder):
    model = sharded_mlp(0)
    optimizer = adam(model)
    train(model, optimizer)
    weight = Shard.of(model.fc1.weight.detach())
    masks = {"model/fc1.weight": Shard(weight.values > 0, weight.offset, weight.full_shape)}
    tree = tree_of(model, optimizer, masks) | {"run": {"rank": rank}}
    store = open_store(folder)
    name = store.save(tree, step=3, revision=0).result().name
    assert identical(store.read(name, tree_of(model)), tree)
    guard.export(model, folder / "exported.safetensors")
    return name, whole_state(model, optimizer)


def reshard(rank, folder, name):
    store, live = open_store(folder), tree_of(sharded_mlp(1))
    tree = store.read(name, live)
    weight, like = tree["models"]["model"]["fc1.weight"], live["models"]["model"]["fc1.weight"]
    moment = tree["optimizers"]["optimizer"]["state"]["model/fc1.weight"]["exp_avg"]
    for shard in (weight, moment, tree["masks"]["model/fc1.weight"]):
        assert (shard.offset, shard.values.shape) == (like.offset, like.values.shape)
    assert tree["run"]["rank"] == rank % 2
    return store.save(tree | {"masks": {}}, step=3, revision=0).result().name


def load_sharded(rank, checkpoint):
    model = sharded_mlp(2)
    optimizer = adam(model)
    assert not guard.load(checkpoint, model, optimizer).warnings
    return whole_state(model, optimizer), train(model, optimizer, start=3)


def test_fsdp_state_is_resharded_from_two_ranks_to_three_to_one(tmp_path):
    name, (weights, moments) = on_ranks(2, train_sharded, tmp_path)[0]
    name = on_ranks(3, reshard, tmp_path, name)[0]
    stored = CheckpointReader(Folder.at(tmp_path / name)).index.tensors
    assert len(stored["models.model.fc1.weight"].chunks) == 3

    plain = mlp(3, hidden=7)
    tree = open_store(tmp_path).read(name, tree_of(plain))
    slots = tree["optimizers"]["optimizer"]["state"]
    assert identical(tree["models"]["model"], weights)
    assert identical({key: slots[f"model/{key}"]["exp_avg"] for key in moments}, moments)

    plain.load_state_dict(load_file(tmp_path / "exported.safetensors"), strict=True)
    loaded = mlp(4, hidden=7)
    optimizer = adam(loaded)
    guard.load(tmp_path / name, loaded, optimizer)
    assert torch.equal(outputs(loaded), outputs(plain))
    state, losses = on_ranks(2, load_sharded, tmp_path / name)[0]
    assert identical(state, (weights, moments))
    assert losses == pytest.approx(train(loaded, optimizer, start=3))
