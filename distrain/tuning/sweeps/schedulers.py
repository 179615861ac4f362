"""The schedulers that a sweep file can name, with defaults that follow from its epochs."""

import math
from collections.abc import Mapping
from itertools import chain
from numbers import Real
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.imports import lazy_import

from distrain import tuning
from distrain.config import dotted, nested
from distrain.errors import ArgumentError
from distrain.tuning.sweeps.entries import as_mapping, check_keys, located, one_of, path_in

if TYPE_CHECKING:
    from distrain.tuning.sweeps.spec import Spec

# Only `build` needs these. Once Ray is imported, launcher="auto" would choose it.
tune = lazy_import("ray.tune")
schedulers = lazy_import("ray.tune.schedulers")
hyperband = lazy_import("distrain.tuning.hyperband")
mutation = lazy_import("distrain.tuning.mutation")

SCORE = "sweep_score"  # the metric; for Ray's schedulers, NaN becomes the worst value
POPULATIONS = ("pbt", "pb2")

_SHARED = ("perturbation_interval", "quantile_fraction", "synch", "mutate")
_OPTIONS = {
    "none": (),
    "pbt": (
        *_SHARED,
        "burn_in_period",
        "resample_probability",
        "perturbation_factors",
        "custom_explore_fn",
    ),
    "pb2": _SHARED,
    "asha": ("max_t", "grace_period", "reduction_factor", "brackets"),
    "hyperband": ("max_t", "reduction_factor"),
    "median": ("grace_period", "min_samples_required"),
}
# The least and the greatest value. Others are from 1 up.
_RANGES = {
    "quantile_fraction": (0, 0.5),
    "resample_probability": (0, 1),
    "burn_in_period": (0, math.inf),
    "reduction_factor": (1.1, math.inf),
}


def parse(entry: Any) -> dict[str, Any]:
    """Its ``name`` and its options."""
    options = as_mapping(entry) if isinstance(entry, Mapping) else {"name": entry}
    if "name" not in options:
        check_keys(options, ["name", *dict.fromkeys(chain(*_OPTIONS.values()))])
        raise ArgumentError(f"it needs a name, one of {', '.join(_OPTIONS)}.")
    name = one_of(options["name"], _OPTIONS)
    check_keys(options, ["name", *_OPTIONS[name]])
    for option in options.keys() - {"name"}:
        with located(option):
            _check_option(option, options[option])
    return options | {"name": name}


def build(spec: "Spec", max_concurrent: int | None = None) -> Any:
    options = dict(spec.scheduler)
    name = options.pop("name")
    options |= {"metric": SCORE, "mode": spec.mode, "time_attr": "training_iteration"}
    if name in POPULATIONS:
        return _population(name, spec, options | {"max_concurrent": max_concurrent})
    if name == "asha":
        options = {"max_t": spec.epochs, "reduction_factor": 3} | options
        options = {"grace_period": max(1, options["max_t"] // 10)} | options
        if options["grace_period"] > options["max_t"]:
            raise ArgumentError(f"grace_period must be at most the {options['max_t']} epochs.")
        return schedulers.ASHAScheduler(**options)
    if name == "hyperband":
        options.setdefault("max_t", spec.epochs)
        return hyperband.LimitedHyperBand(max_concurrent or spec.num_trials, **options)
    if name == "median":
        options.setdefault("grace_period", max(1, spec.epochs // 5))
        return schedulers.MedianStoppingRule(**options)
    return schedulers.FIFOScheduler()


def _population(name: str, spec: "Spec", options: dict[str, Any]) -> Any:
    if spec.num_trials < 2:
        raise ArgumentError(f"{name} needs two trials or more. Raise samples.")
    space = dict(spec.space)
    if "mutate" in options:
        with located("mutate"):
            keys = [path_in(nested(dict.fromkeys(space)), key) for key in options.pop("mutate")]
            check_keys(list(map(dotted, keys)), list(map(dotted, space)))
        space = {key: _mutable(space[key]) for key in keys}
    options = {"perturbation_interval": max(1, spec.epochs // 20), "seed": spec.seed} | options
    return (tuning.PBT if name == "pbt" else tuning.PB2)(nested(space), **options)


def _mutable(domain: Any) -> Any:
    return tune.choice(domain["grid_search"]) if mutation.is_grid(domain) else domain


def _check_option(name: str, value: Any) -> None:
    def is_number(item: Any) -> bool:
        return isinstance(item, Real) and not isinstance(item, bool) and math.isfinite(item)

    is_list = isinstance(value, list | tuple)
    if name == "synch":
        is_valid, expected = isinstance(value, bool), "true or false"
    elif name == "mutate":
        is_valid, expected = is_list, "a list of searched keys"
    elif name == "custom_explore_fn":
        is_valid, expected = callable(value), "a function, given from Python"
    elif name == "perturbation_factors":
        is_valid = is_list and len(value) == 2 and all(is_number(f) and f > 0 for f in value)
        expected = "two numbers above 0"
    elif name in _RANGES:
        low, high = _RANGES[name]
        is_valid = is_number(value) and low <= value <= high
        expected = f"a number from {low} " + (f"to {high}" if high < math.inf else "up")
    else:
        is_valid, expected = type(value) is int and value >= 1, "a whole number from 1 up"
    if not is_valid:
        raise ArgumentError(f"expected {expected}, not {value!r:.60}.")
