"""What every process that holds a worker does first."""

from typing import Literal

import torch

from distrain.distributed.communicator import Communicator
from distrain.engine.creators import check_signature
from distrain.engine.worker import Worker
from distrain.errors import ArgumentError, ResourceError
from distrain.fast_paths.allocator import keep_freed_memory
from distrain.settings import NO_SYNC_BATCHNORM, Settings


def new_worker(
    settings: Settings,
    num_gpus: float,
    comm: Communicator,
    process: Literal["supervised", "launched", "caller"],
) -> Worker:
    """The caller's own process keeps its allocator, and a launcher has chosen the threads."""
    is_tuned = process != "caller" and settings.fast_paths and keep_freed_memory()
    if process == "supervised":
        torch.set_num_threads(max(1, int(settings.num_cpus_per_worker)))
    worker = Worker(settings, _prepare_process(settings, num_gpus), comm)
    worker.has_tuned_allocator = is_tuned
    return worker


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
    # A supervised worker sees no GPUs except its own.
    return torch.device("cuda", torch.cuda.current_device())
