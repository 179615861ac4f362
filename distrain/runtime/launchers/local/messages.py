"""Messages between the driver and a local worker.

A message's content lies in an anonymous file, and only its descriptor crosses the socket. So
sending never blocks, even to a frozen worker, and all workers map one copy of a large state.
"""

import mmap
import os
import pickle
import socket
import struct
import tempfile
import weakref
from typing import NamedTuple

import cloudpickle
import numpy as np

from distrain.runtime.serialization import Packed, Serializer

SERIALIZER = Serializer(cloudpickle)

_CODE = struct.Struct("h")
_INDEX_SIZE = struct.Struct("Q")
_ALIGNMENT = 64


class Message(NamedTuple):
    code: int
    content: Packed | None


class SharedFile:
    """A pickle and its arrays, in memory that is freed with its last descriptor or mapping."""

    def __init__(self, packed: Packed) -> None:
        if hasattr(os, "memfd_create"):  # which, unlike /dev/shm, a container does not limit
            self.descriptor = os.memfd_create("distrain")
        else:
            with tempfile.TemporaryFile() as temporary:
                self.descriptor = os.dup(temporary.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        spans = []
        with open(self.descriptor, "wb", closefd=False) as file:
            for part in (memoryview(packed.data), *(array.data for array in packed.arrays)):
                file.write(bytes(-file.tell() % _ALIGNMENT))
                spans.append((file.tell(), file.write(part)))
            index = pickle.dumps(spans)
            file.write(index + _INDEX_SIZE.pack(len(index)))


def send(link: socket.socket, code: int = 0, content: SharedFile | None = None) -> None:
    socket.send_fds(link, [_CODE.pack(code)], [] if content is None else [content.descriptor])


def receive(link: socket.socket) -> Message | None:
    """None once the other end has been closed."""
    try:
        code, descriptors, _, _ = socket.recv_fds(link, _CODE.size, 1)
    except ConnectionError:
        return None
    if not code:
        return None
    return Message(_CODE.unpack(code)[0], _mapped(descriptors[0]) if descriptors else None)


def _mapped(descriptor: int) -> Packed:
    try:
        memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    finally:
        os.close(descriptor)
    end = len(memory) - _INDEX_SIZE.size
    (start, size), *spans = pickle.loads(memory[end - _INDEX_SIZE.unpack(memory[end:])[0] : end])
    arrays = tuple(np.frombuffer(memory, np.uint8, count, offset) for offset, count in spans)
    return Packed(memory[start : start + size], arrays)
