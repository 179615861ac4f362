"""Bring a state of an earlier format into today's. See docs/formats.md."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from distrain.checkpoint.format import ADDED_IN_2, FORMAT_VERSION, RANK_STATES, State, history_of
from distrain.constants import BATCH_COUNT, NUM_SAMPLES

_ENDLESS = 2**62


@dataclass(frozen=True)
class StepNumbers:
    """Turns the batches that formats 1 and 2 have counted into the updates that count today.

    An epoch's last update may have fewer batches, and a change of batch size changes the epochs'
    length. So it needs some ``marks`` on the way.
    """

    accumulate_batches: int
    batches_per_epoch: int | None  # after the last mark
    marks: Sequence[tuple[int, float]] = ()  # the batches done, and the epochs that they came to

    @classmethod
    def of(cls, state: Mapping[str, Any], accumulate_batches: int) -> "StepNumbers":
        position = state["position"]
        done, batch, length = (position[k] for k in ("global_step", "batch", "batches_per_epoch"))
        marks = [(stage["global_step"], stage["progress"]) for stage in state.get("stages", ())]
        last = (done, state["epoch"] + batch / length) if length else (done - batch, state["epoch"])
        return cls(accumulate_batches, length, sorted([*marks, last]))

    def done_after(self, batches: int) -> int:
        """The updates that so many batches have finished."""
        steps = 0
        for (start, epochs), (end, later) in pairwise([(0, 0), *self.marks, (_ENDLESS, math.inf)]):
            length = self.batches_per_epoch if end == _ENDLESS else None
            if epochs < later < math.inf:
                length = round((end - start) / (later - epochs))
            offset = round(epochs % 1 * length) if length else 0
            span = max(min(end, batches) - start, 0)
            steps += self._in_epochs(offset + span, length) - self._in_epochs(offset, length)
        return steps

    def step_of(self, batch: int) -> int:
        """The update that this batch belongs to. Both count from 1."""
        return self.done_after(batch - 1) + 1 if batch else 0

    def _in_epochs(self, batches: int, length: int | None) -> int:
        size = self.accumulate_batches
        epochs, rest = divmod(batches, length or _ENDLESS)
        return epochs * -(-(length or 0) // size) + rest // size


def counts_batches(state: Mapping[str, Any]) -> bool:
    return bool(state.get("format_version", FORMAT_VERSION) < 3)


def migrated(state: Mapping[str, Any], accumulate_batches: int) -> State:
    """Earlier formats do not say how many batches made an update, so that must be given."""
    if not counts_batches(state):
        return dict(state)
    if state["format_version"] == 1:  # what that does not know, a load leaves as it is
        state = {**state, **{key: {} for key in ADDED_IN_2}, "requires_grad": None}
    numbers = StepNumbers.of(state, accumulate_batches)
    new = {**state, "format_version": FORMAT_VERSION}
    # Half an accumulation is dropped, and its batches run again.
    accumulation = new.pop("accumulation", None)
    position = new["position"] | _start_of(accumulation)
    if accumulation and (ahead := state["position"].get("stream")):
        # Only rank 0's bookmark was kept from then. With no valid checksum, the others read up.
        invalid = {reader: mark | {"next_item": -1} for reader, mark in ahead.items()}
        position["stream"] = invalid | (accumulation["start"].get("stream") or {})
    new["epoch"], batches = position.pop("epoch", new["epoch"]), position["global_step"]
    new["position"] = position | {"global_step": numbers.done_after(batches)}
    new["position"]["global_batch"] = batches
    if RANK_STATES in state:
        new[RANK_STATES] = [_own_entries(*own) for own in state[RANK_STATES]]
    if "stages" in state:
        new["stages"] = _renumbered(state["stages"], numbers)
    if "fit" in state and accumulate_batches > 1:
        new["fit"] = _of_fit(state["fit"], numbers)
        if accumulation and (calls := new["fit"].get("unfinished")):
            repeated = {
                BATCH_COUNT: accumulation["num_batches"],
                NUM_SAMPLES: state["position"]["sample"] - position["sample"],
            }
            new["fit"]["unfinished"] = _without(calls, repeated)
    return new


def next_run_id(run_id: str) -> str:
    """Trackers skip the steps that they have, so a run with new numbers must be new to them."""
    return hashlib.blake2b(run_id.encode(), digest_size=16).hexdigest()


def _start_of(accumulation: dict[str, Any] | None) -> dict[str, Any]:
    return accumulation["start"] if accumulation else {}


def _own_entries(
    accumulation: Any, operator: Any, objects: Any, stream: Any, gpus: Any = None
) -> State:
    stream = _start_of(accumulation).get("stream", stream)
    return {"operator": operator, "operator_gpus": gpus, "objects": objects, "stream": stream}


def _renumbered(rows: Sequence[dict[str, Any]], numbers: StepNumbers) -> list[dict[str, Any]]:
    return [row | {"global_step": numbers.done_after(row["global_step"])} for row in rows]


def _without(calls: list[dict[str, Any]], repeated: dict[str, int]) -> list[dict[str, Any]]:
    """The last batches run again, and must count once. A call that had no others is dropped."""
    *earlier, last = calls
    left = {name: last[name] - count for name, count in repeated.items()}
    if min(left.values()) > 0:
        return [*earlier, last | left]
    more = {name: -count for name, count in left.items()}
    return _without(earlier, more) if earlier and min(more.values()) > 0 else earlier


def _of_fit(own: dict[str, Any], numbers: StepNumbers) -> dict[str, Any]:
    new = {key: value for key, value in own.items() if key != "history_jsonl"}
    new["history"] = _renumbered(history_of({"fit": own}), numbers)
    return new | {"run_id": own.get("run_id") and next_run_id(own["run_id"])}
