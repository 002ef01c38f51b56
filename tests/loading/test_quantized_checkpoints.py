"""`guard check`, `load` and `export` on quantized weights and moments."""

import pytest
import torch

import guard
from guard_agents.loading.check import check
from guard_agents.loading.inspection import inspect_checkpoint
from tests.support.checkpoints import saved
from tests.support.quantized import JOBS, eager, quantized_job, raw  # noqa: F401
from tests.support.training import NAN, assert_same_bits, batches

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("eager")]


@pytest.mark.parametrize("kind", JOBS)
def test_ours_and_torchs_are_healthy_and_load_into_the_same_quantization(kind, tmp_path):
    job = quantized_job(kind)
    job.guarded(tmp_path, batches(3))
    file = saved(tmp_path, {"model": job.bare.state_dict(), "optimizer": job.optimizer.state_dict()})
    for path in (file, max((tmp_path / "job" / "checkpoints").glob("step-*"))):
        findings = check(path).inspections[0].findings
        assert [each for each in findings if each.severity != "info"] == []
        other = quantized_job(kind, seed=3)
        other.plain(batches(1))
        guard.load(path, other.bare, other.optimizer)
        assert_same_bits(raw(other.bare.state_dict()), raw(job.bare.state_dict()))
        other.plain(batches(1))


def test_nan_inside_a_wrapper_is_found(tmp_path):
    job = quantized_job("8-bit moments")
    job.plain(batches(1))
    job.optimizer.state[job.bare.base.weight]["exp_avg"].scale[1] = NAN
    file = saved(tmp_path, job.optimizer.state_dict())
    assert [each.tensor for each in inspect_checkpoint(file).errors] == ["state.2.exp_avg.scale"]
    model = quantized_job("frozen float8").bare
    model.base.weight.qdata[0].copy_(torch.full((128,), NAN))
    file = saved(tmp_path, model.state_dict())
    assert [each.tensor for each in inspect_checkpoint(file).errors] == ["base.weight.qdata"]
    with pytest.raises(guard.CheckpointError, match="not finite"):
        guard.load(file, quantized_job("frozen float8").bare)


def test_a_wrapper_needs_its_class(tmp_path):
    model = quantized_job("frozen int8").bare
    file = saved(tmp_path, model.state_dict())
    for kind in ("8-bit moments", "frozen nf4"):
        with pytest.raises(guard.CheckpointError, match="Int8Tensor, whose values need that class"):
            guard.load(file, quantized_job(kind).bare)
    for source in (file, model):
        with pytest.raises(guard.CheckpointError, match=r"Int8Tensor|base\.weight"):
            guard.export(source, tmp_path / "model.safetensors")
