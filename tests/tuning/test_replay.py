"""The replay that compares schedulers, on curves whose outcome can be worked out by hand."""

import numpy as np
import pytest

from release_tests.tuning import replay

# Each config is better than the one before. The rungs are at 1, 3 and 9.
COSTS = np.arange(27, 0, -1)[:, None] + 1 / np.arange(1, 28)


@pytest.mark.parametrize(
    ("contender", "order", "iterations"),
    [
        ("random search", range(27), 27 * 27),
        ("Ray's ASHA", range(27), 27 * 27),
        ("Ray's ASHA", range(26, -1, -1), 27 + 26 * 1),
        ("ours", range(27), 27 * 1 + 9 * 2 + 3 * 6 + 1 * 18),
    ],
)
def test_a_sweep_costs_the_iterations_that_it_trains(contender, order, iterations):
    outcome = replay.sweep(replay.Curves(COSTS, -COSTS), order, contender, num_workers=1)
    assert outcome[:3] == (iterations / 27, 0, -COSTS[26, 26])


def test_a_rivals_compute_is_read_off_between_two_of_its_sizes():
    rival = np.array([[1, 40], [3, 20], [7, 10]])
    assert [replay.runs_to_reach(place, rival) for place in (50, 20, 15, 9)] == [1, 3, 5, np.inf]


def test_each_recorded_record_has_a_test_score():
    for curves in replay.read(replay.CURVES).values():
        best = curves.costs.argmin(axis=1)
        has_score = np.isfinite(curves.tests[np.arange(100), best])
        assert curves.costs.shape == (100, 27)
        assert (has_score == (curves.costs.min(axis=1) < 1e30)).all()
