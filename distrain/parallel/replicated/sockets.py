"""Unix sockets between the ranks of one host, as a barrier and a failure detector.

A system call is a memory fence on any processor, which a flag in shared memory is not, and a
socket closes by itself when its process dies.
"""

import contextlib
import os
import secrets
import select
import socket
import struct
import time
import weakref

from distrain.distributed.communicator import Communicator, PeerError

MAX_MESSAGE_BYTES = 64 * 1024
_SPIN_S = 0.002
_CREDENTIALS = struct.Struct("3i")  # process, user, group

_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class PeerSockets:
    """Owns this rank's socket to each other rank."""

    def __init__(self, rank: int, sockets: dict[int, socket.socket], timeout_s: float) -> None:
        self._rank, self._sockets, self._timeout_s = rank, sockets, timeout_s
        # With too few cores, a spinning rank would only keep its peer from running.
        self._spin_s = _SPIN_S if len(sockets) < len(os.sched_getaffinity(0)) else 0.0
        _open_sockets.update(sockets.values())

    @classmethod
    def try_connect(cls, comm: Communicator, timeout_s: float) -> "PeerSockets | None":
        """Connect every pair of ranks. If any pair cannot connect, all ranks get None."""
        sockets: dict[int, socket.socket] = {}
        with _new_socket() as listener:
            listener.bind(f"\0distrain-{secrets.token_hex(16)}")  # abstract: leaves no file
            listener.listen(comm.size)
            listener.settimeout(timeout_s)
            addresses = comm.all_gather_object(listener.getsockname())
            try:
                for rank in range(comm.rank):
                    sockets[rank] = _new_socket()
                    sockets[rank].connect(addresses[rank])
                    sockets[rank].send(str(comm.rank).encode())
                is_connected = True
            except OSError:  # containers on one host do not share these addresses
                is_connected = False
            if not all(comm.all_gather_object(is_connected)):
                for link in sockets.values():
                    link.close()
                return None
            while len(sockets) < comm.size - 1:
                link, _ = listener.accept()
                if _user_of(link) == os.geteuid():
                    sockets[int(link.recv(16))] = link
                else:
                    link.close()
        return cls(comm.rank, sockets, timeout_s)

    def all_gather(self, message: bytes = b".") -> list[bytes]:
        """Every rank's message, in rank order. No rank returns before all have called."""
        for link in self._sockets.values():
            with contextlib.suppress(ConnectionError):  # the read will report who has left
                link.send(message)
        messages = [message] * (len(self._sockets) + 1)
        for rank, link in self._sockets.items():
            messages[rank] = self._receive(rank, link)
        return messages

    def broadcast_descriptor(self, descriptor: int | None) -> int:
        """Send rank 0's file descriptor to the other ranks."""
        if descriptor is None:
            self._wait(0, self._sockets[0])
            received = []
            with contextlib.suppress(ConnectionError):
                received = socket.recv_fds(self._sockets[0], 1, 1)[1]
            if not received:
                raise PeerError("Worker 0 has left.")
            return received[0]
        for link in self._sockets.values():
            with contextlib.suppress(ConnectionError):  # the next all-gather will report it
                socket.send_fds(link, [b"."], [descriptor])
        return descriptor

    def close(self) -> None:
        for link in self._sockets.values():
            link.close()

    def _receive(self, rank: int, link: socket.socket) -> bytes:
        stop_spinning = time.perf_counter() + self._spin_s
        while True:
            try:
                message = link.recv(MAX_MESSAGE_BYTES, socket.MSG_DONTWAIT)
            except BlockingIOError:
                if time.perf_counter() < stop_spinning:
                    os.sched_yield()
                else:
                    self._wait(rank, link)
                continue
            except ConnectionError:
                message = b""
            if not message:
                raise PeerError(f"Worker {rank} has left.")
            return message

    def _wait(self, rank: int, link: socket.socket) -> None:
        poller = select.poll()
        poller.register(link, select.POLLIN)
        if not poller.poll(min(self._timeout_s * 1000, 2**31 - 1)):
            raise PeerError(f"Worker {rank} did not answer within {self._timeout_s:g} s.")


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _user_of(link: socket.socket) -> int:
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


def _close_inherited_sockets() -> None:
    # A loader process that kept them open would hide its worker's death.
    for link in list(_open_sockets):
        link.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_sockets)
