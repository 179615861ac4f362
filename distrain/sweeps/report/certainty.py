"""How sure a sweep's result is: the winner's spread, its rivals, and its score on the test data."""

import math
import re
import statistics
from collections.abc import Sequence

from distrain.sweeps.spec.scores import number_in
from distrain.sweeps.store.folder import SweepFolder
from distrain.sweeps.store.history import ConfigRecord, Score, SweepHistory

_LEVEL = 0.05
_MAX_NAMED = 10


def spread_of(score: Score) -> float | None:
    """The standard deviation over its repeats, if it has several."""
    return statistics.stdev(score.values) if len(score.values) > 1 else None


def rivals_of(history: SweepHistory) -> list[ConfigRecord]:
    """The configs with all their repeats that cannot be told from the winner, best first."""
    if (winner := history.winner) is None or len(winner.values) < 2:
        return []
    return [
        config
        for config, (own, other) in _compared(history, winner).items()
        if p_value(own.values, other.values) > _LEVEL or history.is_better(other, own)
    ]


def p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """Of the two-sided paired t-test. Paired, since a hard fold is hard for every config."""
    gaps = [one - other for one, other in zip(first, second, strict=True)]
    mean, error = statistics.fmean(gaps), statistics.stdev(gaps) / math.sqrt(len(gaps))
    freedom = len(gaps) - 1
    # For whole degrees of freedom, Student's distribution is a finite series in this angle.
    angle = math.atan2(abs(mean), error * math.sqrt(freedom))
    total, term = 0.0, math.cos(angle) if freedom % 2 else 1.0
    for power in range(freedom % 2, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    inside = math.sin(angle) * total
    return 1 - ((angle + inside) * 2 / math.pi if freedom % 2 else inside)


def name_in_test(metric: str) -> str:
    return re.sub(r"^(last_)?val_", r"\1test_", metric, flags=re.IGNORECASE)


def lines(folder: SweepFolder) -> list[str]:
    """To follow the summary."""
    history, found = folder.history, []
    if (winner := history.winner) is not None and len(history.configs) > 1:
        found += _about_repeats(history, winner) or [_about_one_run(history)]
    elif winner is not None:
        found += _about_repeats(history, winner)
    if (test := history.test_metrics) is not None:
        name = name_in_test(folder.manifest["metric"])
        names = [name] if number_in(test, name) is not None else []
        names = names or [name for name in test if name.startswith("test_")]
        scores = ", ".join(f"{name} {number_in(test, name):.6g}" for name in names)
        found.append(f"On the test data, which had no part in the choice: {scores}.")
    if history.is_out_of_time:
        is_finished = winner and all(t.has_run_out for t in history.config_of(winner).trials)
        early = "" if is_finished else ", before the winner had finished"
        found.append(f"time_limit has ended the sweep{early}. --resume goes on with it.")
    return found


def _about_one_run(history: SweepHistory) -> str:
    advice = "`repeat: {seed: [0, 1, 2]}` with `finalists: 3` would tell"
    if len(history.repeats) > 1:
        advice = "No finalist has all its repeats yet"
    elif history.num_exploits or history.length.start:
        advice = "Another seed may give another winner"
    return f"That score is of one run, so the ranking may be luck. {advice}."


def _about_repeats(history: SweepHistory, winner: Score) -> list[str]:
    if (spread := spread_of(winner)) is None:
        return []
    found = [
        f"That is the mean of {len(winner.values)} repeats, with a standard deviation of "
        f"{spread:.2g}, from {min(winner.values):.6g} to {max(winner.values):.6g}. best/ holds the "
        f"last repeat, trial {winner.epoch.trial}."
    ]
    test, others = f"a paired t-test at {_LEVEL:.0%}", _compared(history, winner)
    if not spread and _have_one_loss(history, winner):
        found.append("All repeats have the very same score. Check that they differ as you meant.")
    if rivals := rivals_of(history):
        names = ", ".join(str(config.index) for config in rivals[:_MAX_NAMED])
        more = f" and {len(rivals) - _MAX_NAMED} more" * (len(rivals) > _MAX_NAMED)
        found.append(
            f"Config{'s' * (len(rivals) > 1)} {names}{more} cannot be told from it by {test}."
        )
        if len(winner.values) == 2:  # the gap must then be 12.7 times its standard error
            found.append("Two repeats are too few to tell even a wide gap. Use three or more.")
    elif others and spread:
        found.append(
            f"As far as each has trained, it beats all others that have its repeats, by {test}."
        )
    return found


def _have_one_loss(history: SweepHistory, winner: Score) -> bool:
    """Repeats that differ may still tie on a coarse score, such as an accuracy."""
    epochs = [trial.by_number.get(winner.number) for trial in history.config_of(winner).trials]
    losses = {
        repr([value for name, value in epoch.metrics.items() if name.endswith("_loss")])
        for epoch in epochs
        if epoch is not None
    }
    return len(losses) == 1


def _compared(history: SweepHistory, winner: Score) -> dict[ConfigRecord, tuple[Score, Score]]:
    """The winner's score and each other's. One that was cut short is met where it got to."""
    first, pairs = history.config_of(winner), {}
    for config in history.config_ranking():
        if config is first or config.best is None or len(config.best.values) < len(winner.values):
            continue
        pairs[config] = winner, config.best
        if not all(trial.has_run_out for trial in config.trials):
            so_far = [score for n, score in first.means.items() if n <= max(config.means)]
            pairs[config] = history.best_of(so_far) or winner, config.best
    return pairs
