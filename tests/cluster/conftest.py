import functools

import pytest

from tests.support import faulty_job
from tests.support.launching import guard_run, ray_cluster
from tests.support.ranks import on_ranks


@pytest.fixture(scope="module")
def cluster():
    """Two nodes with two CPUs each, beside the head."""
    with ray_cluster() as cluster:
        for _ in range(2):
            cluster.add_node(num_cpus=2)
        yield cluster


@pytest.fixture
def on_cluster(cluster, tmp_path):
    def launch(*arguments, **variables):
        return guard_run("--ray-address", cluster.address, *arguments, cwd=tmp_path, **variables)

    return launch


@pytest.fixture(scope="session")
def plain_digest():
    @functools.cache
    def plain_digest(world_size, without=None):
        return on_ranks(world_size, faulty_job.plain_digest, without)[0]

    return plain_digest
