"""A real S3 server on loopback, behind a relay that can cut the line."""

import contextlib
import re
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time
import urllib.parse
from pathlib import Path

import pytest

_REQUEST = re.compile(rb"(?:GET|HEAD|PUT|POST|DELETE) (\S+) HTTP/1.1\r\n")
_ACCESS_DENIED = b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"


class Relay(socketserver.ThreadingTCPServer):
    """Passes `allowance` more bytes to the server, and then drops every connection."""

    daemon_threads = True
    allowance = float("inf")
    permits = None
    """Judges each request by its URL, as a bucket policy would."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), None)
        self.upstream = upstream

    def finish_request(self, client, _):
        with socket.create_connection(self.upstream) as server:
            threading.Thread(target=self._pump, args=(server, client, 0), daemon=True).start()
            self._pump(client, server, 1)

    def _pump(self, source, sink, cost):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and self.allowance > 0:
                request = _REQUEST.match(data) if cost and self.permits else None
                if request and not self.permits(urllib.parse.urlsplit(request[1].decode())):
                    source.sendall(_ACCESS_DENIED)
                    break
                self.allowance -= cost * len(data)
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def relay():
    pytest.importorskip("s3fs")
    moto = shutil.which("moto_server") or shutil.which("moto_server", path=Path(sys.executable).parent)
    if moto is None:
        pytest.skip("needs moto_server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    server = subprocess.Popen([moto, "-H", "127.0.0.1", "-p", str(address[1])], stderr=subprocess.DEVNULL)
    try:
        for _ in range(600):
            with contextlib.suppress(OSError), socket.create_connection(address):
                break
            time.sleep(0.1)
        with Relay(address) as relay:
            threading.Thread(target=relay.serve_forever, daemon=True).start()
            yield relay
            relay.shutdown()
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def s3(relay, monkeypatch, tmp_path):
    import s3fs

    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.server_address[1]}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    s3fs.S3FileSystem.clear_instance_cache()
    filesystem = s3fs.S3FileSystem(use_listings_cache=False)
    filesystem.mkdir("runs")
    return filesystem
