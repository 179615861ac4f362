"""The schedulers that a sweep file can name, with defaults that follow from its length."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.imports import lazy_import

from distrain import tuning
from distrain.config import Key, dotted, nested
from distrain.errors import ArgumentError
from distrain.sweeps.spec import space as spaces
from distrain.sweeps.spec.entries import as_mapping, check_keys, located, named, one_of, path_in
from distrain.sweeps.spec.length import Length
from distrain.sweeps.spec.scores import SCORE
from distrain.tuning.asha import Rungs, milestones

if TYPE_CHECKING:
    from distrain.sweeps.spec.file import Spec

# Only `build` needs these. Once Ray is imported, launcher="auto" would choose it.
tune = lazy_import("ray.tune")
schedulers = lazy_import("ray.tune.schedulers")
hyperband = lazy_import("distrain.tuning.hyperband")
mutation = lazy_import("distrain.tuning.mutation")

POPULATIONS = ("pbt", "pb2")
LOCKSTEP = (*POPULATIONS, "hyperband")  # their trials start at once, and advance together
STOPPERS = ("asha", "hyperband", "median")  # they end trials early

_SHARED = (
    "perturbation_interval",
    "quantile_fraction",
    "synch",
    "mutate",
    "custom_explore_fn",
    "log_config",
    "require_attrs",
    "time_attr",
)
_OPTIONS = {
    "none": (),
    "pbt": (
        *_SHARED,
        "burn_in_period",
        "resample_probability",
        "perturbation_factors",
        "hyperparam_mutations",
    ),
    "pb2": (*_SHARED, "hyperparam_bounds"),
    "asha": (
        "max_t",
        "grace_period",
        "reduction_factor",
        "brackets",
        "stop_last_trials",
        "time_attr",
    ),
    "hyperband": ("max_t", "reduction_factor", "stop_last_trials", "time_attr"),
    "median": ("grace_period", "min_samples_required", "min_time_slice", "hard_stop", "time_attr"),
}
VALIDATIONS = "training_iteration"  # the clock of a scheduler that names no other
_CLOCKS = (VALIDATIONS, "global_step", "progress", "time_total_s")
_DURATIONS = ("perturbation_interval", "max_t", "grace_period")  # by default, in validations
_SWITCHES = ("synch", "log_config", "require_attrs", "stop_last_trials", "hard_stop")
# The least and the greatest value. Others are from 1 up.
_RANGES = {
    "quantile_fraction": (0, 0.5),
    "resample_probability": (0, 1),
    "burn_in_period": (0, math.inf),
    "min_time_slice": (0, math.inf),
    "reduction_factor": (1.1, math.inf),
}


def parse(entry: Any) -> dict[str, Any]:
    """Its ``name`` and its options."""
    options = named(entry, _OPTIONS)
    name, interval = options["name"], options.get("perturbation_interval")
    if name == "pbt" and isinstance(interval, str) and not interval.strip().isdigit():
        with located("perturbation_interval"):
            options["perturbation_interval"] = one_of(interval, ["auto"])
    if "time_attr" in options:
        with located("time_attr"):
            options["time_attr"] = one_of(options["time_attr"], _CLOCKS)
    has_own_clock = clock_of(options) != VALIDATIONS
    if has_own_clock and (absent := set(_DURATIONS).intersection(_OPTIONS[name]) - options.keys()):
        raise ArgumentError(f"with that time_attr, {min(absent)} has no default. Give it too.")
    for option in options.keys() - {"name", "time_attr"}:
        if (name, option, options[option]) != ("pbt", "perturbation_interval", "auto"):
            with located(option):
                _check_option(option, options[option], has_own_clock)
    return options


def clock_of(options: Mapping[str, Any]) -> str:
    """The number in a result that is the scheduler's time."""
    return str(options.get("time_attr", VALIDATIONS))


