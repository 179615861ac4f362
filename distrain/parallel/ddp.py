"""Gradient sync by torch's DistributedDataParallel, over gloo or NCCL."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from distrain.context import WorkerContext
from distrain.errors import ArgumentError
from distrain.parallel.base import HookedSync, scale_


class _LossCarrier(nn.Module):
    """Owns the models and passes the loss through, so that DDP wraps it in place of them.

    DDP needs only to see the loss before backward. The models stay bare, and may be called
    any number of times and in any way.
    """

    def __init__(self, models: nn.Module, device: torch.device, finds_unused: bool) -> None:
        super().__init__()
        self.models = models
        if finds_unused:  # or DDP advises every user to turn the search off
            self.never_used = nn.Parameter(torch.zeros(1, device=device))

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class DdpSync(HookedSync):
    """``backward`` overlaps with the reduction. A plain ``loss.backward()`` is reduced after."""

    name = "ddp"

    def __init__(
        self, context: WorkerContext, models: nn.Module, parameters: Sequence[Tensor]
    ) -> None:
        # The search for unused parameters also stops DDP from rebuilding its buckets after the
        # first step, which would change the rounding of a resumed run.
        options: dict[str, Any] = {
            "find_unused_parameters": True,
            "init_sync": False,
            **_without_buffer_sync(),
        }
        options["process_group"] = context.comm.group
        # An operator of the user's own may keep a gradient beyond its step.
        if context.settings.fast_paths and context.settings.training_operator_cls is None:
            options["gradient_as_bucket_view"] = True
        options |= context.settings.ddp_args or {}
        self.has_lent = bool(options.get("gradient_as_bucket_view"))
        finds_unused = options["find_unused_parameters"] and not options.get("static_graph")
        carrier = _LossCarrier(models, parameters[0].device, bool(finds_unused))
        try:
            inspect.signature(DistributedDataParallel).bind(carrier, **options)
        except TypeError as error:
            raise ArgumentError(f"ddp_args do not fit DistributedDataParallel: {error}.") from None
        self._weight = [1.0]  # a cell, since DDP's C++ half would never let go of `self`
        ddp = DistributedDataParallel(carrier, **options)
        ddp.register_comm_hook((self._weight, context.comm.group), _weighted_sum)
        knows_all = len(parameters) == len(list(models.parameters()))
        self._ddp = ddp if knows_all else None
        self._trainable = [parameter.requires_grad for parameter in parameters]
        self._must_check_graph = bool(finds_unused)
        super().__init__(context, parameters)

    def close(self) -> None:
        super().close()
        self._ddp = None

    def _backward(self, loss: Tensor) -> None:
        if self._trainable != [parameter.requires_grad for parameter in self._parameters]:
            self._ddp = None  # it knows only the parameters that were trainable at its start
        if self._must_check_graph and not self._is_paused:
            self._must_check_graph = False
            if any(self._context.comm.gather(_recomputes_reentrantly(loss))):
                self._ddp = None  # it would take the parameters of those blocks for unused
        if self._ddp is None or self._is_paused:
            super()._backward(loss)
            return
        weights, _ = self._meet(b"d")
        self._weight[0] = weights[self._context.comm.rank]
        with self.paused():
            self._ddp(loss).backward()
        self._confirm()

    def _reduce(self, used: bytes, weights: list[float], is_offered: bool) -> None:
        # DDP has seen a backward pass that was not its own, and its record of used parameters
        # is now wrong for good.
        self._ddp = None
        super()._reduce(used, weights, is_offered)
        self._confirm()

    def _confirm(self) -> None:
        """Raise unless all have finished the reductions so far.

        The CPU does not wait for NCCL, and would go on to apply what an aborted one has left.
        This is a step's one wait for the GPU, so its metrics are read and exchanged here.
        """
        if self._context.device.type == "cuda":
            torch.cuda.synchronize(self._context.device)
            self._meet(b"c")


def _weighted_sum(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    (weight,), group = state
    work: Any = dist.all_reduce(scale_(bucket.buffer(), weight), group=group, async_op=True)
    return work.get_future().then(lambda future: future.value()[0])


def _recomputes_reentrantly(loss: Tensor) -> bool:
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
    return False


def _without_buffer_sync() -> dict[str, bool]:
    """Buffers are shared when a step commits. torch 2.13 renamed the keyword."""
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
