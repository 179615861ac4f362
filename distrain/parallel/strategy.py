"""The interface between the training loop and a way of spreading models over the ranks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distrain.context import WorkerContext


class ParallelStrategy:
    """Owns the models' placement and the collectives of a step.

    The defaults suit a rank that holds whole models and syncs nothing. The calls come in this
    order: ``setup_model``, the optimizer's creator, the operator's ``setup``, ``connect``.
    """

    name: str  # the profile's `gradient_sync`
    is_syncing = False  # whether gradients and buffers are being synced between ranks
    is_forward_collective = False  # if so, ranks that run out of validation batches get dummies
    has_used_gradient_views = False

    def __init__(self, context: WorkerContext) -> None:
        self._context = context

    @property
    def replica_ranks(self) -> Sequence[int]:
        """The ranks that hold the same model and optimizer state as this one, itself included."""
        return range(self._context.comm.size)

    def setup_model(self, model: nn.Module, broadcast: bool = True) -> Any:
        """Place, broadcast and compile a model. Return what the operator should call.

        Without ``broadcast`` it runs no collective, since in a recovery only some ranks call it.
        """
        settings = self._context.settings
        has_several_gpus = (settings.num_gpus_per_worker or 0) > 1
        if not (has_several_gpus and any(parameter.is_cuda for parameter in model.parameters())):
            model.to(self._context.device)
        if any(parameter.requires_grad for parameter in model.parameters()):
            model.train()  # pretrained models often arrive in eval mode
        # The common seed is not enough, since a creator may have a generator of its own.
        for tensor in (*model.parameters(), *model.buffers()) if broadcast else ():
            if not nn.parameter.is_lazy(tensor) and not tensor.is_sparse:
                self._context.comm.broadcast(tensor, source=self.replica_ranks[0])
        return torch.compile(model) if settings.compile else model

    def connect(self, models: Sequence[nn.Module], extra: Sequence[Tensor]) -> "ParallelStrategy":
        """Start syncing the models and ``extra`` parameters. Return self, or a fallback."""
        return self

    def disconnect(self) -> None:
        """Stop syncing, and drop every reference to the process group."""

    def set_step(self, step: int, num_samples: int) -> None:
        """Set the step that the ranks must agree on, and the default weight of its gradients."""

    def backward(self, loss: Tensor, count: float | None, is_sum: bool) -> None:
        """Leave in ``.grad`` the sum over the ranks, or their mean weighted by ``count``."""
        loss.backward()

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes in this context leave their gradients local, as in DDP."""
        return nullcontext()

    def all_reduce_gradients(
        self, parameters: Sequence[Tensor], count: float, is_sum: bool
    ) -> None:
        """Sync gradients that were computed under ``no_sync``."""

    def gradient_views(self, is_safe: bool) -> AbstractContextManager[None]:
        """If ``is_safe``, ``.grad`` may alias memory that other ranks read, in this context."""
        return nullcontext()

    def clip_grad_norm(self, parameters: Sequence[Tensor], max_norm: float) -> None:
        torch.nn.utils.clip_grad_norm_(parameters, max_norm)

    def broadcast_buffers(self, packed: Sequence[Tensor], source: int) -> None:
        """Overwrite the flat tensors with those of rank ``source``."""

    def end_call(self) -> None:
        """Check that all ranks end a call of ``train`` at the same step."""

    def model_state(self, model: nn.Module) -> dict[str, Any]:
        return model.state_dict()

    def load_model_state(self, model: nn.Module, state: dict[str, Any]) -> None:
        model.load_state_dict(state)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        optimizer.load_state_dict(state)


class SingleDeviceStrategy(ParallelStrategy):
    """For one worker, and for ``wrap_ddp=False``, where the operator does its own syncing."""

    name = "none"
