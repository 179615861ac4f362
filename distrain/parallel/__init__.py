"""How models are spread over the ranks: a ``Strategy``, and its implementations."""

from distrain.context import WorkerContext
from distrain.parallel.replicated.ddp import DDPStrategy
from distrain.parallel.replicated.shared_memory import SharedMemoryStrategy
from distrain.parallel.strategy import SingleDeviceStrategy, Strategy

__all__ = ["Strategy", "create_strategy"]


def create_strategy(context: WorkerContext) -> Strategy:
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
