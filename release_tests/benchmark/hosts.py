"""Two hosts on one machine: network namespaces, joined by a link that delays every packet."""

import contextlib
import fcntl
import os
import select
import shutil
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator

ADDRESSES = ("10.211.0.1", "10.211.0.2")
INTERFACE = "link0"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_MTU = 65000  # few, large packets keep the relay from taking the workers' CPU time


def can_make_hosts() -> bool:
    return os.geteuid() == 0 and bool(shutil.which("ip")) and os.path.exists("/dev/net/tun")


@contextlib.contextmanager
def two_hosts(delay_s: float) -> Iterator[list[list[str]]]:
    """Yield, for each host, the words that run a command on it. The delay is one way."""
    names = [f"distrain-{os.getpid()}-{host}" for host in range(2)]
    with contextlib.ExitStack() as stack:
        ends = []
        for name, address in zip(names, ADDRESSES, strict=True):
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
            ends.append(os.open("/dev/net/tun", os.O_RDWR))
            stack.callback(os.close, ends[-1])
            device = f"dt{os.getpid()}"
            request = struct.pack("16sH22x", device.encode(), _TUN_WITHOUT_HEADER)
            fcntl.ioctl(ends[-1], _TUNSETIFF, request)
            _ip("link", "set", device, "netns", name, "name", INTERFACE)
            _ip("-n", name, "address", "add", f"{address}/24", "dev", INTERFACE)
            _ip("-n", name, "link", "set", INTERFACE, "mtu", str(_MTU), "up")
            _ip("-n", name, "link", "set", "lo", "up")
        is_done = threading.Event()
        relay = threading.Thread(target=_relay, args=(ends, delay_s, is_done))
        relay.start()
        stack.callback(relay.join)
        stack.callback(is_done.set)
        yield [["ip", "netns", "exec", name] for name in names]


def _relay(ends: list[int], delay_s: float, is_done: threading.Event) -> None:
    """In user space, since not every kernel has netem."""
    on_the_way: deque[tuple[float, int, bytes]] = deque()
    while not is_done.is_set():
        wait_s = max(0, on_the_way[0][0] - time.monotonic()) if on_the_way else 0.1
        for end in select.select(ends, [], [], wait_s)[0]:
            other = ends[1 - ends.index(end)]
            on_the_way.append((time.monotonic() + delay_s, other, os.read(end, 2**16)))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            os.write(*on_the_way.popleft()[1:])


def _ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)
