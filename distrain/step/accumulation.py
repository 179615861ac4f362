"""Gradient accumulation: one rank's gradients within a step of several batches."""

from collections.abc import Sequence

from torch import Tensor

from distrain.parallel.strategy import UpcomingReduction


class Accumulation:
    """Owns the sums of the gradients, weighted by their counts.

    They are kept apart from ``.grad``, so that an operator may clear that whenever it likes.
    The default step can ``lend`` them to autograd instead, which needs no second set of gradients.
    """

    def __init__(self) -> None:
        self._sums: dict[Tensor, Tensor] = {}
        self._counts: dict[Tensor, float] = {}
        self._unit = 1.0  # by which the sums have been divided
        self._is_lent = False

    def lend(self, parameters: Sequence[Tensor], count: float, is_sum: bool) -> float:
        """Put the sums into ``.grad`` for a backward pass. Return the factor for its loss."""
        if not self._sums:
            self._unit = 1.0 if is_sum else count  # so that fp16's gradients keep their range
        for parameter in parameters:
            parameter.grad = self._sums.pop(parameter, None)
        self._is_lent = True
        return 1.0 if is_sum else count / self._unit

    def add(self, parameters: Sequence[Tensor], count: float, is_sum: bool) -> None:
        """Move the gradients of a batch of ``count`` items into the sums."""
        is_weighted, self._is_lent = is_sum or self._is_lent, False
        for parameter in parameters:
            gradient, parameter.grad = parameter.grad, None
            self._counts[parameter] = self._counts.get(parameter, 0.0) + count
            if gradient is not None and count:
                gradient = gradient.detach() if is_weighted else gradient.detach().mul_(count)
                earlier = self._sums.get(parameter)
                self._sums[parameter] = gradient if earlier is None else gradient.add_(earlier)

    def release(self, parameters: Sequence[Tensor], is_sum: bool) -> float:
        """Put the sums, or else the means, back into ``.grad``. Return their count."""
        total = self._count(parameters)
        for parameter in parameters:
            self._counts.pop(parameter, None)
            gradient = self._sums.pop(parameter, None)
            if gradient is not None and not is_sum:
                gradient.mul_(self._unit / total)
            parameter.grad = gradient
        self._unit = 1.0
        return total

    def preview(
        self, parameters: Sequence[Tensor], count: float, is_sum: bool
    ) -> UpcomingReduction:
        """What ``add`` and ``release`` will leave, once a last batch has its gradients."""
        total = self._count(parameters) + count

        def gradient_of(parameter: Tensor) -> Tensor | None:
            gradient = parameter.grad if self._is_lent else self._sums.get(parameter)
            if parameter.grad is not None and count and not self._is_lent:
                own = parameter.grad.detach() * (1 if is_sum else count)
                gradient = own if gradient is None else own.add_(gradient)
            return None if gradient is None else gradient * (1 if is_sum else self._unit / total)

        return UpcomingReduction(total, is_sum, gradient_of)

    def _count(self, parameters: Sequence[Tensor]) -> float:
        return max((self._counts.get(parameter, 0.0) for parameter in parameters), default=0.0)
