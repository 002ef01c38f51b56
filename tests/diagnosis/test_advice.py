"""The advice speaks of the user's code, and not of the kernels that torch runs for it."""

import pytest
import torch

import guard
from guard_agents.diagnosis.origin import operation_name
from tests.support.training import Job, batches, mlp, mse


@pytest.mark.parametrize(
    ("term", "advice"),
    [
        (lambda zero: torch.linalg.eigh(torch.eye(3) + zero)[1].cumsum(0).sum(), "some are equal"),
        (lambda zero: torch.linalg.qr(torch.ones(3, 3).triu(1) + zero)[0].cumsum(0).sum(), "singular"),
    ],
)
def test_a_factorisation_whose_derivative_does_not_exist(tmp_path, term, advice):
    job = Job(mlp, loss=lambda model, batch: mse(model, batch) + term(0 * model.fc1.weight[:3, :3]))
    with pytest.raises(guard.Halted, match=advice) as halt:
        job.guarded(tmp_path, batches(6))
    assert "divisor" not in str(halt.value)


@pytest.mark.parametrize(
    "kernel",
    [
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_cudnn_attention",
        "_flash_attention_forward",
    ],
)
def test_every_attention_kernel_goes_by_the_name_that_users_call(kernel):
    assert hasattr(torch.ops.aten, kernel)
    assert operation_name(kernel) == "scaled_dot_product_attention"
