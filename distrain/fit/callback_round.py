"""Call a fit's callbacks with one result, so that a resumed run can go on after one has raised."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from distrain.callbacks import Callback, EarlyStopping
from distrain.metrics.reduction import Result

if TYPE_CHECKING:
    from distrain.trainer import TorchTrainer


@dataclass
class CallbackRound:
    """Owns the count of the hooks that have returned. A checkpoint holds its fields."""

    result: Result
    ends_epoch: bool
    is_validated: bool
    num_done: int = 0
    stoppers: list[str] = field(default_factory=list)  # the callbacks that have ended the run

    def run(
        self, trainer: "TorchTrainer", callbacks: Sequence[Callback], num_changes: Callable[[], int]
    ) -> None:
        """A hook that changes the run and then raises counts as done, lest it do that twice."""
        for number, (callback, hook) in enumerate(self._hooks(callbacks), 1):
            if number > self.num_done:
                before = num_changes()
                try:
                    self.stoppers += [name_of(callback)] if hook(trainer, self.result) else []
                except BaseException:
                    self.num_done += num_changes() != before
                    raise
                self.num_done = number

    def has_reached(self, callback: Callback, callbacks: Sequence[Callback]) -> bool:
        """Whether it has had the result as a row, and so must catch up with that too."""
        hooks = enumerate(self._hooks(callbacks))
        is_left = any(each is callback and index >= self.num_done for index, (each, _) in hooks)
        return self.is_validated and not is_left

    def _hooks(self, callbacks: Sequence[Callback]) -> Iterator[tuple[Callback, Any]]:
        for callback in callbacks:
            # EarlyStopping calls its own on_epoch_end, for each validation.
            if self.ends_epoch and not isinstance(callback, EarlyStopping):
                yield callback, callback.on_epoch_end
            if self.is_validated:
                yield callback, callback.on_validation_end


def name_of(callback: Callback) -> str:
    own = getattr(callback, "function", callback)
    return str(getattr(own, "__qualname__", type(own).__qualname__))
