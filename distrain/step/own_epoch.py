"""Follow how an operator's own ``train_epoch`` takes its batches, and which it trains on."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from distrain.containers import leaves
from distrain.data.loader import DistributedLoader
from distrain.errors import ArgumentError
from distrain.optimizers import parameters_of
from distrain.step.calls import BatchIterator
from distrain.step.context import StepContext
from distrain.step.transaction import Batch

_IN_TURN = (
    "Loop over train_epoch's `iterator`, and train on each batch before you take the next. "
    "To load ahead, give the DataLoader num_workers: copies to a GPU overlap by themselves."
)


class OwnEpoch:
    """Owns gradient hooks for one call. They show a backward pass, however it is started.

    A batch's weight and its place in a step belong to the batch that was taken last. So a loop over
    ``self.train_loader`` gets the call's batches, and one that lags behind them is refused.
    """

    def __init__(
        self, step: StepContext, loader: DistributedLoader, put_back: Callable[[], None]
    ) -> None:
        self._step, self._loader, self._put_back = step, loader, put_back
        self._accumulates = step.context.settings.accumulate_batches > 1
        self._is_weighted = self._accumulates or step.strategy.is_syncing
        self._hooks: list[RemovableHandle] = []
        self._trained: Batch | None = None  # the latest that has had a backward pass
        self._has_passed_over = self._is_exhausted = self._has_left_steps = False
        self._passed_over: weakref.ref[Tensor] | None = None

    @contextmanager
    def following(self, iterator: BatchIterator) -> Iterator[None]:
        try:
            if self._is_weighted:
                self._watch()
            with self._loader.views.redirected(lambda read: self._over_loader(iterator, read)):
                yield
        finally:
            while self._hooks:
                self._hooks.pop().remove()

    def begin_pass(self) -> None:
        self._has_passed_over = self._is_exhausted = self._has_left_steps = False
        self._passed_over = None

    def end_batch(self, batch: Batch) -> None:
        """The operator is asking for the next."""
        if self._hooks and not self._is_trained(batch):
            self._has_passed_over = True
            tensors = (t for t in leaves(batch.device_and_host[0]) if isinstance(t, Tensor))
            tensor = next(tensors, None) if self._loader.makes_new_tensors else None
            self._passed_over = None if tensor is None else weakref.ref(tensor)

    def end_pass(self) -> None:
        self._is_exhausted = True

    def _over_loader(
        self, iterator: BatchIterator, read: Callable[[], Iterator[Any]]
    ) -> Iterator[Any]:
        """The call's batches if it trains on them, and otherwise a look at the whole epoch."""
        if iterator.is_open or not torch.is_grad_enabled():
            yield from read()
            return
        self._watch()
        batches = iter(iterator)
        for data in islice(batches, 1):
            first = self._step.batch
            try:
                yield data
            except GeneratorExit:  # it has only peeked, or is done
                self._put_back_unless_trained(iterator, first)
                raise
            if not self._is_trained(first):
                self._put_back_unless_trained(iterator, first)
                self._has_left_steps = True
                yield from islice(read(), 1, None)
                return
        yield from batches

    def _put_back_unless_trained(self, iterator: BatchIterator, batch: Batch) -> None:
        if iterator.is_open and batch is self._step.batch and not self._is_trained(batch):
            iterator.close()
            self._put_back()

    def _is_trained(self, batch: Batch) -> bool:
        has_stepped = batch.updated or batch.skipped or batch.is_accumulated
        return batch is self._trained or bool(has_stepped)

    def _watch(self) -> None:
        if not self._hooks:
            parameters = parameters_of(self._step.components.optimizers)
            self._hooks = [
                parameter.register_post_accumulate_grad_hook(self._on_gradient)
                for parameter in parameters
                if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter)
            ]

    def _on_gradient(self, _: Tensor) -> None:
        batch = self._step.batch
        if batch is self._trained:
            return
        self._trained = batch
        if not self._is_weighted:
            return
        if batch.is_from_own_loader and (self._accumulates or self._has_left_steps):
            raise ArgumentError(
                "train_epoch trains on batches of self.train_loader that cannot be steps: it has "
                f"begun another pass, or has passed over this one's first batch. {_IN_TURN}"
            )
        is_held = self._passed_over is not None and self._passed_over() is not None
        if is_held or (
            self._has_passed_over and self._is_exhausted and not batch.is_from_own_loader
        ):
            raise ArgumentError(
                "train_epoch trains on a batch after it has taken a later one, so with several "
                f"workers or accumulate_batches it would get that one's weight. {_IN_TURN}"
            )
