import os

import pytest
from hypothesis import settings

pytest_plugins = ["tests.support.s3"]

os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_inherited_guard_settings(monkeypatch):
    for name in ("GUARD_ADDRESS", "GUARD_ASSIGNMENT", "GUARD_TOKEN", "GUARD_WEBHOOK"):
        monkeypatch.delenv(name, raising=False)
