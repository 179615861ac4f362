import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray import tune

from distrain import ArgumentError
from distrain.tuning import PBT, mutation

DOMAINS = [
    (tune.uniform(0.5, 0.99), lambda v: type(v) is float and 0.5 <= v <= 0.99),
    (tune.uniform(-1, 1), lambda v: type(v) is float and -1 <= v <= 1),
    (tune.loguniform(1e-4, 1e-1), lambda v: type(v) is float and 1e-4 <= v <= 1e-1),
    (tune.randint(0, 3), lambda v: type(v) is int and v in (0, 1, 2)),
    (tune.lograndint(1, 100), lambda v: type(v) is int and 1 <= v < 100),
    (tune.qrandint(16, 64, 16), lambda v: type(v) is int and v in (16, 32, 48, 64)),
    (tune.quniform(0, 1, 0.25), lambda v: v in (0, 0.25, 0.5, 0.75, 1)),
    (tune.randn(), lambda v: type(v) is float and math.isfinite(v)),
    (tune.choice(["a", None, (1, 2)]), lambda v: v in ("a", None, (1, 2))),
]


@pytest.mark.parametrize(("domain", "holds"), DOMAINS)
@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(0, 1000), st.lists(st.sampled_from([0.8, 1.2, 0.1, 10]), max_size=40))
def test_mutations_stay_in_their_range_and_type(domain, holds, seed, factors):
    generator = np.random.default_rng(seed)
    value = mutation.resampled(domain, generator)
    assert holds(value)
    for factor in factors:
        value = mutation.perturbed(value, domain, factor, generator)
        assert holds(value)


@pytest.mark.parametrize(
    ("value", "domain", "factor", "expected"),
    [
        (0.01, tune.loguniform(1e-4, 1), 1.2, 0.012),
        (0.9, tune.uniform(0, 1), 1.2, 0.95),  # half-way to the bound
        (0.0, tune.uniform(0, 1), 1.2, 0.1),
        (2, tune.randint(1, 10), 1.2, 3),
        (2, tune.randint(1, 10), 0.8, 1),
        (32, tune.choice([16, 32, 64]), 1.2, 64),
    ],
)
def test_a_perturbation_moves_the_value(value, domain, factor, expected):
    moved = mutation.perturbed(value, domain, factor, np.random.default_rng(0))
    assert moved == pytest.approx(expected)


def test_a_space_with_nothing_to_mutate_is_refused():
    with pytest.raises(ArgumentError, match="nothing to mutate"):
        PBT({"width": tune.grid_search([1, 2]), "lr": 0.1})
