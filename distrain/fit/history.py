"""A fit's results so far, and how a checkpoint holds them."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from distrain.checkpoint.format import history_of
from distrain.containers import map_leaves
from distrain.metrics.reduction import Result

_MAX_LISTED_ROWS = 200


class History:
    """Owns the rows, and their JSON."""

    def __init__(self, rows: Sequence[Result] = ()) -> None:
        self.rows: list[Result] = []
        self._text = ""
        for row in rows:
            self.append(row)

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "History":
        return cls(history_of(state))

    def for_checkpoint(self, is_final: bool) -> dict[str, Any]:
        """On the way, a long history goes as one string, so that saving does not slow down."""
        if is_final or len(self.rows) <= _MAX_LISTED_ROWS:
            return {"history": as_plain_data(self.rows)}
        return {"history_jsonl": self._text}

    def append(self, row: Result) -> None:
        self.rows.append(row)
        self._text += json.dumps(as_plain_data(row)) + "\n"


def as_plain_data(value: Any) -> Any:
    """A result that JSON and a checkpoint can both hold."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): as_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain_data(item) for item in value]
    return value if isinstance(value, int | float | str | None) else repr(value)


def json_line(record: Result) -> str:
    """Strict JSON, which has null for NaN and infinity."""
    return json.dumps(map_leaves(_finite_or_none, record), allow_nan=False) + "\n"


def _finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
