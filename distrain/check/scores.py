"""Which of a validation's results are scores, and whether two differ by more than rounding."""

import math
import re
from collections.abc import Mapping
from typing import Any

from distrain.constants import NUM_SAMPLES
from distrain.metrics.best import numbers_in

Scores = dict[str, float]

# These tell how the work went, or how it was cut into batches, and not how good the model is.
_NO_SCORE = re.compile(
    r"(?<![a-z])((run|wall)?time|batch(es)?|steps?|iter(ation)?s?|m?s|sec(ond)?s?"
    r"|speed|throughput|duration|elapsed|latency|mem(ory)?|fps)(?![a-z])"
)
_SCORE = re.compile(r"loss|acc|err|mae|mse|ssim|psnr|f1|auc|iou|perplexity")
_ROUNDING, _HALF_ROUNDING, _NEAR_ZERO = 2e-5, 2e-2, 1e-6
_MAX_ALLOWANCE = 0.1


def scores_in(result: Mapping[str, Any]) -> Scores:
    numbers = numbers_in(result).items()
    return {name: float(value) for name, value in numbers if _is_score(name.lower())}


def telling_scores(scores: Scores, is_half: bool) -> list[str]:
    """Those in which a difference could have shown."""
    is_blunt = _allowance_for_flips(scores, is_half) > _MAX_ALLOWANCE
    finite = [name for name, score in scores.items() if math.isfinite(score)]
    return [name for name in finite if name != NUM_SAMPLES and ("loss" in name or not is_blunt)]


def is_close(first: float, second: float, is_half: bool) -> bool:
    if math.isnan(first) and math.isnan(second):
        return True
    rounding = _HALF_ROUNDING if is_half else _ROUNDING
    return math.isclose(first, second, rel_tol=rounding, abs_tol=_NEAR_ZERO)


def unequal_scores(first: Scores, second: Scores, is_half: bool) -> list[str]:
    flips = _allowance_for_flips(first, is_half)
    return [
        name
        for name, score in first.items()
        if name in second
        and not is_close(score, second[name], is_half)
        and not ("loss" not in name and abs(score - second[name]) < flips)
    ]


def _is_score(name: str) -> bool:
    return not name.startswith("last_") and bool(_SCORE.search(name) or not _NO_SCORE.search(name))


def _allowance_for_flips(scores: Scores, is_half: bool) -> float:
    """In half precision, rounding may change the predicted class of two samples or so."""
    return 2.5 / max(scores.get(NUM_SAMPLES, 1), 1) if is_half else 0
