"""Builds both images with buildah, from what .ci/image-base has prepared, and runs them in a chroot."""

import json
import os
import shutil

import psutil
import pytest

from tests.support.coordinators import free_address
from tests.support.deployment import ROOT, fetch, missing, patiently, run, running, tool

pytestmark = [pytest.mark.slow, pytest.mark.extra, pytest.mark.timeout(1200)]

PREPARED = (ROOT / ".tools/images").resolve()
JOB = """
import torch, guard

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = [torch.full((8, 4), float("nan") if index == 5 else 1.0) for index in range(30)]

def train_step(batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss

for step in guard.watch(model, optimizer, name="job").train(train_step, batches, epochs=1):
    pass
"""


@pytest.fixture
def buildah(tmp_path, monkeypatch):
    """The command, with a store of its own that holds the image `base`."""
    if not (PREPARED / "wheels").exists() or os.geteuid():
        missing("needs root, and the base that `make test-extra` prepares")
    monkeypatch.setenv("BUILDAH_ISOLATION", "chroot")
    store = tmp_path / "store"
    command = (tool("buildah"), "--storage-driver=vfs", f"--root={store}", f"--runroot={tmp_path}/run")
    container = run(*command, "from", "scratch").stdout.strip()
    run(*command, "add", container, PREPARED / "base", "/")
    run(*command, "config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
    run(*command, "commit", "--format=docker", "--rm", container, "base")
    yield command
    shutil.rmtree(store)  # gigabytes


def container_of(buildah, target):
    """Builds the target. Returns the command that runs a program in it, and the image's config."""
    offline = (
        "--pull-never",
        "--build-arg=PYTHON_IMAGE=localhost/base",
        f"--volume={PREPARED}/wheels:/wheels:ro",
    )
    build = ("build", "--format=docker", "--file=deploy/Dockerfile", f"--target={target}", f"--tag={target}")
    run(*buildah, *build, *offline, ".", cwd=ROOT, seconds=900)
    config = json.loads(run(*buildah, "inspect", "--type=image", target).stdout)["Docker"]["config"]
    return (*buildah, "run", run(*buildah, "from", "--pull-never", target).stdout.strip()), config


def test_a_job_in_the_training_image_is_guarded_by_the_coordinators_image(buildah, tmp_path):
    coordinator, config = container_of(buildah, "coordinator")
    training, _ = container_of(buildah, "training")
    address, metrics = free_address(), free_address()
    serve = [
        {"0.0.0.0:7450": address, "0.0.0.0:9450": metrics}.get(word, word)
        for word in config["Entrypoint"] + config["Cmd"]
    ]
    env = ("env", f"GUARD_ADDRESS={address}", "GUARD_TOKEN=agents", "GUARD_OPERATOR_TOKEN=operators")
    env += ("GUARD_TLS_CA=",)  # on loopback the server makes no certificate

    with running(*coordinator, *env, *serve, log=tmp_path / "serve.log") as server:
        try:
            patiently(lambda: fetch(f"http://{metrics}/healthz"), server)
            run(*training, *env, "python", "-c", JOB)
            report = json.loads(run(*coordinator, *env, "guard", "report", "--name=job", "--json").stdout)
        finally:
            for process in psutil.Process(server.pid).children(recursive=True):
                process.kill()

    assert report["state"] == "finished"
    assert [(each["step"], each["actions"]) for each in report["incidents"] if each["actions"]] == [
        (5, ["skip"])
    ]
    assert [run(*image, "id", "-u").stdout for image in (coordinator, training)] == ["10001\n"] * 2
    # What KubeRay and the chart run in the training image, and where an id of OpenShift's must write.
    run(
        *training,
        "bash",
        "-c",
        "python -c 'import ray.dashboard.optional_deps, guard.launch.pre_stop' && ray --version",
    )
    run(*training[:-1], "--user=1000660000:0", training[-1], "sh", "-c", 'touch "$HOME/cache" /app/output')
