"""Gradient sync: one interface, by torch's DDP or through shared memory."""

from collections.abc import Sequence

from torch import Tensor, nn

from distrain.context import WorkerContext
from distrain.errors import ArgumentError
from distrain.parallel.base import GradientSync
from distrain.parallel.ddp import DdpSync
from distrain.parallel.shared_memory import SharedMemorySync

__all__ = ["GradientSync", "connect"]


def connect(
    context: WorkerContext, models: Sequence[nn.Module], others: Sequence[Tensor]
) -> GradientSync:
    """The quickest sync that these workers can use. All of them come to the same choice."""
    settings, comm = context.settings, context.comm
    if comm.size == 1 or not settings.wrap_ddp:
        return GradientSync()
    together = nn.ModuleList(models)
    parameters = [*together.parameters(), *others]
    if any(map(nn.parameter.is_lazy, parameters)):
        raise ArgumentError(
            "model_creator returned a model with lazy parameters, which several workers cannot "
            "share. Run one forward pass inside the creator."
        )
    on_cpu = all(parameter.device.type == "cpu" for parameter in parameters)
    may_share = on_cpu and comm.share_a_host and settings.ddp_args is None
    if may_share and (sync := SharedMemorySync.try_connect(context, parameters)):
        return sync
    return DdpSync(context, together, parameters)
