"""Reserve a bundle of resources for each worker."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from distrain.errors import ResourceError
from distrain.settings import Settings

Bundle = dict[str, float]

_DEFAULT_WAIT_S = 30.0
_SILENT_WAIT_S = 5.0
_TOKEN_CPU = 0.001

logger = logging.getLogger(__name__)


def bundle_for(settings: Settings, gpus_exist: bool, is_own_ray: bool = False) -> Bundle:
    # A Ray that distrain has started serves no one else, so workers may outnumber its cores.
    cpus = _TOKEN_CPU if is_own_ray else settings.num_cpus_per_worker
    gpus = settings.gpus_per_worker(gpus_exist)
    others = dict(settings.placement.resources)
    return {"CPU": float(cpus)} | ({"GPU": float(gpus)} if gpus else {}) | others


def cluster_has_gpus() -> bool:
    return any(node.get("GPU") for node in _nodes())


def num_that_fit(bundle: Bundle, nodes: Sequence[Mapping[str, float]]) -> int:
    def on_node(amount: float, capacity: float) -> int:
        if amount < 1:  # a fraction cannot span two GPUs
            return int(capacity) * int(1 / amount + 1e-9)
        return int(capacity // amount)

    return sum(
        min(on_node(amount, node.get(name, 0)) for name, amount in bundle.items()) for node in nodes
    )


def capacity(bundle: Bundle) -> int:
    return num_that_fit(bundle, _nodes())


def fits(settings: Settings, bundle: Bundle, nodes: Sequence[Mapping[str, float]]) -> bool:
    """Whether these nodes, if idle, hold all workers under the placement strategy."""
    counts = [num_that_fit(bundle, [node]) for node in nodes]
    strict = {"STRICT_PACK": max(counts, default=0), "STRICT_SPREAD": sum(map(bool, counts))}
    return strict.get(settings.placement.strategy, sum(counts)) >= settings.num_reserved


def has_room(settings: Settings, bundle: Bundle) -> bool:
    return fits(settings, bundle, _nodes())


def is_cluster_fixed() -> bool:
    """Whether this process has started the cluster, and no other node has ever joined it.

    Of any other cluster, Ray does not tell whether an autoscaler or a person will add nodes.
    """
    from ray._private.worker import global_worker

    return len(ray.nodes()) == 1 and bool(global_worker.node and global_worker.node.is_head())


def shortage(settings: Settings, bundle: Bundle) -> str:
    return (
        f"{_asked(settings, bundle)}, but the cluster has {_amounts(ray.cluster_resources())} on "
        f"{len(_nodes())} node(s)."
    )


def check_capacity(settings: Settings, bundle: Bundle, may_grow: bool) -> None:
    if may_grow or has_room(settings, bundle):
        return
    advice = "Ask for less"
    if "GPU" in bundle:
        share = ", share a GPU with a fraction as num_gpus_per_worker" if cluster_has_gpus() else ""
        advice += f"{share}, or pass use_gpu=False"
    raise ResourceError(
        f"{shortage(settings, bundle)} {advice}. On a cluster that grows, pass timeout_s to wait."
    )


def reserve(settings: Settings, bundle: Bundle) -> PlacementGroup:
    wait_s = settings.timeout_s or _DEFAULT_WAIT_S
    group = ray.util.placement_group([bundle] * settings.num_reserved, settings.placement.strategy)
    try:
        if group.wait(min(wait_s, _SILENT_WAIT_S)):
            return group
        if wait_s > _SILENT_WAIT_S:
            logger.warning("%s. Waiting up to %g s for that.", _asked(settings, bundle), wait_s)
            if group.wait(wait_s - _SILENT_WAIT_S):
                return group
        raise ResourceError(
            f"{_asked(settings, bundle)}, but after {wait_s:g} s only "
            f"{_amounts(ray.available_resources())} are free, of "
            f"{_amounts(ray.cluster_resources())}. Free some, or raise timeout_s."
        )
    except BaseException:
        ray.util.remove_placement_group(group)
        raise


def _nodes() -> list[dict[str, Any]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _asked(settings: Settings, bundle: Bundle) -> str:
    each = _amounts({**bundle, "CPU": settings.num_cpus_per_worker})
    each += "".join(f" and {amount:g} {name}" for name, amount in settings.placement.resources)
    strategy = "" if settings.placement.strategy == "PACK" else f" ({settings.placement.strategy})"
    return f"The trainer asks for {settings.num_reserved} worker(s) with {each} each{strategy}"


def _amounts(resources: Mapping[str, float]) -> str:
    return f"{resources.get('CPU', 0):g} CPU and {resources.get('GPU', 0):g} GPU"
