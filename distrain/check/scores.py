"""Which of a validation's results are scores, and whether two differ by more than rounding."""

import math
import re
from collections.abc import Mapping
from typing import Any

from distrain.metrics.best import numbers_in

Scores = dict[str, float]

# These tell how the work went, or how it was cut into batches, and not how good the model is.
_NO_SCORE = re.compile(
    r"^last_|(?<![a-z])((run|wall)?time|batch(es)?|steps?|iter(ation)?s?|m?s|sec(ond)?s?"
    r"|speed|throughput|duration|elapsed|latency|mem(ory)?|fps)(?![a-z])"
)
_ROUNDING, _HALF_ROUNDING, _NEAR_ZERO = 2e-5, 2e-2, 1e-6


def scores_in(result: Mapping[str, Any]) -> Scores:
    numbers = numbers_in(result).items()
    return {name: float(value) for name, value in numbers if not _NO_SCORE.search(name.lower())}


def is_close(first: float, second: float, is_half: bool) -> bool:
    if math.isnan(first) and math.isnan(second):
        return True
    rounding = _HALF_ROUNDING if is_half else _ROUNDING
    return math.isclose(first, second, rel_tol=rounding, abs_tol=_NEAR_ZERO)


def unequal_scores(first: Scores, second: Scores, is_half: bool) -> list[str]:
    # In half precision, rounding may change the predicted class of a few samples.
    flips = 2.5 / max(first.get("num_samples", 1), 1) if is_half else 0
    return [
        name
        for name, score in first.items()
        if name in second
        and not is_close(score, second[name], is_half)
        and not ("loss" not in name and abs(score - second[name]) < flips)
    ]
