"""A search space, from its entries in a file or a flag to the configs of the trials."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
from lightning_utilities.core.imports import lazy_import

from distrain.config import (
    Config,
    Key,
    dotted,
    nested,
    overlapping,
    to_storable,
    value_at,
    with_values,
)
from distrain.errors import ArgumentError
from distrain.sweeps.spec import documents
from distrain.sweeps.spec.entries import check_keys, located, one_of, path_in

# An empty space needs none of these. Once Ray is imported, launcher="auto" would choose it.
tune = lazy_import("ray.tune")
sample = lazy_import("ray.tune.search.sample")
variant_generator = lazy_import("ray.tune.search.variant_generator")
mutation = lazy_import("distrain.tuning.mutation")

Space = dict[Key, Any]  # Tune's domains and grids, by their paths in the config

MAX_TRIALS = 10_000
MAX_KEYS = 300

_ARGUMENTS = {
    "uniform": ("low", "high"),
    "loguniform": ("low", "high"),
    "randint": ("low", "high"),
    "lograndint": ("low", "high"),
    "quniform": ("low", "high", "q"),
    "qloguniform": ("low", "high", "q"),
    "qrandint": ("low", "high", "q"),
    "qlograndint": ("low", "high", "q"),
    "randn": ("mean", "sd"),
    "qrandn": ("mean", "sd", "q"),
    "choice": ("opts",),
    "grid_search": ("opts",),
}
_DEFAULTS: dict[str, Config] = {"randn": {"mean": 0.0, "sd": 1.0}, "qrandint": {"q": 1}}
_TUNE_NAMES = {"lower": "low", "upper": "high", "categories": "opts", "values": "opts"}
_SAMPLER_WORDS = {"sample_fn", "opt", "options", "choices", *_ARGUMENTS, *_TUNE_NAMES}
_CALL = re.compile(r"\s*(?:tune\.)?(\w+)\s*\((.*)\)\s*", re.DOTALL)


def parse(entries: Mapping[Any, Any], config: Config) -> Space:
    space: Space = {}
    found, size = _flattened(entries, config), 0
    if len(found) > MAX_KEYS:
        raise ArgumentError(f"it searches {len(found):,} keys, and the limit is {MAX_KEYS}.")
    for name, entry in found:
        with located(name):
            key = path_in(config, name)
            if overlapping([key], space):
                raise ArgumentError("it is given twice, or lies inside another searched key.")
            space[key] = _domain(entry)
        # The text of each sampler is a document of its own, whose aliases the file has not counted.
        size += documents.size_of(options_of(space[key])) if isinstance(entry, str) else 0
        if size > documents.MAX_VALUES:
            raise ArgumentError(f"its samplers hold more than {documents.MAX_VALUES:,} values.")
    return space


def num_trials(space: Space, samples: int) -> int:
    count = samples * math.prod(
        len(d["grid_search"]) for d in space.values() if mutation.is_grid(d)
    )
    if count > MAX_TRIALS:
        raise ArgumentError(f"grids and samples make more than {MAX_TRIALS:,} trials, the limit.")
    return count


def draw(space: Space, config: Config, samples: int, seed: int) -> list[Config]:
    """The searched values of each trial."""
    if not space:
        return [{} for _ in range(samples)]
    generator, options = np.random.default_rng(seed), list(map(options_of, space.values()))
    is_dependent = any(isinstance(domain, sample.Function) for domain in space.values())
    if not (is_dependent or any(isinstance(part, sample.Domain) for part in _parts(options))):
        return list(_independent_draws(space, samples, generator))
    whole = with_values(config, space) if is_dependent else nested(space)
    return [
        nested({key: as_python(value_at(variant, key)) for key in space})
        for _ in range(samples)
        for _, variant in variant_generator.generate_variants(whole, random_state=generator)
    ]


def _independent_draws(space: Space, samples: int, generator: Any) -> Iterator[Config]:
    """What Tune draws, in its order. It would copy every option of the space for each trial."""
    keys = list(mutation.leaves(nested(dict.fromkeys(space))))  # a section's keys come together
    grids = {key: options_of(space[key]) for key in keys if mutation.is_grid(space[key])}
    slowest_first = sorted(grids, reverse=True)
    for point in list(itertools.product(*(grids[key] for key in slowest_first))) * samples:
        values = dict(zip(slowest_first, point, strict=True))
        values |= {k: space[k].sample(random_state=generator) for k in keys if k not in grids}
        yield nested({key: as_python(values[key]) for key in space})


def as_python(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def options_of(domain: Any) -> list[Any]:
    if mutation.is_grid(domain):
        return list(domain["grid_search"])
    return list(domain.categories) if isinstance(domain, sample.Categorical) else []


def keys_to_read(space: Space) -> set[Key]:
    """Not one with a single value. Nor any beside ``sample_from``, which may read it unseen."""
    if any(isinstance(domain, sample.Function) for domain in space.values()):
        return set()
    return {key for key, domain in space.items() if len(options_of(domain)) != 1}


def describe(space: Space) -> list[dict[str, Any]]:
    """As plain data, for the report and to tell whether a resumed sweep is the same."""
    described = []
    for key, domain in space.items():
        facts: dict[str, Any] = {"key": list(key), "name": dotted(key)}
        if options := options_of(domain):
            facts |= {"opts": to_storable(options), "is_grid": mutation.is_grid(domain)}
        elif isinstance(domain, sample.Float | sample.Integer):
            sampler = domain.get_sampler()
            inner = getattr(sampler, "sampler", sampler)
            bounds = [bound for bound in (domain.lower, domain.upper) if math.isfinite(bound)]
            facts |= {
                "range": bounds or [inner.mean, inner.sd],
                "q": getattr(sampler, "q", None),
                "is_log": isinstance(inner, sample.LogUniform),
            }
        described.append(facts)
    return described


def _parts(value: Any) -> Iterator[Any]:
    """It, and all that is inside it."""
    yield value
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parts(item)


def _flattened(entries: Mapping[Any, Any], config: Any, prefix: str = "") -> list[tuple[str, Any]]:
    """A space may be nested like its config."""
    found = []
    for name, entry in entries.items():
        known = value_at(config, tuple(str(name).split(".")))
        if _is_section(entry, known if isinstance(known, dict) else None):
            found += _flattened(entry, known, f"{prefix}{name}.")
        else:
            found.append((f"{prefix}{name}", entry))
    return found


def _is_section(entry: Any, known: Config | None) -> bool:
    if not isinstance(entry, Mapping) or not entry:
        return False
    if entry.keys() & (_SAMPLER_WORDS if known is None else {"sample_fn"}) or mutation.is_grid(
        entry
    ):
        return False
    if "opts" in entry and "opts" not in (known or ()):
        return False
    return all(
        isinstance(value, Mapping | list | sample.Domain) or _CALL.fullmatch(str(value))
        for value in entry.values()
    )


def _domain(entry: Any) -> Any:
    if isinstance(entry, sample.Domain):
        return entry
    if isinstance(entry, list | tuple) or mutation.is_grid(entry):
        return _built(
            "grid_search", {"opts": entry["grid_search"] if mutation.is_grid(entry) else entry}
        )
    if isinstance(entry, Mapping):
        arguments = {str(_TUNE_NAMES.get(name, name)): value for name, value in entry.items()}
        if len(arguments) < len(entry):
            raise ArgumentError("an argument is given twice, under two of its names.")
        check_keys(arguments, ["sample_fn", "low", "high", "q", "mean", "sd", "opts"])
        name = arguments.pop("sample_fn", "choice" if "opts" in arguments else "uniform")
        with located("sample_fn"):
            name = one_of(name, _ARGUMENTS)
        return _built(name, arguments)
    if isinstance(entry, str) and (call := _CALL.fullmatch(entry)):
        name, values = one_of(call[1], _ARGUMENTS), documents.parse_value(f"[{call[2]}]")
        values = [None if value == "None" else value for value in values]
        names = _ARGUMENTS[name]
        if names == ("opts",) and not (len(values) == 1 and isinstance(values[0], list)):
            values = [values]
        if len(values) > len(names):
            raise ArgumentError(f"{name} takes {', '.join(names)}, not {len(values)} values.")
        return _built(name, dict(zip(names, values, strict=False)))
    raise ArgumentError(
        f"{entry!r:.60} is neither a list nor a sampler such as {{low: 0, high: 1}} or "
        "loguniform(1e-4, 1e-1). A constant belongs in config."
    )


def _built(name: str, given: dict[str, Any]) -> Any:
    names = _ARGUMENTS[name]
    arguments = _DEFAULTS.get(name, {}) | given
    if arguments.keys() != set(names):
        raise ArgumentError(
            f"{name} takes {', '.join(names)}, not {', '.join(given) or 'nothing'}."
        )
    if names == ("opts",):
        if not isinstance(arguments["opts"], list | tuple) or not arguments["opts"]:
            raise ArgumentError(f"expected a list of one value or more, not {given['opts']!r:.60}.")
        for part in _parts(arguments["opts"]):  # Tune would run the one, and multiply the other
            if isinstance(part, dict) and part.keys() in ({"eval"}, {"grid_search"}):
                raise ArgumentError(f"a value cannot be or hold a lone `{min(part)}`.")
        return getattr(tune, name)(list(arguments["opts"]))
    numbers = {key: _number(key, arguments[key], name.endswith("int")) for key in names}
    if "low" in numbers and numbers["low"] >= numbers["high"]:
        raise ArgumentError(f"low, {numbers['low']:g}, must be below high, {numbers['high']:g}.")
    for key in numbers.keys() & {"q", "sd", *(["low"] if "log" in name else [])}:
        if numbers[key] <= 0:
            raise ArgumentError(f"{key} must be above 0 for {name}, not {numbers[key]:g}.")
    try:
        domain = getattr(tune, name)(*numbers.values())
        domain.sample(random_state=0)
    except (ValueError, OverflowError) as error:  # such as bounds that q does not divide
        raise ArgumentError(str(error)) from None
    return domain


def _number(name: str, value: Any, is_whole: bool) -> float:
    if isinstance(value, str):  # quoted, as JSON that was converted from YAML has 1e-4
        value = documents.parse_value(value)
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and -1e308 < value < 1e308):
        raise ArgumentError(f"{name} must be a number, not {value!r:.60}.")
    if is_whole and float(value) % 1:
        raise ArgumentError(f"{name} must be a whole number, not {value}.")
    return int(float(value)) if is_whole else float(value)
