"""A Ray that lacks a private name loses only what needs that name."""

import subprocess
import sys

import pytest

from guard.launch import ray_internals
from guard.launch.ray_internals import UnsupportedRay


def test_a_private_ray_is_not_started_if_its_api_server_cannot_be_left_out(tmp_path):
    code = (
        "import ray, ray._private.node as node; from guard.launch import ray_internals;"
        "del node.Node.start_api_server; ray.init = lambda *_, **__: print('started');"
        f"ray_internals.start_isolated_ray({str(tmp_path)!r}, 1)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == ""
    assert "UnsupportedRay" in done.stderr and "start_api_server" in done.stderr


def test_a_missing_name_is_an_error_that_names_it(monkeypatch):
    monkeypatch.delattr("ray._private.state.GlobalState.get_max_resources_from_cluster_config")
    with pytest.raises(UnsupportedRay, match="get_max_resources_from_cluster_config"):
        ray_internals.autoscaler_limits()


def test_a_job_goes_on_with_one_warning_when_drained_nodes_cannot_be_seen(monkeypatch, caplog):
    monkeypatch.delattr("ray._private.state.GlobalState.get_draining_nodes")
    assert [ray_internals.draining_node_ids() for _ in range(2)] == [set(), set()]
    assert len([record for record in caplog.records if "get_draining_nodes" in record.message]) == 1
