"""Messages between the driver and a local worker.

A message's content lies in an anonymous file, and only its descriptor crosses the socket. So
sending never blocks, even to a frozen worker, and all workers map one copy of a large state.
"""

import errno
import mmap
import os
import pickle
import socket
import struct
import weakref
from typing import NamedTuple

import cloudpickle
import numpy as np

from distrain.distributed.anonymous_file import create_anonymous_file
from distrain.runtime.serialization import Packed, Serializer

SERIALIZER = Serializer(cloudpickle)

EXIT_NOTICE = -1  # the number of the message in which a worker's parent says that it has ended

_HEADER = struct.Struct("qq")
_INDEX_SIZE = struct.Struct("Q")
_ALIGNMENT = 64


class Message(NamedTuple):
    number: int  # an answer has that of its request
    argument: int  # a request's Phase, a probe's kind, or an exit notice's exit code
    content: Packed | None


class SharedFile:
    """A pickle and its arrays, in memory that is freed with its last descriptor or mapping."""

    def __init__(self, packed: Packed) -> None:
        self.descriptor = create_anonymous_file()
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        spans = []
        with open(self.descriptor, "wb", closefd=False) as file:
            for part in (memoryview(packed.data), *(array.data for array in packed.arrays)):
                file.write(bytes(-file.tell() % _ALIGNMENT))
                spans.append((file.tell(), file.write(part)))
            index = pickle.dumps(spans)
            file.write(index + _INDEX_SIZE.pack(len(index)))


def send(
    link: socket.socket, number: int, argument: int = 0, content: SharedFile | None = None
) -> None:
    descriptors = [] if content is None else [content.descriptor]
    socket.send_fds(link, [_HEADER.pack(number, argument)], descriptors)


def receive(link: socket.socket) -> Message | None:
    """None once the other end has been closed."""
    try:
        header, descriptors, flags, _ = socket.recv_fds(link, _HEADER.size, 1)
    except ConnectionError:
        return None
    if flags & socket.MSG_CTRUNC:  # the kernel had no room for the descriptor
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    if not header:
        return None
    number, argument = _HEADER.unpack(header)
    return Message(number, argument, _mapped(descriptors[0]) if descriptors else None)


def _mapped(descriptor: int) -> Packed:
    try:
        memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    finally:
        os.close(descriptor)
    end = len(memory) - _INDEX_SIZE.size
    (start, size), *spans = pickle.loads(memory[end - _INDEX_SIZE.unpack(memory[end:])[0] : end])
    arrays = tuple(np.frombuffer(memory, np.uint8, count, offset) for offset, count in spans)
    return Packed(memory[start : start + size], arrays)
