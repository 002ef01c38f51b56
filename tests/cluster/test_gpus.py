"""Ray hands out GPUs that a node only claims to have, so torch sees none of them."""

import json
import re

import pytest
import ray.train.torch
import torch

import guard
from guard.errors import UsageError
from tests.support.launching import ray_cluster

pytestmark = [
    pytest.mark.slow,
    pytest.mark.extra,
    pytest.mark.skipif(torch.cuda.is_available(), reason="torch sees real GPUs"),
]

SCRIPT = """
import json, os
index = json.loads(os.environ["GUARD_ASSIGNMENT"])["device_index"]
print(json.dumps([int(os.environ["LOCAL_RANK"]), index, os.environ["CUDA_VISIBLE_DEVICES"].split(",")]))
"""


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as cluster:
        cluster.add_node(num_cpus=1, num_gpus=4)
        yield cluster


@pytest.mark.parametrize(("share", "indices", "count"), [(2, [0, 2], 4), (0.5, [0, 0, 1], 2)])
def test_ranks_get_their_own_gpus_and_hear_that_torch_sees_none(on_cluster, tmp_path, share, indices, count):
    (tmp_path / "train.py").write_text(SCRIPT)
    with on_cluster("--workers", len(indices), "--gpus-per-worker", share, "train.py") as launch:
        assert launch.finish() == 0
    ranks = sorted(map(json.loads, re.findall(r"(?m)^\[.*", launch.output)))
    assert sorted(index for _, index, _ in ranks) == indices
    assert all(visible == ranks[0][2] and len(set(visible)) == count for _, _, visible in ranks)
    assert launch.output.count("sees no GPU") == 1


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a CPU build of torch")
def test_a_trainer_that_was_given_gpus_does_not_train_on_the_cpu(cluster, tmp_path):
    trainer = guard.GuardedTrainer(
        lambda: guard.prepare(torch.nn.Linear(1, 1)),
        scaling_config=ray.train.ScalingConfig(use_gpu=True),
        torch_config=ray.train.torch.TorchConfig(backend="gloo"),
        run_config=ray.train.RunConfig(name="job", storage_path=str(tmp_path)),
    )
    with ray.init(cluster.address), pytest.raises(UsageError, match="built without GPU support"):
        trainer.fit()
