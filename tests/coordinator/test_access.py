import stat
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from guard.config import GuardConfig
from guard.coordinator import standalone
from guard.coordinator.access import self_signed
from guard.coordinator.embedded import EmbeddedCoordinator
from guard.errors import CoordinatorUnavailable, GuardError, UsageError
from guard.records import Overrides
from guard.run_folder import RunFolder, RunRecord
from guard.wire import codec, coordinator_pb2, discovery, limits, methods
from guard.wire.client import Client
from guard.wire.endpoint import Endpoint, split_address
from guard.wire.messages import RegisterRequest, RunQuery, SyncRequest
from tests.support.coordinators import Served, divergence, incident, worker

# Stands in for an installation without the training libraries.
WITHOUT_TRAINING_LIBRARIES = (
    "import sys; sys.modules.update(dict.fromkeys(['torch', 'ray', 'numpy', 'guard_agents']));"
    "from guard.cli.app import main; main()"
)


def ask_status(endpoint):
    with Client(endpoint) as client:
        return client.call(methods.STATUS, RunQuery(), 30).runs


def test_serve_with_tls_and_a_token_for_each_role(connect, tmp_path, monkeypatch):
    certificate = self_signed("127.0.0.1")
    (tmp_path / "cert").write_text(certificate.chain)
    (tmp_path / "key").write_text(certificate.key)
    flags = ["--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key", "--metrics", "127.0.0.1:0"]
    tokens = {"GUARD_TOKEN": "agent-secret\n", "GUARD_OPERATOR_TOKEN": "operator-secret"}
    command = (sys.executable, "-c", WITHOUT_TRAINING_LIBRARIES)
    with Served(tmp_path / "journal", *flags, env=tokens, command=command) as served:
        monkeypatch.setenv("GUARD_TLS_CA", str(tmp_path / "cert"))
        for token, words in [
            ("", "needs a token"),
            ("wrong", "refused the token"),
            ("operator-secret", "agent token"),
        ]:
            monkeypatch.setenv("GUARD_TOKEN", token)
            with pytest.raises(GuardError, match=words):
                connect(served.address)
        monkeypatch.setenv("GUARD_TOKEN", "agent-secret")
        assert connect(served.address).decide(divergence(), Overrides(), 30).incident.actions
        with pytest.raises(methods.WrongRole, match="GUARD_OPERATOR_TOKEN"):
            ask_status(Endpoint(served.address, "agent-secret", certificate.chain))
        assert len(ask_status(Endpoint(served.address, "operator-secret", certificate.chain))) == 1
        for ca in (None, self_signed("127.0.0.1").chain):
            with pytest.raises(CoordinatorUnavailable):
                ask_status(Endpoint(served.address, "operator-secret", ca))
    assert "diverged" in served.log and "secret" not in served.log
    assert not any(b"secret" in file.read_bytes() for file in served.dir.iterdir())


def test_a_launchers_coordinator_secures_itself(connect, tmp_path, monkeypatch):
    folder = RunFolder(tmp_path / "runs", "gpt")
    with EmbeddedCoordinator(tmp_path / "scratch", host="127.0.0.1") as coordinator:
        for name, value in coordinator.environment.items():
            monkeypatch.setenv(name, value)
        connect(coordinator.address, register=False).register(
            GuardConfig(), RunRecord(run_id="id"), 30, folder
        )
        with pytest.raises(methods.WrongRole):
            ask_status(coordinator.endpoint)
        operator = discovery.find(folder)
        assert [run.name for run in ask_status(operator)] == ["gpt"]
        assert operator.token not in repr(operator) + (folder.local_path / discovery.FILE_NAME).read_text()
        assert stat.S_IMODE((tmp_path / "scratch" / discovery.FILE_NAME).stat().st_mode) == 0o600


@pytest.mark.parametrize("listen", ["0.0.0.0:7450", ":7450", "[::]:7450", "coordinator.example:7450"])
def test_beyond_loopback_a_token_is_needed(listen, monkeypatch):
    with pytest.raises(UsageError, match="--allow-anonymous"):
        standalone.access_for(listen, None, None, False)
    assert standalone.access_for(listen, None, None, True).agent_token is None
    monkeypatch.setenv("GUARD_TOKEN", "only")
    for role in ("agent", "operator"):
        standalone.access_for(listen, None, None, False).check(role, "Bearer only")
        with pytest.raises(methods.BadToken):
            standalone.access_for(listen, None, None, False).check(role, None)


def test_a_key_that_does_not_fit_is_named(tmp_path):
    (tmp_path / "cert").write_text(self_signed("localhost").chain)
    (tmp_path / "key").write_text(self_signed("localhost").key)
    with pytest.raises(UsageError, match="not the unencrypted key"):
        standalone.access_for("localhost:0", tmp_path / "cert", tmp_path / "key", False)


@pytest.mark.parametrize(
    "address", ["", "7450", "host", "host:port", "host:70000", "http://host:1", "::1:7450"]
)
def test_a_bad_address_is_explained(address):
    with pytest.raises(UsageError, match="HOST:PORT"):
        split_address(address)


def registration(config_json="{}", **fields):
    return codec.encode(RegisterRequest(worker=worker(**fields), config_json=config_json, record=RunRecord()))


def edited_sync(**changes):
    message = coordinator_pb2.SyncRequest.FromString(
        codec.encode(SyncRequest(worker=worker(), incidents=(incident(),)))
    )
    for name, value in changes.items():
        setattr(message.incidents[0], name, value)
    return message.SerializeToString()


def test_bad_messages_get_a_clear_status_and_harm_no_run(coordinator, connect):
    link = connect(coordinator.address)
    bad = [
        (methods.SYNC, b"\xff\xff\xff", "INVALID_ARGUMENT", "not a protobuf"),
        (methods.DECIDE, b"", "INVALID_ARGUMENT", "worker"),
        (methods.SYNC, edited_sync(kind="gremlins"), "INVALID_ARGUMENT", "incidents.0.kind"),
        (methods.SYNC, edited_sync(message="x" * 9000), "INVALID_ARGUMENT", "8000 characters"),
        (methods.SYNC, edited_sync(time=float("nan")), "INVALID_ARGUMENT", "finite"),
        (methods.SYNC, codec.encode(SyncRequest(worker=worker(rank=9))), "INVALID_ARGUMENT", "no rank 9"),
        (methods.SYNC, bytes(limits.REQUEST_BYTES + 1), "RESOURCE_EXHAUSTED", "larger than max"),
        (methods.REGISTER, registration(run="../up"), "INVALID_ARGUMENT", "bad run name"),
        (methods.REGISTER, registration(run="b", host="h" * 300), "INVALID_ARGUMENT", "255 characters"),
        (methods.REGISTER, registration(run="b", world_size=2**40), "INVALID_ARGUMENT", "ranks"),
        (methods.REGISTER, registration('{"mode": 1}', run="b"), "INVALID_ARGUMENT", "mode"),
    ]
    with grpc.insecure_channel(coordinator.address, [("grpc.enable_http_proxy", 0)]) as channel:
        for method, data, code, words in bad:
            with pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary(method.path)(data, 30)
            assert refusal.value.code().name == code and words in refusal.value.details()
        for service in ("", methods.SERVICE):
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert health.status == health.SERVING
    assert link.decide(divergence(), Overrides(), 30).incident.actions
    assert [(run.name, run.incidents) for run in ask_status(coordinator.endpoint)] == [("gpt", 1)]
