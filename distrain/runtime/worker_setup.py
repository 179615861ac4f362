"""What every process that holds a worker does first."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from distrain.distributed.communicator import Communicator
from distrain.errors import ArgumentError, ResourceError
from distrain.fast_paths.allocator import keep_freed_memory
from distrain.session.creators import check_signature
from distrain.settings import NO_SYNC_BATCHNORM, Settings
from distrain.worker import Worker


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


@contextmanager
def kernels_for(settings: Settings) -> Iterator[None]:
    """Deterministic ones if the trainer asks for them. The caller's own choice is put back.

    Process groups are built in it too, since that is when torch chooses NCCL's algorithms.
    """
    if not settings.deterministic:
        yield
        return
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    was_benchmarking, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        torch.backends.cudnn.benchmark = was_benchmarking


def _prepare_process(settings: Settings, num_gpus: float) -> torch.device:
    """Run the initialization hook, and return the worker's device."""
    if settings.deterministic:  # cuBLAS reads it when it starts
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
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
