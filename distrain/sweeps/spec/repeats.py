"""A file's ``repeat``: the seeds or folds on which each config trains."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from distrain.config import Config, Key, dotted, name_keys, overlapping, to_storable
from distrain.errors import ArgumentError
from distrain.sweeps.spec import space as spaces
from distrain.sweeps.spec.entries import as_whole, flattened, located, path_in

Repeat = dict[Key, list[Any]]  # the values of each key, by its path in the config

SEED: Key = ("sweep_trainer_seed",)  # in a trial's config, where it stands for the trainer's

_EXAMPLE = "such as {seed: [0, 1, 2]} or {fold: [0, 1, 2, 3, 4]}"
_LUCK = re.compile(
    r"(?!(n|k|num|use|no|fix|fixed)_)(\w+_)?(seed|fold|random_state)(_?(id|idx|index))?", re.I
)


def parse(entry: Any, config: Config) -> Repeat:
    if not isinstance(entry, Mapping | None):
        raise ArgumentError(f"expected keys with lists, {_EXAMPLE}, not {entry!r:.60}.")
    repeat: Repeat = {}
    for name, values in flattened(entry or {}):
        with located(name):
            is_trainers = name.strip().lower() in ("seed", "trainer.seed")
            key = SEED if is_trainers else path_in(config, name.removeprefix("config."))
            if overlapping([key], repeat):
                raise ArgumentError("it is given twice.")
            repeat[key] = _checked(values, is_trainers)
    return repeat


def count(repeat: Repeat) -> int:
    return math.prod(map(len, repeat.values()))


def combinations(values: Mapping[Any, list[Any]]) -> list[dict[Any, Any]]:
    """One for each repeat. Without any key that is one, which is empty."""
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def name_of(key: Key) -> str:
    return {SEED: "seed", ("seed",): "config.seed"}.get(key) or dotted(key)


def describe(repeat: Repeat) -> list[dict[str, Any]]:
    """As plain data, for the manifest."""
    return [
        {"key": list(key), "name": name_of(key), "opts": to_storable(values)}
        for key, values in repeat.items()
    ]


def check_apart(repeat: Repeat, others: Iterable[Key], place: str) -> None:
    if both := overlapping(repeat, list(others)):
        raise ArgumentError(f"repeat: {name_keys(both)} is in {place} too. Keep it in one.")


def refuse_searched_luck(space: spaces.Space) -> None:
    for key, domain in space.items():
        options = spaces.options_of(domain)
        is_switch = bool(options) and all(isinstance(option, bool) for option in options)
        if _LUCK.fullmatch(str(key[-1])) and len(options) != 1 and not is_switch:
            own = " For a `seed` that your creators read, write config.seed." * (key == ("seed",))
            raise ArgumentError(
                f"searching `{dotted(key)}` would pick the luckiest run, and not the best config. "
                f"Write `repeat: {{{dotted(key)}: {options[:9] or [0, 1, 2]}}}`, which ranks each "
                f"config by its mean, or move it to for_each.{own}"
            )


def _checked(entry: Any, are_seeds: bool) -> list[Any]:
    if not isinstance(entry, list | tuple | range) or not entry:
        raise ArgumentError(f"expected a list, such as [0, 1, 2], not {entry!r:.60}.")
    if len(entry) > spaces.MAX_TRIALS:
        raise ArgumentError(f"it makes more than {spaces.MAX_TRIALS:,} trials, the limit.")
    values = list(map(spaces.as_python, entry))
    if are_seeds:
        values = list(map(as_whole, values))
        if wrong := [value for value in values if type(value) is not int or value < 0]:
            raise ArgumentError(f"expected whole numbers from 0 up, not {wrong[0]!r:.60}.")
    if len(set(map(repr, values))) < len(values):
        raise ArgumentError("a value comes twice, and the same run would count twice.")
    return values
