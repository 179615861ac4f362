"""Perturb a value within the domain that it was drawn from."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from ray.tune.search import sample

from distrain.config import Key, same

_OPEN_RANGE = 100  # a value without bounds moves as if they were this factor apart
_MAX_TRIED = 16  # of a choice's options, since each may build a model


def leaves(space: Mapping[str, Any], path: Key = ()) -> dict[Key, Any]:
    """Flatten a nested space to its leaves by key path. A grid is one leaf."""
    found: dict[Key, Any] = {}
    for name, value in space.items():
        if isinstance(value, Mapping) and not is_grid(value):
            found |= leaves(value, (*path, name))
        else:
            found[(*path, name)] = value
    return found


def is_grid(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() == {"grid_search"}


def is_mutable(domain: Any) -> bool:
    """Grids, constants and ``sample_from`` have no range to move in."""
    if isinstance(domain, sample.Categorical):
        return not any(isinstance(option, sample.Domain) for option in domain.categories)
    return isinstance(domain, sample.Float | sample.Integer)


def bounds_of(domain: sample.Float | sample.Integer) -> tuple[float, float]:
    """The least and the greatest value."""
    is_open = isinstance(domain, sample.Integer) and _quantum(domain) == 1
    return domain.lower, domain.upper - is_open


def contains(domain: Any, value: Any) -> bool:
    if isinstance(domain, sample.Categorical):
        return any(same(option, value) for option in domain.categories)
    low, high = bounds_of(domain)
    return isinstance(value, Real) and low <= float(value) <= high


def resampled(domain: Any, generator: np.random.Generator) -> Any:
    if isinstance(domain, list | tuple | sample.Categorical):
        options = _options(domain)
        return options[generator.integers(len(options))]
    value = domain.sample(random_state=generator) if isinstance(domain, sample.Domain) else domain()
    return value.item() if isinstance(value, np.generic) else value


def perturbed(value: Any, domain: Any, factor: float, generator: np.random.Generator) -> Any:
    """About ``value * factor``, or for a choice the neighbour in that direction."""
    if isinstance(domain, list | tuple | sample.Categorical):
        return _neighbour(value, _options(domain), factor > 1, generator)
    if not isinstance(value, Real) or isinstance(value, bool):
        return resampled(domain, generator)
    number = float(value)
    if not isinstance(domain, sample.Domain):  # a function has no bounds
        if isinstance(value, Integral):
            return round(_stepped(number, factor, 1))
        return number * factor
    assert isinstance(domain, sample.Float | sample.Integer)
    low, high = bounds_of(domain)
    if quantum := _quantum(domain):
        return fitted(_stepped(number, factor, quantum), domain)
    # A zero moves by a share of the range, since no factor changes it.
    moved = number * factor or (factor - 1) * (high - low if high - low < math.inf else 1) / 2
    inside = min(max(moved, low), high)
    # Go only half-way to a bound: a momentum or a dropout of 1 would end all learning.
    return fitted(moved if low < moved < high else (number + inside) / 2, domain)


def shifted(value: Any, domain: Any, share: float, generator: np.random.Generator) -> Any:
    """Moved by a share of its range, on the range's own scale. A negative share moves it down.

    A factor of 1.2 takes 38 mutations to cross three decades, and cannot leave a value near zero.
    """
    is_range = isinstance(domain, sample.Float | sample.Integer) and math.isfinite(domain.upper)
    if not is_range or not isinstance(value, Real) or isinstance(value, bool):
        return perturbed(value, domain, _OPEN_RANGE**share, generator)
    low, high = bounds_of(domain)
    number, sampler = float(value), domain.get_sampler()
    if isinstance(getattr(sampler, "sampler", sampler), sample.LogUniform) and number > 0:
        moved, halfway = (
            number * (high / low) ** share,
            math.sqrt(number * (high if share > 0 else low)),
        )
    else:
        moved, halfway = number + share * (high - low), (number + (high if share > 0 else low)) / 2
    if quantum := _quantum(domain):
        return fitted(number + math.copysign(max(abs(moved - number), quantum), share), domain)
    return fitted(moved if low < moved < high else halfway, domain)


def far_apart(value: Any, domain: Any) -> list[Any]:
    """Values that mutations can reach, among which any effect of the key shows."""
    if isinstance(domain, list | tuple | sample.Categorical):
        options = _options(domain)
        return options[: _MAX_TRIED - 1] + options[_MAX_TRIED - 1 :][-1:]
    if isinstance(domain, sample.Float | sample.Integer) and math.isfinite(domain.upper):
        low, high = bounds_of(domain)
        # A float never reaches its bounds, and a model may leave a dropout of 0 out altogether.
        margin = 0 if _quantum(domain) else (high - low) / 20
        return [fitted(low + margin, domain), fitted(high - margin, domain)]
    return [perturbed(value, domain, factor, np.random.default_rng(0)) for factor in (0.8, 1.2)]


def fitted(number: float, domain: sample.Float | sample.Integer) -> Any:
    """Clamp and round to the nearest value in the domain."""
    low, high = bounds_of(domain)
    number = min(max(number, low), high)
    if quantum := _quantum(domain):
        number = round(number / quantum) * quantum
        number += quantum * ((number < low - quantum / 1e6) - (number > high + quantum / 1e6))
        number = min(max(number, low), high)  # against float rounding
    return round(number) if isinstance(domain, sample.Integer) else float(number)


def _options(domain: Any) -> list[Any]:
    return list(getattr(domain, "categories", domain))


def _quantum(domain: sample.Domain) -> float:
    sampler = domain.get_sampler()
    if isinstance(sampler, sample.Quantized):
        return float(sampler.q)
    return 1 if isinstance(domain, sample.Integer) else 0


def _stepped(number: float, factor: float, quantum: float) -> float:
    change = number * (factor - 1) or factor - 1
    return number + math.copysign(max(abs(number * (factor - 1)), quantum), change)


def _neighbour(
    value: Any, options: Sequence[Any], is_up: bool, generator: np.random.Generator
) -> Any:
    index = next((i for i, option in enumerate(options) if same(option, value)), None)
    if index is None:
        return resampled(options, generator)
    return options[min(max(index + (1 if is_up else -1), 0), len(options) - 1)]
