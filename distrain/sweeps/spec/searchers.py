"""The searchers that a sweep file can name, and asking one for the next trial's values."""

import inspect
import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.imports import lazy_import

from distrain.config import MISSING, Config, changed_keys, dotted, name_keys, nested, same, value_at
from distrain.errors import ArgumentError, require
from distrain.sweeps.spec import space as spaces
from distrain.sweeps.spec.entries import as_mapping, check_keys, located, named, one_of
from distrain.sweeps.spec.schedulers import LOCKSTEP
from distrain.sweeps.store.history import ConfigRecord

if TYPE_CHECKING:
    from distrain.sweeps.spec.file import Spec

# Once Ray is imported, launcher="auto" would choose it.
search = lazy_import("ray.tune.search")
mutation = lazy_import("distrain.tuning.mutation")

_OPTIONS = {
    "random": (),
    "optuna": (
        "sampler",
        "seed",
        "points_to_evaluate",
        "evaluated_rewards",
        "study_name",
        "storage",
    ),
}
_SAMPLERS = {"tpe": "TPESampler", "gp": "GPSampler", "qmc": "QMCSampler", "random": "RandomSampler"}


class Exhausted(Exception):
    """The searcher has nothing more to try."""


def parse(entry: Any) -> dict[str, Any]:
    """Its ``name`` and its options. A searcher from Python is the ``instance``."""
    if hasattr(entry, "suggest") and not isinstance(entry, type):
        return {"name": type(entry).__name__, "instance": entry}
    return named("random" if entry is None else entry, _OPTIONS)


def is_random(spec: "Spec") -> bool:
    return spec.searcher == {"name": "random"}


def check(spec: "Spec") -> None:
    if is_random(spec):
        return
    name, scheduler = spec.searcher["name"], spec.scheduler["name"]
    if scheduler in LOCKSTEP:
        raise ArgumentError(
            f"{scheduler} starts all its trials before any has a result, so {name} would learn "
            "nothing. Use it with asha, median or no scheduler."
        )
    if not spec.space:
        raise ArgumentError(f"{name} has nothing to search. Give the sweep a space.")
    if grids := [key for key, domain in spec.space.items() if mutation.is_grid(domain)]:
        raise ArgumentError(
            f"{name} cannot search a grid, which {name_keys(grids)} is. Write choice(...), or "
            "move it to for_each."
        )
    if (instance := spec.searcher.get("instance")) is None:
        _optuna(spec, is_rehearsal=True)
    elif instance.mode not in (None, spec.mode):
        raise ArgumentError(f"its mode is {instance.mode}, and the sweep's is {spec.mode}.")


class Proposals:
    """Owns a Tune searcher, which learns each config's best score, as the sweep ranks them."""

    def __init__(self, spec: "Spec") -> None:
        self._spec = spec
        self._searcher = spec.searcher.get("instance") or _optuna(spec)
        self._asked: dict[int, str] = {}  # the searcher's name for each config that it waits for
        self._earlier: list[Config] = []
        self._told: dict[int, float] = {}
        self._num_asked = 0
        self._can_be_told = True
        with warnings.catch_warnings(action="ignore"):  # Optuna's, of a choice among lists
            self._searcher.set_search_properties(spec.metric, spec.mode, nested(spec.space))

    def remember(self, config: Config) -> None:
        """A resumed searcher begins its random draws again, and this one must not be run twice."""
        self._earlier.append(config)

    def suggest(self, index: int) -> Config | None:
        """The values of a new config, or None if the searcher first needs a result."""
        while True:
            self._num_asked += 1
            name = f"ask-{self._num_asked}"
            with warnings.catch_warnings(action="ignore"):
                config = self._searcher.suggest(name)
            if config is None:
                return None
            if config == search.Searcher.FINISHED:
                raise Exhausted
            config = self._checked(config)
            repeated = next((i for i, old in enumerate(self._earlier) if same(old, config)), None)
            if repeated is None:
                self._asked[index] = name
                return config
            del self._earlier[repeated]
            self._searcher.on_trial_complete(name, error=True)

    def report(self, record: ConfigRecord) -> None:
        if record.index in self._asked and record.search_scores:
            score = record.search_scores[-1]
            if math.isfinite(score.value):
                result = self._result(score.epoch.metrics, score.value, score.number)
                self._searcher.on_trial_result(self._asked[record.index], result)

    def conclude(self, record: ConfigRecord, config: Config) -> None:
        """Tell it how far a config has come, whether it was suggested in this start or an earlier.

        One that waits at a rung is told too, since it may never go on. If it does, and gets better,
        that is told as another point.
        """
        best, name = record.best, self._asked.pop(record.index, None)
        is_known = record.index in self._told
        if name is not None:
            number = record.trials[0].num_epochs
            result = best and self._result(best.epoch.metrics, best.value, number)
            self._searcher.on_trial_complete(name, result, error=best is None)
        elif best and self._can_be_told and self._told.get(record.index) != best.value:
            point = {"/".join(map(str, key)): value_at(config, key) for key in self._spec.space}
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._searcher.add_evaluated_point(point, best.value)
            except NotImplementedError:
                self._can_be_told = False
                lost = "after their first rung" if is_known else "before the sweep was resumed"
                warnings.warn(
                    f"{self._spec.searcher['name']} has no add_evaluated_point, so it goes on "
                    f"without the results from {lost}.",
                    stacklevel=1,
                )
        if best is not None:
            self._told[record.index] = best.value

    def _result(self, metrics: Mapping[str, Any], value: float, number: int) -> dict[str, Any]:
        return {**metrics, self._spec.metric: value, "training_iteration": number}

    def _checked(self, suggested: Config) -> Config:
        found = {key: value_at(suggested, key, MISSING) for key in self._spec.space}
        missing = {key for key, value in found.items() if value is MISSING}
        config = nested({key: spaces.as_python(value) for key, value in found.items()})
        if wrong := missing or changed_keys(suggested, config):
            raise ArgumentError(
                f"searcher: what {self._spec.searcher['name']} suggests differs from the sweep's "
                f"space in {name_keys(wrong)}. Give the space to the sweep alone."
            )
        return config