def settings_of(given: dict[str, Any], length: Length, promotes: bool = True) -> dict[str, Any]:
    """Its name and options, with the defaults that follow from the sweep's length.

    An extension moves only the end, so that all trials meet the same rungs and intervals.
    """
    first, end = length.at_first.num_validations, length.num_validations
    # Three rungs before the end. Sweeps that began under Ray's ASHA had a later first one.
    grace_period = min(given.get("max_t", first), first) // (27 if promotes else 10)
    defaults: dict[str, Any] = {
        "asha": {
            "max_t": end,
            "grace_period": max(1, grace_period),
            "reduction_factor": 3,
        },
        "hyperband": {"max_t": end},
        "median": {"grace_period": max(1, first // 5)},
        **{name: {"perturbation_interval": max(1, first // 20)} for name in POPULATIONS},
    }
    return {"name": given["name"], **defaults.get(given["name"], {}), **given}


def decides_in_tune(spec: "Spec") -> bool:
    """Whether a scheduler in Tune decides, and not the sweep by its journal."""
    return spec.scheduler["name"] != "none" and not _is_promoting(spec)


def _is_promoting(spec: "Spec") -> bool:
    return spec.scheduler["name"] == "asha" and spec.promotes


def rungs(spec: "Spec") -> Rungs[int] | None:
    """ASHA's, for the configs by their index."""
    if not _is_promoting(spec):
        return None
    options = settings_of(spec.scheduler, spec.length)
    end, factor = options["max_t"], options["reduction_factor"]
    if clock_of(options) == VALIDATIONS:
        end = min(end, spec.length.at_first.num_validations)
    times = milestones(options["grace_period"], factor, end)
    # A searcher learns from whole runs, and under a time limit the last config is not known.
    is_eager = spec.searcher["name"] != "random" or spec.time_limit is not None
    return Rungs(times, factor, spec.mode, options.get("brackets", 1), is_eager)


def check_combinations(spec: "Spec") -> None:
    """With the file's other keys."""
    name = spec.scheduler["name"]
    if name in POPULATIONS and spec.repeat:
        raise ArgumentError(
            f"{name} changes a trial's values as it trains, so it has no config to `repeat`. Use "
            "asha, or give for_each the seeds or folds."
        )
    if name in POPULATIONS and spec.early_stopping:
        raise ArgumentError(
            f"{name} replaces the trials that stall, and `early_stopping` would end them first. "
            "Leave it out, or use asha."
        )
    if spec.start_from and spec.scheduler.get("perturbation_interval") == "auto":
        raise ArgumentError(
            "perturbation_interval: auto restarts from the initial weights, which would undo "
            "`start_from`. Give a number."
        )
    if name == "hyperband" and spec.finalists and "max_t" in spec.scheduler:
        raise ArgumentError("max_t would stop the `finalists` too. Set epochs or steps instead.")
    if spec.repeat and spec.finalists is None:
        if name in STOPPERS and name != "asha":
            raise ArgumentError(
                f"{name} judges single runs, and cannot wait for the mean of a `repeat`. Use asha, "
                "or add `finalists`."
            )
        if clock_of(spec.scheduler) != VALIDATIONS:
            raise ArgumentError(
                "time_attr: a `repeat` is compared at the same validation. Leave it out."
            )


def build(spec: "Spec", max_concurrent: int | None = None) -> Any:
    """The scheduler for Tune, or None where the sweep decides."""
    options = {"metric": SCORE, "mode": spec.mode, "time_attr": VALIDATIONS}
    options |= settings_of(spec.scheduler, spec.length, spec.promotes)
    name = options.pop("name")
    if name in POPULATIONS:
        return _population(name, spec, options | {"max_concurrent": max_concurrent})
    if name == "asha":
        if options["grace_period"] > options["max_t"]:
            raise ArgumentError(f"grace_period must be at most max_t, which is {options['max_t']}.")
        return None if spec.promotes else schedulers.ASHAScheduler(**options)
    if name == "hyperband":
        return hyperband.LimitedHyperBand(max_concurrent or spec.num_trials, **options)
    if name == "median":
        return schedulers.MedianStoppingRule(**options)
    assert name == "none", f"{name} is in _OPTIONS, and nothing builds it"
    return None


def _population(name: str, spec: "Spec", options: dict[str, Any]) -> Any:
    if spec.num_trials < 2:
        raise ArgumentError(f"{name} needs two trials or more. Raise samples.")
    space = dict(spec.space)
    if "mutate" in options:
        with located("mutate"):
            keys = [_searched_key(spec, key) for key in options.pop("mutate")]
        space = {key: _mutable(space[key]) for key in keys}
    for option in options.keys() & {"hyperparam_mutations", "hyperparam_bounds"}:
        with located(option):
            space |= _own_domains(spec, options.pop(option), is_bounds=name == "pb2")
    if options["perturbation_interval"] == "auto":
        options["max_t"] = spec.length.num_validations
    return (tuning.PBT if name == "pbt" else tuning.PB2)(nested(space), seed=spec.seed, **options)


def _searched_key(spec: "Spec", name: Any) -> Key:
    key = path_in(nested(dict.fromkeys(spec.space)), name)
    check_keys([dotted(key)], list(map(dotted, spec.space)))
    return key


def _own_domains(spec: "Spec", entries: Mapping[Any, Any], is_bounds: bool) -> spaces.Space:
    """Where searched keys may move, if not where they were drawn from. As in Ray, lists vary."""
    domains = {}
    for key, domain in spaces.parse(entries, nested(dict.fromkeys(spec.space))).items():
        if is_bounds and mutation.is_grid(domain):
            bounds = dict(zip(("low", "high", "q"), domain["grid_search"], strict=False))
            (domain,) = spaces.parse({dotted(key): bounds}, {}).values()
        domains[_searched_key(spec, dotted(key))] = _mutable(domain)
    return domains


def _mutable(domain: Any) -> Any:
    return tune.choice(domain["grid_search"]) if mutation.is_grid(domain) else domain


def _check_option(name: str, value: Any, has_own_clock: bool) -> None:
    def is_number(item: Any) -> bool:
        return isinstance(item, Real) and not isinstance(item, bool) and math.isfinite(item)

    is_list = isinstance(value, list | tuple)
    if name in _SWITCHES:
        is_valid, expected = isinstance(value, bool), "true or false"
    elif name == "mutate":
        is_valid, expected = is_list, "a list of searched keys"
    elif name.startswith("hyperparam_"):
        is_valid, expected = bool(as_mapping(value)), "searched keys with their ranges"
    elif name in _DURATIONS and has_own_clock:
        is_valid, expected = is_number(value) and value > 0, "a number above 0"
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
