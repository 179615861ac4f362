"""Gradient accumulation: one rank's gradients between two updates."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from distrain.data.reader import Position

_START = Position()


class Accumulation:
    """Owns the sums of the gradients, unscaled and weighted by their counts.

    They are kept apart from ``.grad``, so that an operator may clear that whenever it likes.
    Tensors are replaced, never modified in place, so that ``copy`` is cheap.
    """

    def __init__(self) -> None:
        self.num_batches = 0
        self.start = _START  # where the first of those batches began
        self._sums: dict[Tensor, Tensor] = {}
        self._counts: dict[Tensor, float] = {}

    def begin_batch(self, position: Position) -> None:
        if not self.num_batches:
            self.start = position

    def end_batch(self, is_open: bool) -> None:
        self.num_batches = self.num_batches + 1 if is_open else 0

    def add(self, parameters: Sequence[Tensor], count: float, factor: float) -> None:
        """Move the gradients of a batch of ``count`` items, times ``factor``, into the sums."""
        for parameter in parameters:
            gradient, parameter.grad = parameter.grad, None
            self._counts[parameter] = self._counts.get(parameter, 0.0) + count
            if gradient is not None and count:
                gradient = gradient.detach().mul_(factor)
                earlier = self._sums.get(parameter)
                self._sums[parameter] = gradient if earlier is None else gradient.add_(earlier)

    def preview(self, parameter: Tensor, add_factor: float, release_factor: float) -> Tensor | None:
        """The gradient that ``add`` and ``release`` would leave. A factor of 0 adds nothing."""
        total = self._sums.get(parameter)
        if parameter.grad is not None and add_factor:
            own = parameter.grad.detach() * add_factor
            total = own if total is None else own.add_(total)
        return None if total is None else total * release_factor

    def count(self, parameters: Sequence[Tensor]) -> float:
        return max((self._counts.get(parameter, 0.0) for parameter in parameters), default=0.0)

    def release(self, parameters: Sequence[Tensor], factor: float) -> None:
        """Put the sums, times ``factor``, back into ``.grad``."""
        for parameter in parameters:
            self._counts.pop(parameter, None)
            if parameter in self._sums:
                parameter.grad = self._sums.pop(parameter) * factor

    def copy(self) -> "Accumulation":
        copied = Accumulation()
        copied.num_batches, copied.start = self.num_batches, self.start
        copied._sums, copied._counts = self._sums.copy(), self._counts.copy()
        return copied

    def state_dict(
        self, parameters: Sequence[Tensor], rank: int, size: int
    ) -> dict[str, Any] | None:
        """The other ranks' entries are None until ``merge_ranks`` fills them in."""
        if not self.num_batches:
            return None
        workers: list[Any] = [None] * size
        workers[rank] = {
            name: {i: values[p] for i, p in enumerate(parameters) if p in values}
            for name, values in (("sums", self._sums), ("counts", self._counts))
        }
        return {"num_batches": self.num_batches, "start": asdict(self.start), "workers": workers}

    @classmethod
    def from_state(
        cls, state: dict[str, Any] | None, parameters: Sequence[Tensor], rank: int, size: int
    ) -> "Accumulation":
        loaded = cls()
        if state is None:
            return loaded
        loaded.num_batches, loaded.start = state["num_batches"], Position(**state["start"])
        # If the world size has changed, the saved sums go to the ranks round-robin.
        for worker in state["workers"][rank::size]:
            for index, count in worker["counts"].items():
                parameter = parameters[index]
                loaded._counts[parameter] = loaded._counts.get(parameter, 0.0) + count
            for index, saved in worker["sums"].items():
                parameter = parameters[index]
                own = saved.to(parameter.device, copy=True)
                earlier = loaded._sums.get(parameter)
                loaded._sums[parameter] = own if earlier is None else torch.add(own, earlier)
        return loaded


def merge_ranks(by_rank: Sequence[dict[str, Any] | None]) -> list[Any]:
    """Take each rank's own entry from its state dict."""
    return [state and state["workers"][rank] for rank, state in enumerate(by_rank)]


def rewind_if_incomplete(state: dict[str, Any]) -> dict[str, Any]:
    """Rewind a state to its last update, if some rank's accumulated gradients were lost."""
    accumulation = state.get("accumulation")
    if accumulation is None or None not in accumulation["workers"]:
        return state
    start = dict(accumulation["start"])
    epoch = start.pop("epoch")
    return state | {"accumulation": None, "epoch": epoch, "position": state["position"] | start}
