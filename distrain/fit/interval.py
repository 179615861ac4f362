"""The train-and-validate loop, which ``fit`` and a Tune trial both run."""

from collections.abc import Callable

from distrain.constants import BATCH_COUNT
from distrain.metrics.reduction import Result, join_calls, join_validation
from distrain.runtime.controller import Controller


class Interval:
    """The training between two validations, which may take several calls of ``train``.

    It appends their results to ``calls``, which a resumed run passes in partly filled.
    """

    def __init__(
        self,
        controller: Controller,
        train: Callable[[int | None], Result],
        validate: Callable[[], Result],
        calls: list[Result] | None = None,
    ) -> None:
        self._controller, self._train, self._validate = controller, train, validate
        self._calls = [] if calls is None else calls

    def run(
        self,
        *,
        num_steps: int | None = None,
        epoch: int | None = None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> Result | None:
        """Train for ``num_steps`` across epochs, to the end of ``epoch``, or else for one call.

        Returns the joined result, or None if ``should_stop`` said so before a call.
        """
        while not self._is_trained(num_steps, epoch):
            if should_stop():
                return None
            self._calls.append(self._train(num_steps and num_steps - self._num_steps()))
        result = join_calls(self._calls)
        if self._controller.has_validation:
            result = join_validation(result, self._validate())
        return result

    def _is_trained(self, num_steps: int | None, epoch: int | None) -> bool:
        if num_steps is not None:
            return self._num_steps() >= num_steps
        if epoch is not None:
            return self._controller.status().position.epoch > epoch
        return bool(self._calls)

    def _num_steps(self) -> int:
        return sum(call[BATCH_COUNT] for call in self._calls)
