"""One small model, trained under each parallel layout. Every job has the same mathematics."""

import copy
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from guard_agents.tensors.shards import local
from guard_agents.tensors.trees import copy_tree
from tests.support.training import CountsRuns, Job, adam, batches, layers, seed_everything


def whole_model():
    seed_everything(0)
    return layers(
        embed=nn.Linear(6, 8),
        up=nn.Linear(8, 12),
        act=nn.Tanh(),
        down=nn.Linear(12, 8),
        norm=nn.LayerNorm(8),
        head=nn.Linear(8, 1),
    )


class Spread(CountsRuns, Job):
    """`share` is this rank's place among the `shares` that see different data."""

    def __init__(self, optimizer=adam):
        self.rank = dist.get_rank()
        self.share, self.shares = self.rank, dist.get_world_size()
        self.bare = self.model = whole_model()
        self.spread()
        seed_everything(1 + self.share)
        self.optimizer = optimizer(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.runs = 0

    @property
    def objects(self):
        return [self.model, self.optimizer, self.scheduler]

    def data(self, count):
        return batches(count, self.share, size=8)

    def step(self, batch):
        self.runs += 1
        torch.rand(1)
        return self.update(*batch)

    def update(self, inputs, targets):
        self.optimizer.zero_grad()
        loss = self.backward(inputs, targets)
        self.optimizer.step()
        self.scheduler.step()
        return loss

    def backward(self, inputs, targets):
        loss = F.mse_loss(self.model(inputs), targets)
        loss.backward()
        return loss

    def last_weight(self):
        """Values that this rank holds."""
        return local([each for each in self.bare.parameters() if each.dim() == 2][-2:][0].data)

    def weights(self):
        state = self.bare.state_dict()
        return {key: each.full_tensor() if each is not local(each) else each for key, each in state.items()}

    def bits(self):
        states = [thing.state_dict() for thing in (self.bare, self.optimizer, self.scheduler)]
        return [*copy_tree(states, lambda each: local(each).clone(), copy.deepcopy), torch.get_rng_state()]


_meshes = {}


def mesh_of(**sizes):
    if (key := tuple(sizes.items())) not in _meshes:
        _meshes[key] = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return _meshes[key]


def split_layers(model, mesh):
    parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


class Ddp(Spread):
    def spread(self):
        self.model = DistributedDataParallel(self.bare)


class Fsdp(Spread):
    def spread(self):
        fully_shard(self.bare.up)
        fully_shard(self.bare)


class Hybrid(Spread):
    def spread(self):
        fully_shard(self.bare, mesh=mesh_of(replicate=2, shard=2))


class Tensor(Spread):
    def spread(self):
        self.share, self.shares = 0, 1
        split_layers(self.bare, mesh_of(tp=2))


class Sequence(Spread):
    """The norm's gradients are partial sums, and so is their momentum."""

    def __init__(self):
        super().__init__(lambda parameters: torch.optim.SGD(parameters, lr=1e-2, momentum=0.9))

    def spread(self):
        self.share, self.shares = 0, 1
        plan = {
            "up": ColwiseParallel(),
            "down": RowwiseParallel(output_layouts=Shard(0)),
            "norm": SequenceParallel(sequence_dim=0),
            "head": RowwiseParallel(input_layouts=Shard(0)),
        }
        parallelize_module(self.bare, mesh_of(tp=2), plan)


class FsdpTensor(Spread):
    def spread(self):
        mesh = mesh_of(dp=2, tp=2)
        self.share, self.shares = mesh["dp"].get_local_rank(), 2
        split_layers(self.bare, mesh["tp"])
        fully_shard(self.bare, mesh=mesh["dp"])


class Pipeline(Spread):
    """Only the last stage returns a loss."""

    def spread(self):
        self.share, self.shares = 0, 1
        self.cut(self.rank, None)

    def cut(self, place, group):
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        self.bare = self.model = self.bare[3 * place : 3 * place + 3]
        self.shard()
        stage = PipelineStage(self.model, place, 2, torch.device("cpu"), group=group)
        self.is_first, self.is_last = stage.is_first, stage.is_last
        self.schedule = Schedule1F1B(stage, n_microbatches=2, loss_fn=F.mse_loss)

    def shard(self):
        pass

    def backward(self, inputs, targets):
        losses = []
        given = {"target": targets, "losses": losses} if self.is_last else {}
        self.schedule.step(*[inputs] * self.is_first, **given)
        return torch.stack(losses).mean() if losses else None


class PipelineFsdp(Pipeline):
    def spread(self):
        self.mesh = mesh_of(pp=2, dp=2)
        self.share, self.shares = self.mesh["dp"].get_local_rank(), 2
        self.cut(self.mesh["pp"].get_local_rank(), self.mesh.get_group("pp"))

    def shard(self):
        fully_shard(self.bare, mesh=self.mesh["dp"])


class Interleaved(Pipeline):
    """Each rank has two of four stages."""

    def spread(self):
        from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B

        self.share, self.shares = 0, 1
        whole = self.bare
        parts = [whole[:1], whole[1:3], whole[3:5], whole[5:]][self.rank :: 2]
        self.bare = self.model = layers(**dict(each for part in parts for each in part.named_children()))
        cpu = torch.device("cpu")
        stages = [PipelineStage(part, self.rank + 2 * at, 4, cpu) for at, part in enumerate(parts)]
        self.parts, self.is_first, self.is_last = parts, self.rank == 0, self.rank == 1
        self.schedule = ScheduleInterleaved1F1B(stages, n_microbatches=2, loss_fn=F.mse_loss)

    @property
    def objects(self):
        return [*self.parts, self.optimizer, self.scheduler]


def import_deepspeed():
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
    deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True  # if slowly, on any CPU
    return deepspeed


class Zero(Spread):
    """Two groups of parameters, so that ZeRO steps the optimizer twice in an update."""

    def __init__(self, stage, optimizer=adam, **options):
        def in_two_groups(parameters):
            parameters = list(parameters)
            return optimizer([{"params": parameters[:3]}, {"params": parameters[3:]}])

        super().__init__(in_two_groups)
        zero = {"stage": stage, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 10}
        config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero, "gradient_clipping": 0.0}
        self.model, *_ = import_deepspeed().initialize(
            model=self.bare, optimizer=self.optimizer, lr_scheduler=self.scheduler, config=config | options
        )

    def spread(self):
        pass

    @property
    def objects(self):
        return [self.model]

    def update(self, inputs, targets):
        loss = F.mse_loss(self.model(inputs.to(self.bare.up.weight.dtype)).float(), targets)
        self.model.backward(loss)
        self.model.step()
        return loss

    def last_weight(self):
        return getattr(self.bare.down.weight, "ds_tensor", self.bare.down.weight).data

    def weights(self):
        with import_deepspeed().zero.GatheredParameters(list(self.bare.parameters())):
            return {key: each.clone() for key, each in self.bare.state_dict().items()}

    def bits(self):
        engine = self.model
        moments = copy.deepcopy([each for each in self.optimizer.state.values() if each])
        counters = [engine.global_steps, engine.micro_steps, engine.skipped_steps]
        scale = getattr(engine.optimizer, "cur_scale", None)
        return [self.weights(), moments, self.scheduler.state_dict(), counters, scale, torch.get_rng_state()]
