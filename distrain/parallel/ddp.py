"""Data parallelism with torch's DistributedDataParallel, over gloo or NCCL."""

import inspect
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from distrain.errors import ArgumentError
from distrain.parallel.data_parallel import DataParallelStrategy, Phase, parameters_to_sync, scale_


class _LossCarrier(nn.Module):
    """Holds the models and returns its input, so that DDP can wrap it instead of them.

    DDP only needs to see the loss before backward. The models stay unwrapped, and may be called
    any number of times and in any way.
    """

    def __init__(self, models: nn.Module, device: torch.device, finds_unused: bool) -> None:
        super().__init__()
        self.models = models
        if finds_unused:  # otherwise DDP warns that find_unused_parameters is not needed
            self.never_used = nn.Parameter(torch.zeros(1, device=device))

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class DDPStrategy(DataParallelStrategy):
    """Owns a DDP wrapper, which overlaps the all-reduce with ``backward``.

    A plain ``loss.backward()`` bypasses the wrapper, and is reduced when it has finished.
    """

    name = "ddp"
    _ddp: DistributedDataParallel | None = None
    _must_check_graph = False

    def connect(self, models: Sequence[nn.Module], extra: Sequence[Tensor]) -> Self:
        context, parameters = self._context, parameters_to_sync(models, extra)
        # find_unused_parameters also stops DDP from rebuilding its buckets after the first step,
        # which would change the rounding of a resumed run.
        options: dict[str, Any] = {
            "find_unused_parameters": True,
            "init_sync": False,
            **_without_buffer_sync(),
        }
        options["process_group"] = context.comm.group
        # A custom operator may keep a gradient beyond its step.
        if context.settings.fast_paths and context.settings.training_operator_cls is None:
            options["gradient_as_bucket_view"] = True
        options |= context.settings.ddp_args or {}
        self.has_used_gradient_views = bool(options.get("gradient_as_bucket_view"))
        finds_unused = options["find_unused_parameters"] and not options.get("static_graph")
        carrier = _LossCarrier(nn.ModuleList(models), parameters[0].device, bool(finds_unused))
        try:
            inspect.signature(DistributedDataParallel).bind(carrier, **options)
        except TypeError as error:
            raise ArgumentError(f"ddp_args do not fit DistributedDataParallel: {error}.") from None
        self._weight = [1.0]  # a list, since DDP's C++ reducer would never release `self`
        ddp = DistributedDataParallel(carrier, **options)
        ddp.register_comm_hook((self._weight, context.comm.group), _weighted_sum)
        self._ddp = None if extra else ddp  # it knows only the models' parameters
        self._trainable = [parameter.requires_grad for parameter in parameters]
        self._must_check_graph = bool(finds_unused)
        self._register_hooks(parameters)
        return self

    def disconnect(self) -> None:
        super().disconnect()
        self._ddp, self._must_check_graph = None, False

    def _backward(self, loss: Tensor) -> None:
        if self._ddp and self._trainable != [p.requires_grad for p in self._parameters]:
            self._ddp = None  # it knows only the parameters that were trainable at its start
        if self._must_check_graph and not self._is_paused:
            self._must_check_graph = False
            if any(self._context.comm.gather(_recomputes_reentrantly(loss))):
                self._ddp = None  # it would mark the recomputed blocks' parameters as unused
        if self._ddp is None or self._is_paused:
            super()._backward(loss)
            return
        weights, _ = self._all_gather_status(Phase.DDP_BACKWARD)
        self._weight[0] = weights[self._context.comm.rank]
        with self.no_sync():
            self._ddp(loss).backward()
        self._wait_for_nccl()

    def _reduce(self, used: bytes, weights: list[float], is_staged: bool, may_alias: bool) -> None:
        # After a backward pass that bypassed it, DDP's map of used parameters stays wrong.
        self._ddp = None
        super()._reduce(used, weights, is_staged, may_alias)
        self._wait_for_nccl()

    def _wait_for_nccl(self) -> None:
        """Raise unless every rank has finished its all-reduces.

        The host does not wait for NCCL, and would apply the output of an aborted all-reduce.
        This is the step's only device synchronization, so its metrics are exchanged here too.
        """
        if self._context.device.type == "cuda":
            torch.cuda.synchronize(self._context.device)
            self._all_gather_status(Phase.AFTER_BACKWARD)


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
    """The loop broadcasts the buffers itself. torch 2.13 renamed the keyword."""
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
