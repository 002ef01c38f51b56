import pytest

from tests.generator.runner import Runner


@pytest.fixture(scope="module")
def runner():
    with Runner() as runner:
        yield runner
