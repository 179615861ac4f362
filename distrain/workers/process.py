"""What every process that holds a replica does first."""

from typing import Literal

import torch

from distrain.errors import ArgumentError, ResourceError
from distrain.replica.creators import check_signature
from distrain.replica.peers import Peers
from distrain.replica.replica import Replica
from distrain.settings import NO_SYNC_BATCHNORM, Settings
from distrain.workers.allocator import keep_freed_memory


def new_replica(
    settings: Settings,
    num_gpus: float,
    peers: Peers,
    process: Literal["actor", "launched", "caller"],
) -> Replica:
    """The caller's own process keeps its allocator, and a launcher has chosen the threads."""
    is_tuned = process != "caller" and settings.fast_paths and keep_freed_memory()
    if process == "actor":
        torch.set_num_threads(max(1, int(settings.num_cpus_per_worker)))
    replica = Replica(settings, _prepare_process(settings, num_gpus), peers)
    replica.has_tuned_allocator = is_tuned
    return replica


def _prepare_process(settings: Settings, num_gpus: float) -> torch.device:
    """Run the initialization hook, and return the worker's device."""
    if settings.initialization_hook is not None:
        check_signature("initialization_hook", settings.initialization_hook, [])
        settings.initialization_hook()
    if not num_gpus:
        if settings.sync_batchnorm:
            raise ArgumentError(NO_SYNC_BATCHNORM)
        return torch.device("cpu")
    if (num_visible := torch.cuda.device_count()) < num_gpus:
        raise ResourceError(
            f"Each worker asks for {num_gpus:g} GPU, but torch {torch.__version__} sees "
            f"{num_visible} here. Pass use_gpu=False to train on the CPU."
        )
    torch.cuda.init()
    # In an actor, Ray has hidden all GPUs but the worker's own.
    return torch.device("cuda", torch.cuda.current_device())
