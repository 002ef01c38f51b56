import pytest

from guard.config import load_config
from guard.coordinator.embedded import EmbeddedCoordinator
from guard.records import Outcome
from guard.runs.run_folder import RunRecord
from guard.wire.link import Link
from tests.support.coordinators import Bench, pulse, worker


@pytest.fixture(autouse=True)
def no_inherited_credentials(monkeypatch):
    for name in ("GUARD_OPERATOR_TOKEN", "GUARD_TLS_CA", "GUARD_COORDINATOR_DIR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    bench.journal.close()


@pytest.fixture
def coordinator(tmp_path):
    with EmbeddedCoordinator(tmp_path / "gpt") as coordinator:
        yield coordinator


@pytest.fixture
def connect():
    """Opens links that are closed after the test. Rank 0's is registered, unless `register` is false."""
    links = []

    def connect(address, config=None, *, register=True, beat=pulse, **fields):
        who = worker(**fields)
        links.append(link := Link(address, who, beat, heartbeat=0.05))
        if register and who.rank == 0:
            link.register(load_config(config), RunRecord(run_id=who.run_id), 30)
        return link

    yield connect
    for link in links:
        link.close(Outcome.FINISHED)
