"""What a fit knows of its run beside the trainer's state. A checkpoint holds it under ``fit``."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from distrain.fit.callback_round import CallbackRound
from distrain.fit.history import History, as_plain_data
from distrain.metrics.reduction import Result


@dataclass
class Record:
    history: History = field(default_factory=History)
    calls: list[Result] = field(default_factory=list)  # of `train`, since the last row
    round: CallbackRound | None = None  # that is under way, or that an error has broken off
    ended: dict[str, Any] | None = None  # by which callbacks, and under which limit

    @classmethod
    def of(cls, state: Mapping[str, Any], is_at_its_step: bool) -> "Record":
        """A trainer that has gone on since takes over only the history."""
        own = state.get("fit", {}) if is_at_its_step else {}
        round_ = CallbackRound(**own["callbacks"]) if own.get("callbacks") else None
        return cls(History.of(state), own.get("unfinished", []), round_, own.get("ended"))

    @property
    def version(self) -> tuple[Any, ...]:
        """It differs if there is something new to save."""
        return len(self.history.rows), len(self.calls), self.round and self.round.num_done

    def for_checkpoint(self, is_final: bool) -> dict[str, Any]:
        own = {"unfinished": list(self.calls)} | self.history.for_checkpoint(is_final)
        own |= {"callbacks": as_plain_data(vars(self.round))} if self.round else {}
        return own | ({"ended": self.ended} if self.ended else {})
