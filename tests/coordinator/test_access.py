import os
import socket
import stat
import subprocess
import sys

import grpc
import pytest
from cryptography.exceptions import InvalidTag
from grpc_health.v1 import health_pb2, health_pb2_grpc

from guard.config import GuardConfig
from guard.coordinator import peers, standalone
from guard.coordinator.access import self_signed
from guard.coordinator.embedded import EmbeddedCoordinator
from guard.errors import CoordinatorUnavailable, GuardError, UsageError
from guard.launch.sealing import Recipient, seal
from guard.records import Overrides
from guard.runs.run_folder import RunFolder, RunRecord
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
def test_beyond_loopback_a_token_and_tls_are_needed(listen, monkeypatch, tmp_path):
    with pytest.raises(UsageError, match="--allow-anonymous"):
        standalone.access_for(tmp_path, listen)
    assert not standalone.access_for(tmp_path, listen, allow_anonymous=True).goes_by_account
    monkeypatch.setenv("GUARD_TOKEN", "only")
    assert standalone.access_for(tmp_path, listen, allow_plaintext=True).certificate is None
    access = standalone.access_for(tmp_path, listen)
    assert access.certificate and access.certificate == standalone.access_for(tmp_path, listen).certificate
    assert stat.S_IMODE((tmp_path / "coordinator.key").stat().st_mode) == 0o600
    for role in ("agent", "operator"):
        access.check(role, "Bearer only")
        with pytest.raises(methods.BadToken):
            access.check(role, None)


def test_a_copy_of_the_servers_own_certificate_is_all_that_a_client_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("GUARD_TOKEN", "only")
    for name in ("ours", "other"):
        standalone.access_for(tmp_path / name, "0.0.0.0:7450")
    cert, key = tmp_path / "ours/coordinator.crt", tmp_path / "ours/coordinator.key"
    with Served(tmp_path / "ours", "--tls-cert", cert, "--tls-key", key) as served:
        assert ask_status(Endpoint(served.address, "only", cert.read_text())) == ()
        with pytest.raises(CoordinatorUnavailable):
            ask_status(Endpoint(served.address, "only", (tmp_path / "other/coordinator.crt").read_text()))


def test_a_client_sends_no_token_in_the_clear_beyond_loopback(coordinator, monkeypatch):
    assert ask_status(Endpoint(coordinator.address, "secret")) == ()
    assert Endpoint("coordinator.example:7450", "secret").exposes_token
    assert not Endpoint("coordinator.example:7450").exposes_token
    monkeypatch.setattr("guard.wire.endpoint.is_loopback", lambda host: False)
    with pytest.raises(methods.Refused, match="GUARD_TLS_CA"):
        ask_status(Endpoint(coordinator.address, "secret"))
    monkeypatch.setenv("GUARD_ALLOW_PLAINTEXT", "1")
    assert ask_status(Endpoint(coordinator.address, "secret")) == ()


def test_only_its_worker_can_read_a_sealed_token():
    recipient = Recipient()
    sealed = seal("the-secret", recipient.public_key)
    assert b"secret" not in sealed and recipient.unseal(sealed) == "the-secret"
    with pytest.raises(InvalidTag):
        Recipient().unseal(sealed)


# The account is changed after the imports, since it may be unable to read them.
AS_ANOTHER_ACCOUNT = """
import os, sys, encodings.idna
from guard.records import Command
from guard.wire import client, endpoint, messages, methods
from tests.support.coordinators import worker
os.setuid(65534)
for address in sys.argv[1:]:
    for method, request in [
        (methods.STATUS, messages.RunQuery()),
        (methods.READ_HISTORY, messages.RunQuery(name="gpt")),
        (methods.PLACE_ORDER, messages.OrderRequest(name="gpt", command=Command(verb="stop"))),
        (methods.SYNC, messages.SyncRequest(worker=worker())),
    ]:
        try:
            client.Client(endpoint.Endpoint(address)).call(method, request, 30)
        except methods.WrongRole:
            print("refused")
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can take another account")
def test_with_no_token_another_account_is_refused(coordinator, connect, tmp_path):
    with Served(tmp_path / "served") as served:
        addresses = [coordinator.address, served.address]
        for address in addresses:
            connect(address)
        said = subprocess.check_output([sys.executable, "-c", AS_ANOTHER_ACCOUNT, *addresses], text=True)
        assert said.split() == ["refused"] * 8
        assert [len(ask_status(Endpoint(address))) for address in addresses] == [1, 1]


@pytest.mark.parametrize("kernel_tells", [True, False])
def test_a_caller_counts_only_while_it_is_connected(kernel_tells, monkeypatch):
    if kernel_tells and sys.platform == "linux":
        monkeypatch.setattr(peers, "_own_connections", lambda pid: [])
    else:
        monkeypatch.setattr(peers, "_user_by_kernel", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as server:
        callers = peers.LocalPeers(f"localhost:{server.getsockname()[1]}")
        with socket.create_connection(server.getsockname()) as caller:
            name = f"ipv4:127.0.0.1:{caller.getsockname()[1]}"
            assert callers.is_own(name)
        assert not callers.is_own(name)


def test_a_key_that_does_not_fit_is_named(tmp_path):
    (tmp_path / "cert").write_text(self_signed("localhost").chain)
    (tmp_path / "key").write_text(self_signed("localhost").key)
    with pytest.raises(UsageError, match="not the unencrypted key"):
        standalone.access_for(tmp_path, "localhost:0", tmp_path / "cert", tmp_path / "key")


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
