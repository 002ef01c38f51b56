"""Small models and trees for the tests of the checkpoint store and the loader."""

import threading
from collections import OrderedDict
from functools import partialmethod

import fsspec
import numpy as np
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem
from torch import nn

from guard.records import CheckpointState
from guard_agents.checkpoints.store import CheckpointStore
from guard_agents.tensors.shards import Shard, is_sharded


class FaultyStorage(fsspec.AbstractFileSystem):
    """The local disk as `faulty://PATH`. `fault(operation, path)` runs before each call on a checkpoint."""

    protocol = "faulty"
    root_marker = "/"
    disk = LocalFileSystem(auto_mkdir=True)
    fault = None

    @classmethod
    def url(cls, path, fault=None):
        fsspec.register_implementation("faulty", cls, clobber=True)
        cls.fault = fault
        return f"faulty://{path}"

    def _call(self, operation, path, *args, **options):
        path = self._strip_protocol(path)
        if FaultyStorage.fault and "/checkpoints" in path:
            FaultyStorage.fault(operation, path)
        return getattr(self.disk, operation)(path, *args, **options)

    def pipe_file(self, path, value, **_):
        draft = f"{self._strip_protocol(path)}.{threading.get_ident()}"
        self._call("pipe_file", draft, value)
        self.disk.mv(draft, self._strip_protocol(path))

    ls = partialmethod(_call, "ls")
    info = partialmethod(_call, "info")
    open = partialmethod(_call, "open")
    cat_file = partialmethod(_call, "cat_file")
    rm = partialmethod(_call, "rm")
    makedirs = partialmethod(_call, "makedirs")


def open_store(url, keep=2, reports=None):
    group = dist.new_group(backend="gloo") if dist.is_initialized() else None
    return CheckpointStore(
        str(url), keep=keep, group=group, on_report=([] if reports is None else reports).append
    )


def small_tree(seed=0, size=8):
    weight = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
    return {"models": {"model": {"weight": weight, "bias": weight[:, 0].clone()}}, "run": {"seed": seed}}


def tree_of(model, optimizer=None, masks=None):
    """As the agent lays out a live model."""

    def held(value):
        return Shard.of(value) if is_sharded(value) else value

    tree = {"models": {"model": {key: held(value) for key, value in model.state_dict().items()}}}
    tree |= {"optimizers": {}, "masks": masks or {}}
    if optimizer is not None:
        names = {parameter: f"model/{name}" for name, parameter in model.named_parameters()}
        tree["optimizers"]["optimizer"] = {
            "state": {
                names[p]: {k: held(v) for k, v in slots.items()} for p, slots in optimizer.state.items()
            },
            "param_groups": [
                {**g, "params": [names[p] for p in g["params"]]} for g in optimizer.param_groups
            ],
        }
    return tree


def write_ours(folder, tree, state=CheckpointState.HEALTHY, step=1, **options):
    store = open_store(folder, keep=5)
    name = store.save(tree, step=step, revision=0, **options).result().name
    if state is not None:
        store.mark(name, state, "the loss rose" if state is CheckpointState.REJECTED else "")
    store.close()
    return folder / name


def identical(left, right):
    """Equal in type and in every bit, all the way down."""
    if type(left) is not type(right):
        return False
    if isinstance(left, Shard):
        return identical(vars(left), vars(right))
    if isinstance(left, torch.Tensor):
        bits = [t.contiguous().flatten().clone().view(torch.uint8) if t.numel() else t for t in (left, right)]
        return (left.dtype, left.shape) == (right.dtype, right.shape) and torch.equal(*bits)
    if isinstance(left, np.ndarray | np.generic):
        return (left.dtype, left.shape, left.tobytes()) == (right.dtype, right.shape, right.tobytes())
    if isinstance(left, dict):
        return identical(list(left.items()), list(right.items()))
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(identical, left, right))
    return repr(left) == repr(right) if isinstance(left, float | complex) else left == right


def flip_bit(file, bit):
    content = bytearray(file.read_bytes())
    content[bit // 8 % len(content)] ^= 1 << bit % 8
    file.write_bytes(content)


def mlp(seed=0, hidden=6, outputs=4):
    torch.manual_seed(seed)
    return nn.Sequential(OrderedDict(fc1=nn.Linear(4, hidden), act=nn.Tanh(), fc2=nn.Linear(hidden, outputs)))


def outputs(model, shape=(3, 4)):
    with torch.no_grad():
        return model.eval()(torch.linspace(-2, 2, torch.Size(shape).numel()).view(shape))


def train(model, optimizer, steps=3, start=0):
    losses = []
    for step in range(start, start + steps):
        batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        loss = (model.train()(batch) - batch.flip(1)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=1e-2)


def saved(folder, content, name="model.pt", **options):
    torch.save(content, folder / name, **options)
    return folder / name
