"""What ranks that hold different parts of a model have to settle among themselves."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

import guard
from guard_agents.audits.replicas import ReplicaCheck
from guard_agents.comm.collectives import Collectives
from guard_agents.model.watched import Watched
from guard_agents.parallel.topology import Topology
from guard_agents.tensors.shards import local
from tests.support import layouts
from tests.support.ranks import on_ranks
from tests.support.training import NAN, assert_same_bits, once


class FaultyShard(layouts.Fsdp):
    """In a marked batch, only rank 1's part of one gradient is bad."""

    def update(self, inputs, targets, factor=1.0):
        self.factor = factor
        return super().update(inputs, targets)

    def backward(self, inputs, targets):
        loss = super().backward(inputs, targets)
        local(self.bare.up.weight.grad).mul_(self.factor if self.rank else 1.0)
        return loss


class SkipsAlone(FaultyShard):
    """The script leaves out its update on the rank that sees the NaN."""

    def update(self, inputs, targets, factor=1.0):
        self.optimizer.zero_grad()
        loss = layouts.Fsdp.backward(self, inputs, targets)
        if self.rank and factor != 1:
            return loss * NAN
        self.optimizer.step()
        return loss


def test_a_veto_of_one_rank_is_a_veto_of_all(tmp_path):
    def scenario(rank):
        for number, (make, factor) in enumerate([(FaultyShard, NAN), (SkipsAlone, NAN)]):
            job = make()
            data = job.data(5)
            data[2] = (*data[2], factor)
            bits = job.guarded(tmp_path / str(number), data, {"snapshot.memory": 0})
            assert job.actions == ["skip"]
            assert job.runs == len(data) + 2 or make is SkipsAlone  # which may have updated by hand
            assert_same_bits(bits, make().plain(data, without=(2,)))

    on_ranks(2, scenario)


@pytest.mark.slow
def test_replicas_are_compared_wherever_a_mesh_has_them(tmp_path):
    def scenario(rank):
        found = []
        for make, name in [(layouts.Hybrid, "up.weight"), (layouts.FsdpTensor, "embed.weight")]:
            job, first_time = make(), once()

            def drift(index):
                if index == 12 and rank == 3 and first_time():  # noqa: B023
                    local(job.bare.get_parameter(name).data)[0, 0] += 1e-3  # noqa: B023

            bits = job.guarded(tmp_path / name, job.data(16), {"audit_every": 5}, body=drift)
            plain = make()
            assert_same_bits(bits, plain.plain(plain.data(16)))
            found += [(each.kind, each.where, each.actions) for each in job.incidents]
        return found

    expected = [("replica_mismatch", name, ("rollback",)) for name in ("up.weight", "embed.weight")]
    assert on_ranks(4, scenario) == [expected] * 4


def test_equal_replicas_cost_one_number_and_unsupported_layouts_are_refused(tmp_path):
    class Counting(Collectives):
        def sum(self, values, **options):
            sent.append(len(values))
            return super().sum(values, **options)

        def gather(self, value):
            sent.append("gather")
            return super().gather(value)

    sent = []

    def scenario(rank):
        watched, ranks = Watched(layouts.Ddp().objects), Counting(torch.device("cpu"))
        check = ReplicaCheck(watched, Topology(watched, ranks), ranks)
        sent.clear()
        assert (check.compare(10, 0, True), sent) == (None, [1])

        bare = layouts.whole_model()
        wrapped = FullyShardedDataParallel(bare, device_id=torch.device("cpu"), use_orig_params=True)
        for model in (wrapped, bare):
            with pytest.raises(guard.UsageError, match="FSDP1"):
                guard.watch(model, dir=tmp_path)

        model, mesh = layouts.whole_model(), layouts.mesh_of(dp=1, tp=2)
        layouts.split_layers(model, mesh["tp"])
        with pytest.raises(guard.UsageError, match="DDP around tensor parallelism"):
            guard.watch(DistributedDataParallel(model, device_mesh=mesh["dp"]), dir=tmp_path)

        stage = layouts.Pipeline()
        with pytest.raises(guard.UsageError, match="rank 1 does not watch"):
            guard.watch(layouts.whole_model() if rank else stage.model, dir=tmp_path)
        dist.barrier()

    on_ranks(2, scenario)
    assert list(tmp_path.iterdir()) == []


class LateStages(layouts.Pipeline):
    """Both count their layers from 0, and the schedule is made after `guard.watch`.

    Only the first has BatchNorm, since torch infers the other's shapes on uninitialised memory.
    """

    def spread(self):
        self.share = 0
        norm = torch.nn.LayerNorm(8) if self.rank else torch.nn.BatchNorm1d(6)
        linear = torch.nn.Linear(8, 1) if self.rank else torch.nn.Linear(6, 8)
        self.bare = self.model = torch.nn.Sequential(norm, linear)

    def schedule_stage(self):
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        stage = PipelineStage(self.model, self.rank, 2, torch.device("cpu"))
        self.is_first, self.is_last = stage.is_first, stage.is_last
        self.schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=torch.nn.functional.mse_loss)
        return self

    def watch(self, *args):
        run = super().watch(*args)
        self.schedule_stage()
        return run


@pytest.mark.slow
def test_stages_with_equal_names_resume_exactly_and_are_never_exported_as_one(tmp_path):
    def scenario(rank):
        data = LateStages().data(5)
        LateStages().guarded(tmp_path, data, steps=3)
        job = LateStages()
        assert_same_bits(job.guarded(tmp_path, data, steps=5), LateStages().schedule_stage().plain(data))
        return job.weights()

    weights = on_ranks(2, scenario)
    with pytest.raises(guard.CheckpointError, match=r"rank0_model, .*rank1_model"):
        guard.export(tmp_path / "job", tmp_path)
    assert_same_bits(load_file(guard.export(tmp_path / "job", tmp_path, part="rank1_model")), weights[1])
