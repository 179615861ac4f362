"""How models are spread over the ranks: a ``ParallelStrategy``, and its implementations."""

from distrain.context import WorkerContext
from distrain.parallel.ddp import DDPStrategy
from distrain.parallel.shared_memory import SharedMemoryStrategy
from distrain.parallel.strategy import ParallelStrategy, SingleDeviceStrategy

__all__ = ["ParallelStrategy", "create_strategy"]


def create_strategy(context: WorkerContext) -> ParallelStrategy:
    """The fastest strategy for these workers, not yet connected. All ranks choose the same."""
    settings, comm = context.settings, context.comm
    if comm.size == 1 or not settings.wrap_ddp:
        return SingleDeviceStrategy(context)
    if settings.num_shards > 1:
        from distrain.parallel.fsdp import FSDPStrategy  # torch takes a second to import FSDP

        return FSDPStrategy(context)
    if comm.share_a_host and settings.ddp_args is None:
        return SharedMemoryStrategy(context)
    return DDPStrategy(context)
