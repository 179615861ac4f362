"""Join a Ray cluster, or start a private one that ends with its last trainer.

All of Ray's private API that start-up needs is here.
"""

import logging
import math
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from distrain.errors import ResourceError

_PRIVATE_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_NICENESS = "RAY_worker_niceness"

_users_of_own_ray: dict[tuple[str, str], int] = {}


class RayLease:
    """One trainer's hold on a Ray session."""

    def __init__(self, address: str | None = None, min_cpus: float = 0) -> None:
        if not ray.is_initialized():
            if address := address or os.environ.get("RAY_ADDRESS"):
                _join(address)
            else:
                _start(min_cpus)
                _users_of_own_ray[_session()] = 0
        self._session = _session()
        self.is_own = self._session in _users_of_own_ray
        if self.is_own:
            _users_of_own_ray[self._session] += 1

    @property
    def is_live(self) -> bool:
        """False after ``ray.shutdown``, when any call to Ray would start a new cluster."""
        return ray.is_initialized() and _session() == self._session

    def release(self) -> None:
        if self.is_own:
            _users_of_own_ray[self._session] -= 1
            if not _users_of_own_ray[self._session]:
                del _users_of_own_ray[self._session]
                if self.is_live:
                    ray.shutdown()


def _session() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _join(address: str) -> None:
    try:
        ray.init(address)
    except (ConnectionError, ValueError) as error:
        raise ResourceError(f"Cannot join the Ray at {address}: {error}") from error


def _start(min_cpus: float) -> None:
    num_cpus = math.ceil(min_cpus) if min_cpus and min_cpus > _num_cpus() else None
    with _loopback_only():
        ray.init("local", num_cpus=num_cpus, include_dashboard=False, logging_level=logging.WARNING)


def _num_cpus() -> float:
    """As Ray will count them, with a container's limit."""
    try:
        from ray._private.utils import get_num_cpus
    except ImportError:
        return os.cpu_count() or 1
    return get_num_cpus()


@contextmanager
def _loopback_only() -> Iterator[None]:
    # By default Ray's own processes, and every other program, come before its workers.
    variables = _PRIVATE_ENVIRONMENT | {_NICENESS: os.environ.get(_NICENESS, "0")}
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    # Ray reads the variable once, on import, and has no argument for it.
    constants = getattr(sys.modules.get("ray._private.ray_constants"), "__dict__", {})
    if (was_cluster := constants.get("ENABLE_RAY_CLUSTER")) is None:
        warnings.warn(
            f"distrain cannot keep Ray {ray.__version__} on loopback. To choose where it listens, "
            "call ray.init yourself.",
            stacklevel=1,
        )
    constants["ENABLE_RAY_CLUSTER"] = False
    try:
        yield
    finally:
        constants["ENABLE_RAY_CLUSTER"] = was_cluster
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