def _optuna(spec: "Spec", is_rehearsal: bool = False) -> Any:
    """A rehearsal finds the mistakes in the options, and leaves a given storage alone."""
    require("optuna", "optuna", extra="optuna")
    import optuna
    from ray.tune.search.optuna import OptunaSearch

    optuna.logging.set_verbosity(optuna.logging.WARNING)  # or it prints a line for each trial
    options = {name: value for name, value in spec.searcher.items() if name != "name"}
    seed = options.pop("seed", spec.seed)
    if type(seed) is not int or seed < 0:
        raise ArgumentError(f"seed: expected a whole number from 0 up, not {seed!r:.60}.")
    with warnings.catch_warnings(action="ignore"):
        distributions: dict[str, Any] = {}
        for key, domain in spec.space.items():
            (facts,) = spaces.describe({key: domain})
            with located(dotted(key)):
                if facts.get("is_log") and facts["q"] not in (None, 1):
                    raise ArgumentError(
                        "optuna cannot round a logarithmic range to multiples of q."
                    )
                try:
                    distributions |= OptunaSearch.convert_search_space(nested({key: domain}))
                except (ValueError, TypeError) as error:
                    raise ArgumentError(f"{error}.") from None
        with located("sampler"):
            options["sampler"] = _sampler(options.get("sampler", "tpe"), seed % 2**32)
        if "points_to_evaluate" in options:
            with located("points_to_evaluate"):
                options["points_to_evaluate"] = _points(options["points_to_evaluate"], spec)
        if not isinstance(options.get("storage"), optuna.storages.BaseStorage | None):
            raise ArgumentError("storage: expected one of Optuna's, given from Python.")
        if is_rehearsal:
            options.pop("storage", None)
        try:
            return OptunaSearch(distributions, spec.metric, spec.mode, **options)
        except (ValueError, TypeError) as error:
            raise ArgumentError(str(error)) from None


def _sampler(entry: Any, seed: int) -> Any:
    import optuna

    if isinstance(entry, optuna.samplers.BaseSampler):
        return entry
    options = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    kind = getattr(optuna.samplers, _SAMPLERS[one_of(options.pop("name", "tpe"), _SAMPLERS)])
    check_keys(options, ["name", *inspect.signature(kind).parameters])
    try:
        return kind(**{"seed": seed} | options)
    except (ValueError, TypeError) as error:
        raise ArgumentError(str(error)) from None


def _points(entries: Any, spec: "Spec") -> list[dict[str, Any]]:
    """From dotted keys to the adapter's names."""
    if not isinstance(entries, list | tuple):
        raise ArgumentError(f"expected a list, not {entries!r:.60}.")
    keys = {dotted(key): key for key in spec.space}
    points = list(map(as_mapping, entries))
    for point in points:
        check_keys(point, keys)
        if missing := keys.keys() - point.keys():
            raise ArgumentError(f"a point has no value for `{min(missing)}`.")
        for name, value in point.items():
            if not mutation.contains(spec.space[keys[name]], value):
                raise ArgumentError(f"{name}: {value!r:.60} lies outside the space.")
    return [{"/".join(keys[name]): value for name, value in point.items()} for point in points]
