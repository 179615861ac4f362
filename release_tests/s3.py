"""A real S3 server on loopback, behind a proxy that misbehaves on request.

    with s3.running() as store:
        trainer.save(store.url("a.pt"))
        with store.proxy.refusing():
            ...

It needs s3fs, and `minio` on the PATH or where `make install-stores` puts it.
"""

import contextlib
import math
import os
import shutil
import socket
import struct
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import fsspec

_HOST, _BUCKET = "127.0.0.1", "bucket"
_USER, _PASSWORD = "dummy-user", "dummy-password"
_INSTALLED = Path(__file__).parents[1] / ".minio" / "bin"


class Proxy:
    """Forwards TCP to a port on loopback, and counts the bytes. A fault lasts for a block."""

    def __init__(self, server_port: int) -> None:
        self.uploaded = self.downloaded = self.connections = self.cuts = 0
        self._server_port = server_port
        self._reserved = _bound(0)  # keeps the port while nothing listens on it
        self.port: int = self._reserved.getsockname()[1]
        self._lock = threading.Lock()
        self._open: set[socket.socket] = set()
        self._flowing = threading.Event()
        self._flowing.set()
        self._bytes_per_s = self._cut_at = math.inf
        self._cuts_left: float = 0
        self._listen()

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """As a server that is down: open connections are reset, and new ones refused."""
        self._stop_listening()
        try:
            yield
        finally:
            self._listen()

    @contextlib.contextmanager
    def hanging(self) -> Iterator[None]:
        """Connections are accepted, and nothing moves until the block ends."""
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    @contextlib.contextmanager
    def slowed(self, bytes_per_s: float) -> Iterator[None]:
        """For each connection and direction."""
        self._bytes_per_s = bytes_per_s
        try:
            yield
        finally:
            self._bytes_per_s = math.inf

    @contextlib.contextmanager
    def cutting(self, after_bytes: int, times: float = math.inf) -> Iterator[None]:
        """Reset a connection once one request or one answer has come to so many bytes."""
        self._cut_at, self._cuts_left = after_bytes, times
        try:
            yield
        finally:
            self._cuts_left = 0

    def reset_counts(self) -> None:
        with self._lock:
            self.uploaded = self.downloaded = self.connections = self.cuts = 0

    def close(self) -> None:
        self._stop_listening()
        self._flowing.set()
        self._reserved.close()

    def _listen(self) -> None:
        self._listener = _bound(self.port)
        self._listener.listen(128)
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    def _stop_listening(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._accepting.join()
        self._listener.close()
        for client in list(self._open):
            _reset(client)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self._open.add(client)
                self.connections += 1
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, socket.create_connection((_HOST, self._server_port)) as server:
            moved = {"uploaded": 0, "downloaded": 0}  # since the other side last spoke
            answers = (server, client, "downloaded", moved)
            answering = threading.Thread(target=self._forward, args=answers, daemon=True)
            answering.start()
            self._forward(client, server, "uploaded", moved)
            answering.join()
            self._open.discard(client)

    def _forward(
        self, source: socket.socket, target: socket.socket, count: str, moved: dict[str, int]
    ) -> None:
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while chunk := source.recv(2**16):
                self._flowing.wait()
                with self._lock:
                    moved.update(dict.fromkeys(moved, 0) | {count: moved[count] + len(chunk)})
                    if self._cuts_left and moved[count] >= self._cut_at:
                        self._cuts_left, self.cuts = self._cuts_left - 1, self.cuts + 1
                        break
                    setattr(self, count, getattr(self, count) + len(chunk))
                if delay := len(chunk) / self._bytes_per_s:
                    time.sleep(delay)
                target.sendall(chunk)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@dataclass(frozen=True)
class Store:
    proxy: Proxy
    direct: Any  # an fsspec file system that goes around the proxy, and caches no listing

    def url(self, name: str) -> str:
        return f"s3://{_BUCKET}/{name}"


@contextlib.contextmanager
def running() -> Iterator[Store]:
    """In the block, ``s3://`` means the proxy, here and in the processes that this one starts."""
    with _server() as port, contextlib.closing(Proxy(port)) as proxy:
        others = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "FSSPEC_S3"))}
        with mock.patch.dict(os.environ, others | _client_settings(proxy.port), clear=True):
            direct = fsspec.filesystem(
                "s3", endpoint_url=f"http://{_HOST}:{port}", use_listings_cache=False
            )
            direct.mkdir(_BUCKET)
            yield Store(proxy, direct)


def _client_settings(port: int) -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": f"http://{_HOST}:{port}",
        "AWS_ACCESS_KEY_ID": _USER,
        "AWS_SECRET_ACCESS_KEY": _PASSWORD,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": _HOST,
    }


@contextlib.contextmanager
def _server() -> Iterator[int]:
    program = shutil.which("minio", path=_INSTALLED) or shutil.which("minio")
    if program is None:
        raise FileNotFoundError("There is no `minio`. Run `make install-stores`.")
    with _bound(0) as free:
        port: int = free.getsockname()[1]
    settings = {
        "MINIO_ROOT_USER": _USER,
        "MINIO_ROOT_PASSWORD": _PASSWORD,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",  # or it asks its makers for a newer version
        "MINIO_CI_CD": "1",  # or it takes gigabytes of memory in advance
    }
    with tempfile.TemporaryDirectory() as home, open(f"{home}/log", "w") as log:
        command = [program, "server", "--quiet", "--address", f"{_HOST}:{port}", f"{home}/data"]
        server = subprocess.Popen(command, env=settings | {"HOME": home}, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 60
            while not _is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"minio has not started: {Path(log.name).read_text()}")
                time.sleep(0.05)
            yield port
        finally:
            server.kill()
            server.wait()


def _is_ready(port: int) -> bool:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError):
        opener.open(f"http://{_HOST}:{port}/minio/health/cluster", timeout=5).close()
        return True
    return False


def _bound(port: int) -> socket.socket:
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    bound.bind((_HOST, port))
    return bound


def _reset(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.shutdown(socket.SHUT_RDWR)
