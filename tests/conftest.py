import gc
import os
import sys

import pytest
from hypothesis import settings

from tests import imitation

pytest_plugins = ["tests.support.s3"]

os.environ.setdefault("OMP_NUM_THREADS", "1")
# The barrier would hide our own bugs. Its tests close it again.
os.environ["GUARD_BARRIER"] = "open"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("imitation"):
            item.add_marker("gpu")


@pytest.fixture(autouse=True)
def required_device(request):
    """Skips a test whose device is missing, and fails one in which the guard hid an error of the device."""
    if request.node.get_closest_marker("imitation") and not imitation.IS_ACTIVE:
        pytest.skip("needs the imitation of CUDA: run `make test-imitation`")
    if request.node.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU, or `make test-imitation`")
    imitation.refusals.clear()
    yield
    assert not imitation.refusals, imitation.refusals[0]


@pytest.fixture(autouse=True)
def no_inherited_guard_settings(monkeypatch):
    for name in ("GUARD_ADDRESS", "GUARD_ASSIGNMENT", "GUARD_TOKEN", "GUARD_WEBHOOK"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def no_compiled_code_of_earlier_tests():
    """Once a process has any, the guard reads no layer and runs no race there."""
    if "torch._dynamo" in sys.modules:
        from guard_agents.torch_internals.compiler import has_compiled_code

        if has_compiled_code():
            sys.modules["torch"].compiler.reset()


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """The guard scans the heap as a run starts, and this process has imported every trainer there is."""
    gc.collect()
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("guard_agents.model.heap.is_frozen", lambda objects: False)
        yield
