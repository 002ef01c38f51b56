"""The Dockerfile and the compose file."""

import json
import os
import re
import shutil
import signal
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.support import troubled_job
from tests.support.coordinators import Served
from tests.support.deployment import CHART, ROOT, run, tool

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
COPIED = [path for line in re.findall(r"^COPY ([^-].*)", DOCKERFILE, re.M) for path in line.split()[:-1]]
SECRETS = {"GUARD_TOKEN": "agents", "GUARD_OPERATOR_TOKEN": "operators", "GRAFANA_PASSWORD": "admins"}


def compose_config(env):
    file = ROOT / "deploy/compose.yaml"
    return run(tool("docker-compose"), "-f", file, "config", "--format", "json", env=env, check=False)


def test_the_build_context_holds_just_what_is_copied():
    let_in = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    assert sorted(let_in) == sorted(COPIED)
    assert all((ROOT / path).exists() for path in COPIED)


def test_the_chart_and_compose_name_this_release():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    compose = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    assert compose["services"]["coordinator"]["image"] == f"training-guard:{version}"


def test_the_chart_tells_kuberay_the_images_version_of_ray():
    [minor] = re.findall(r"^ARG RAY=.*==(\d+\.\d+)", DOCKERFILE, re.M)
    assert f'rayVersion: "{minor}.' in (CHART / "templates/rayjob.yaml").read_text()


@pytest.mark.slow
def test_compose_is_valid_mounts_what_exists_and_publishes_on_loopback_only():
    done = compose_config(SECRETS)
    assert (done.returncode, done.stderr) == (0, "")
    services = json.loads(done.stdout)["services"].values()
    mounted = [
        each["source"] for service in services for each in service["volumes"] if each["type"] == "bind"
    ]
    assert len(mounted) == 4
    assert all(Path(source).exists() for source in mounted)
    assert {port["host_ip"] for service in services for port in service["ports"]} == {"127.0.0.1"}


@pytest.mark.slow
@pytest.mark.parametrize("secret", SECRETS)
def test_compose_has_no_default_secret(secret):
    refused = compose_config(SECRETS | {secret: ""})
    assert refused.returncode != 0
    assert secret in refused.stderr


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("GUARD_TEST_INSTALL"), reason="uses pip: set GUARD_TEST_INSTALL=1")
def test_the_coordinator_images_environment_serves_a_job_without_torch_ray_or_numpy(tmp_path):
    source, environment = tmp_path / "src", tmp_path / "guard"
    for path in COPIED:
        (source / path).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / path).is_dir() else shutil.copy)(ROOT / path, source / path)
    run(sys.executable, source / "deploy/install_coordinator.py", environment)
    shutil.rmtree(source)
    installed = {path.name for path in environment.glob("lib/*/site-packages/*")}
    assert "grpc" in installed
    assert not installed & {"torch", "ray", "numpy"}

    guard = environment / "bin/guard"
    with Served(tmp_path / "journal", command=[guard], env=SECRETS) as served:
        env = SECRETS | {"GUARD_ADDRESS": served.address}
        run(sys.executable, troubled_job.__file__, env=env, cwd=tmp_path, check=False)
        assert "halted" in run(guard, "status", env=env).stdout
        page = run(guard, "report", "--name", "troubled", "--output", "-", env=env).stdout
        assert served.stop(signal.SIGTERM) == 0
    assert "Halted at step" in page
    assert "<svg" in page
