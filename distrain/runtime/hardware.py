"""Choose a rank's GPU and network interface from what all ranks see, whoever has started them.

Launchers differ in the variables that they set and the GPUs that they show, so none is trusted.
"""

import ipaddress
import os
import pickle
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil
import torch

from distrain.errors import ResourceError

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


class RankView(NamedTuple):
    address: str  # its own, on the route to the store
    gpus: tuple[str, ...]  # the UUIDs of those that it sees
    current_gpu: int


def set_up_rank(store: Any, host: str, rank: int, world_size: int, num_gpus: float) -> None:
    """Set the CUDA device and gloo's interface. Collective, through the ``store`` on ``host``."""
    count = torch.cuda.device_count() if num_gpus else 0
    gpus = tuple(str(torch.cuda.get_device_properties(index).uuid) for index in range(count))
    address = _own_address_towards(host)
    own = RankView(address, gpus, torch.cuda.current_device() if gpus else 0)
    store.set(str(rank), pickle.dumps(own))
    views = [pickle.loads(view) for view in store.multi_get(list(map(str, range(world_size))))]
    if gpus:
        torch.cuda.set_device(choose_gpu(views, rank, num_gpus))
    # The first host often resolves its own name to loopback, which the others cannot reach.
    outside = [view.address for view in views if not _is_loopback(view.address)]
    if _is_loopback(address) and outside:
        address = _own_address_towards(outside[0])
    if GLOO_INTERFACE not in os.environ and (interface := interface_of(address)):
        os.environ[GLOO_INTERFACE] = interface


def choose_gpu(views: Sequence[RankView], rank: int, num_gpus: float) -> int:
    """Ranks that see the same GPUs share them out, unless the script or Ray Train has done so."""
    own = views[rank]
    sharing = [other for other, view in enumerate(views) if view.gpus == own.gpus]
    if any(views[other].current_gpu for other in sharing):
        return own.current_gpu
    if len(sharing) * num_gpus > len(own.gpus) + 1e-9:
        raise ResourceError(
            f"{len(sharing)} processes with {num_gpus:g} GPU each share a host on which they see "
            f"{len(own.gpus)}. Start fewer, or pass a fraction as num_gpus_per_worker."
        )
    return int(sharing.index(rank) * max(num_gpus, 1)) % len(own.gpus)


def interface_of(address: str) -> str | None:
    """gloo's own choice follows the host name, which the other hosts often cannot reach."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, its in interfaces if address in [e.address for e in its]), None)


def _own_address_towards(host: str) -> str:
    family, kind, _, _, destination = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(destination)  # which picks a route, and sends nothing
        return str(probe.getsockname()[0])


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
