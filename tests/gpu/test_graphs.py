"""Steps that are compiled, or captured in CUDA graphs, stay so and keep their bits."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests import imitation
from tests.support.device_job import DeviceJob, on_gpus
from tests.support.training import NAN, assert_same_bits, batches, mlp
from tests.support.unedited import exec_script

pytestmark = pytest.mark.gpu


def compiled(model):
    """Inductor's kernels cannot run on the imitation."""
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager" if imitation.IS_ACTIVE else "inductor")


def compiled_into_graphs(model):
    torch.compiler.reset()
    options = {"backend": "cudagraphs"} if imitation.IS_ACTIVE else {"mode": "reduce-overhead"}
    return torch.compile(model, **options)


def graphed(model):
    return torch.cuda.make_graphed_callables(model, (torch.zeros(24, 6, device="cuda"),))


class CapturedJob(DeviceJob):
    """After a few steps on a side stream, the passes become one graph, as in torch's notes on CUDA graphs."""

    def __init__(self, *, with_update, warm_up=3):
        self.with_update, self.warm_up = with_update, warm_up
        self.graph = None
        self.side_stream = torch.cuda.Stream()
        optimizer = partial(torch.optim.AdamW, lr=1e-2, capturable=True)
        with self._on_the_side():  # where DDP must be built
            super().__init__("cuda", fused=True, model=mlp, optimizer=optimizer)
        self.inputs = [each.cuda() for each in batches(1)[0]]

    def step(self, batch):
        for static, value in zip(self.inputs, batch, strict=True):
            static.copy_(value)
        if self.scheduler.last_epoch < self.warm_up:
            with self._on_the_side():
                loss = self._passes(with_update=True)
            self.scheduler.step()
            return loss
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.static_loss = self._passes(with_update=self.with_update)
        self.graph.replay()
        if not self.with_update:
            self.optimizer.step()
        return self.static_loss

    def _passes(self, *, with_update):
        self.optimizer.zero_grad()
        loss = F.mse_loss(self.model(self.inputs[0]), self.inputs[1])
        loss.backward()
        if with_update:
            self.optimizer.step()
        return loss.detach()

    @contextmanager
    def _on_the_side(self):
        self.side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side_stream):
            yield
        torch.cuda.current_stream().wait_stream(self.side_stream)


JOBS = {
    "compiled": partial(DeviceJob, "cuda", fused=True, model=mlp, wrap=compiled),
    "compiled into graphs": partial(DeviceJob, "cuda", fused=True, model=mlp, wrap=compiled_into_graphs),
    "graphed model": partial(DeviceJob, "cuda", fused=True, model=mlp, wrap=graphed),
    "captured passes": partial(CapturedJob, with_update=False),
    "captured step": partial(CapturedJob, with_update=True),
}


@pytest.mark.parametrize("kind", JOBS)
def test_a_skip_leaves_no_trace(tmp_path, kind):
    def train(rank):
        torch.distributed.destroy_process_group()
        data = batches(20)
        data[12][0][0, 0] = NAN
        job = JOBS[kind]()
        bits = job.guarded(tmp_path, data, {"checkpoint.every": 8})
        assert_same_bits(bits, JOBS[kind]().plain(data, without={12}))
        return job.actions

    assert on_gpus(1, train) == [["skip"]]


@pytest.mark.parametrize("kind", JOBS)
def test_a_script_with_no_edits_keeps_its_bits(tmp_path, kind):
    ended = exec_script(lambda: JOBS[kind]().plain(batches(12)), tmp_path, plain=True)
    assert_same_bits(ended.result, ended.plain)
    assert ended.actions == [] and ("unguarded" in ended.stderr) == (kind == "captured step")


@pytest.mark.parametrize("with_update", [False, pytest.param(True, marks=pytest.mark.extra)])
def test_ranks_that_capture_their_all_reduce_keep_their_bits(tmp_path, with_update):
    def script():
        job = CapturedJob(with_update=with_update, warm_up=11)  # DDP times its first ten steps
        return job.plain(batches(16, seed=torch.distributed.get_rank()))

    ended = exec_script(script, tmp_path, ranks=2, plain=True, backend="nccl")
    assert_same_bits(ended.result, ended.plain)
    assert ended.actions == []
