"""A fit's results so far, and how a checkpoint holds them."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from distrain.containers import map_leaves
from distrain.metrics.reduction import Result


class History:
    """Owns the rows, and their JSON.

    A checkpoint takes that as one string, so that saving does not slow down as the rows add up.
    """

    def __init__(self, rows: Sequence[Result] = ()) -> None:
        self.rows: list[Result] = []
        self.text = ""
        for row in rows:
            self.append(row)

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "History":
        own = state.get("fit", {})
        if "history_jsonl" not in own:  # written in format 1
            return cls(own.get("history", []))
        return cls([json.loads(line) for line in own["history_jsonl"].splitlines()])

    def append(self, row: Result) -> None:
        self.rows.append(row)
        self.text += json.dumps(as_plain_data(row)) + "\n"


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
