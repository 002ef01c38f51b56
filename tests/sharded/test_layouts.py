"""Every promise under every layout, on real ranks."""

import json
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from guard import export
from tests.support import layouts
from tests.support.cli import guard  # noqa: F401
from tests.support.ranks import on_ranks
from tests.support.training import NAN, assert_same_bits, batches, mse, once
from tests.support.unedited import exec_script

STEPS = 18
SLOW, EXTRA = [pytest.mark.slow], [pytest.mark.slow, pytest.mark.extra]
GLOO_RUNS_1F1B = pytest.mark.skipif(torch.__version__ < "2.7", reason="the plain loop hangs on gloo")
LAYOUTS = {
    "ddp": (2, layouts.Ddp, EXTRA),
    "fsdp2": (2, layouts.Fsdp, EXTRA),
    "hybrid": (4, layouts.Hybrid, EXTRA),
    "tensor": (2, layouts.Tensor, EXTRA),
    "sequence": (2, layouts.Sequence, EXTRA),
    "fsdp2_tensor": (4, layouts.FsdpTensor, SLOW),
    "pipeline": (2, layouts.Pipeline, [GLOO_RUNS_1F1B]),
    "pipeline_interleaved": (2, layouts.Interleaved, EXTRA),
    "pipeline_fsdp2": (4, layouts.PipelineFsdp, EXTRA),
    "zero0": (2, partial(layouts.Zero, 0), EXTRA),
    "zero1": (2, partial(layouts.Zero, 1), EXTRA),
    "zero2": (2, partial(layouts.Zero, 2), EXTRA),
    "zero3": (2, partial(layouts.Zero, 3), SLOW),
}


def healthy(make, folder, expected):
    job = make()
    assert_same_bits(job.guarded(folder, job.data(STEPS)), expected)
    assert job.incidents == []
    return job


def skip(make, folder):
    """One share has a NaN and later a spike. There is no snapshot, and nothing may be trained again."""
    job = make()
    data, is_last = job.data(STEPS), job.share == job.shares - 1
    data[9][0][2, 1] *= NAN if is_last else 1
    data[15][1][2] += 1e4 * is_last
    bits = job.guarded(folder, data, {"snapshot.memory": 0})
    assert [(each.step, each.kind, each.actions) for each in job.incidents] == [
        (9, "non_finite", ("skip",)),
        (15, "gradient_spike", ("skip",)),
    ]
    assert job.incidents[0].phase == "input"
    assert job.runs <= STEPS + 6
    assert_same_bits(bits, make().plain(data, without=(9, 15)))


def rollback(make, folder, expected, size):
    job, first_time = make(), once()

    def spoil(index):
        if index == 11 and first_time() and job.rank == size - 1:
            job.last_weight().view(-1)[0] = NAN

    assert_same_bits(job.guarded(folder, job.data(STEPS), body=spoil), expected)
    assert job.actions == ["rollback"]


def resume(make, folder, expected):
    job = make()
    job.guarded(folder, job.data(STEPS), steps=7)
    job = make()
    assert_same_bits(job.guarded(folder, job.data(STEPS), steps=STEPS), expected)
    assert (job.indices[0], job.incidents) == (7, [])


def first_step_in_one_process(shares):
    model = layouts.whole_model()
    loss = sum(mse(model, batches(STEPS, share, size=8)[0]) for share in range(shares)) / shares
    loss.backward()
    return loss.item(), torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item()


@pytest.mark.parametrize(
    ("size", "make"),
    [pytest.param(size, make, id=name, marks=marks) for name, (size, make, marks) in LAYOUTS.items()],
)
def test_a_layout_keeps_every_promise(tmp_path, guard, size, make):  # noqa: F811
    def scenarios(rank):
        plain = make()
        expected = plain.plain(plain.data(STEPS))
        job = healthy(make, tmp_path / "healthy", expected)
        skip(make, tmp_path / "skip")
        rollback(make, tmp_path / "rollback", expected, size)
        resume(make, tmp_path / "resume", expected)
        return job.shares, job.losses[0], job.weights()

    shares, losses, weights = zip(*on_ranks(size, scenarios), strict=True)
    loss, norm = first_step_in_one_process(shares[0])
    assert losses == pytest.approx([loss] * size, rel=1e-5)
    _, report = guard("report", "--dir", tmp_path / "healthy", "--name", "job", "--json")
    recorded = json.loads(report)["branches"][0]["grad_norm"][0]
    assert recorded == pytest.approx(norm, rel=1e-3)
    assert guard("check", tmp_path / "healthy" / "job")[0] == 0
    exported = load_file(export(tmp_path / "healthy" / "job", tmp_path / "model.safetensors"))
    assert exported.keys() == layouts.whole_model().state_dict().keys()
    assert_same_bits(exported, {key: value for part in weights for key, value in part.items()})


def unedited_loop(make, bad):
    job = make()
    data = job.data(STEPS)
    data[9][0][2, 1] *= NAN if bad and job.share == job.shares - 1 else 1
    for batch in data:
        job.step(batch)
    is_finite = torch.tensor(all(each.isfinite().all() for each in job.weights().values()))
    dist.all_reduce(is_finite, dist.ReduceOp.MIN)
    return job.bits(), bool(is_finite)


@pytest.mark.parametrize(
    ("size", "make"),
    [
        pytest.param(size, make, id=name, marks=SLOW if name == "pipeline" else EXTRA)
        for name, (size, make, _) in LAYOUTS.items()
    ],
)
def test_a_layout_in_an_unedited_script(tmp_path, size, make):
    healthy = exec_script(lambda: unedited_loop(make, bad=False), tmp_path, ranks=size, plain=True)
    assert_same_bits(healthy.result[0], healthy.plain[0])
    assert healthy.incidents == []
    assert "guarding" in healthy.stderr and "unguarded" not in healthy.stderr, healthy.stderr
    (folder := tmp_path / "bad").mkdir()
    ended = exec_script(lambda: unedited_loop(make, bad=True), folder, ranks=size)
    assert ended.result[1], ended.stderr
    assert [(each.step, each.actions) for each in ended.incidents] == [(9, ("skip",))]
