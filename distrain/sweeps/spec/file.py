"""A sweep's settings: its file and the flags that override it, checked before anything starts."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Any

from distrain.checkpoint.migration import StepNumbers
from distrain.config import (
    Config,
    Key,
    copy_config,
    merge,
    name_keys,
    overlapping,
    value_at,
    with_values,
)
from distrain.errors import ArgumentError
from distrain.metrics.best import mode_of
from distrain.session.creators import check_signature
from distrain.settings import KEYWORDS, check_count
from distrain.sweeps.spec import (
    creators,
    documents,
    repeats,
    schedulers,
    searchers,
    space,
    stopping,
    trackers,
)
from distrain.sweeps.spec.entries import as_mapping, as_whole, check_keys, located, one_of, path_in
from distrain.sweeps.spec.length import MAX_VALIDATIONS, Length
from distrain.trainer import checked_settings

KEYS = (
    "creators",
    "config",
    "space",
    "trainer",
    "scheduler",
    "searcher",
    "metric",
    "mode",
    "samples",
    "epochs",
    "steps",
    "validate_every",
    "seed",
    "repeat",
    "finalists",
    "early_stopping",
    "time_limit",
    "start_from",
    "for_each",
    "columns",
    "loggers",
)
MAX_COLUMNS = 12
# --set reaches into these.
_SECTIONS = ("trainer", "scheduler", "searcher", "early_stopping", "repeat")
_WORDS = ("launcher", "use_gpu", "backend", "precision", "scheduler_step_freq", "strategy")


@dataclass(frozen=True)
class Spec:
    """The checked keys of a sweep file, with their defaults filled in."""

    file: Path | None
    directory: Path  # what relative paths start from
    creators: Any
    config: Config
    space: space.Space
    trainer: dict[str, Any]
    scheduler: dict[str, Any]
    searcher: dict[str, Any]
    metric: str
    mode: str
    samples: int
    epochs: int | None  # either this or `steps`
    steps: int | None
    validate_every: int | None  # None if it was left out
    seed: int | None
    columns: list[str]
    loggers: list[trackers.Tracker]
    for_each: dict[str, Any]
    repeat: repeats.Repeat
    finalists: int | None
    early_stopping: dict[str, Any] | None
    time_limit: float | None  # in seconds
    start_from: str | None
    start: int = 0  # the epochs or steps that this checkpoint has behind it
    start_mark: str | None = None  # tells that checkpoint from a later one at its path
    promotes: bool = True  # False in a folder that began when ASHA only stopped trials
    label: str = ""  # which of for_each's combinations this is
    earlier_ends: tuple[int, ...] = ()  # the lengths that it had before it was extended
    step_numbers: StepNumbers | None = None  # if its lengths count batches, as stored ones may

    @property
    def name(self) -> str:
        return self.file.stem if self.file else "sweep"

    @property
    def title(self) -> str:
        return f"{self.name} {self.label}".strip()

    @property
    def length(self) -> Length:
        ends = (*self.earlier_ends, self.steps or self.epochs or 0)
        every = self.steps and (self.validate_every or math.ceil((ends[0] - self.start) / 10))
        return Length(
            tuple(dict.fromkeys(ends)), every, numbers=self.step_numbers, start=self.start
        )

    @property
    def num_configs(self) -> int:
        return space.num_trials(self.space, self.samples)

    @property
    def num_trials(self) -> int:
        repeated = min(self.finalists or self.num_configs, self.num_configs)
        return self.num_configs + repeated * (repeats.count(self.repeat) - 1)

    @contextlib.contextmanager
    def keywords(self) -> Iterator[tuple[dict[str, Any], Any]]:
        """The trainer's keywords and ``after_epoch``, in the sweep's directory."""
        with self.creators_loaded() as (keywords, after_epoch, _):
            yield keywords, after_epoch

    @contextlib.contextmanager
    def creators_loaded(self) -> Iterator[tuple[dict[str, Any], Any, Any]]:
        """As ``keywords``, and ``test_creator``."""
        with contextlib.ExitStack() as stack:
            with located(self.file):
                with located("creators"):
                    keywords = stack.enter_context(creators.loaded(self.creators, self.directory))
                after_epoch = keywords.pop("after_epoch", None)
                if after_epoch is not None:
                    check_signature("after_epoch", after_epoch, ["trainer", "result"])
                test_creator = keywords.pop("test_creator", None)
                if test_creator is not None:
                    check_signature("test_creator", test_creator, ["config"])
                config = merge(as_mapping(keywords.get("config")), self.config)
                keywords |= self.trainer | {"config": config}
                keywords |= {} if self.seed is None else {"seed": self.seed}
                with located("trainer"):
                    settings = checked_settings(keywords)
                with located("config"):
                    settings.checked_config(config)
            yield keywords, after_epoch, test_creator


def load(
    file: str | os.PathLike[str] | None,
    changes: Mapping[str, Any],
    settings: Sequence[tuple[str, Any]] = (),
    reads_space: bool = True,
    chosen: Mapping[str, Any] | None = None,
) -> Spec:
    """``changes`` have the file's keys, and ``settings`` are the pairs of ``--set``.

    ``chosen`` is one of for_each's combinations.
    """
    path = None if file is None else Path(file).expanduser()
    document = {} if path is None else documents.read(path)
    directory = Path.cwd() if path is None else path.absolute().parent
    with located(path):
        entries = as_mapping(document)
        check_keys([*entries, *changes], KEYS)
        if not reads_space:  # which would import Ray
            entries["space"] = None
        for name in ("config", "space", "trainer", "for_each"):
            with located(name):
                entries[name] = _section(entries.get(name), directory)
        chosen = chosen or {}
        names = [name for name, _ in (*chosen.items(), *settings) if name not in entries["config"]]
        entries = _without_other_length(entries, [*changes, *names])
        extra_space = _override(entries, changes)
        with located("for_each"):
            varied = _apply_chosen(entries, chosen, directory)
        pinned = [key for name, value in settings if (key := apply_setting(entries, name, value))]
        with located("space"):
            searched = space.parse(entries["space"], entries["config"])
            extra = space.parse(extra_space, entries["config"])
        if both := overlapping(varied, [*searched, *extra]):
            raise ArgumentError(f"for_each: {name_keys(both)} is in the space too. Keep it in one.")
        gone = overlapping(searched, [*pinned, *extra])
        searched = {key: domain for key, domain in searched.items() if key not in gone} | extra
        with located("repeat"):
            repeat = repeats.parse(entries.get("repeat"), entries["config"])
        repeats.check_apart(repeat, varied, "for_each")
        repeats.check_apart(repeat, searched, "the space")
        if repeats.SEED in repeat and "seed" in chosen:
            raise ArgumentError("repeat: `seed` is in for_each too. Keep it in one.")
        if fixed := overlapping(repeat, pinned):
            repeat = {key: values for key, values in repeat.items() if key not in fixed}
            entries["finalists"] = entries.get("finalists") if repeat else None
        spec = _checked(path, directory, entries | {"repeat": repeat}, searched)
        _check_combinations(spec)
        return spec


def _section(value: Any, directory: Path) -> dict[Any, Any]:
    if isinstance(value, str | os.PathLike):
        value = documents.read(directory / os.path.expanduser(value))
    copied: dict[Any, Any] = copy_config(as_mapping(value))
    return copied


def _apply_chosen(entries: dict[str, Any], chosen: Mapping[str, Any], directory: Path) -> list[Key]:
    """Returns the keys of the config that it has set. `config` itself is laid over the file's."""
    if "config" in chosen:
        with located("config"):
            entries["config"] = merge(entries["config"], _section(chosen["config"], directory))
    pairs = [(name, value) for name, value in chosen.items() if name != "config"]
    return [key for name, value in pairs if (key := apply_setting(entries, name, value, flag=""))]


def _without_other_length(entries: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """A length that is laid over the file replaces the file's, whichever unit that has."""
    given = {name.removeprefix("file.") for name in names}
    replaced = ["epochs"] * ("steps" in given) + ["steps", "validate_every"] * ("epochs" in given)
    return {name: value for name, value in entries.items() if name not in replaced}


def _override(entries: dict[str, Any], changes: Mapping[str, Any]) -> dict[Any, Any]:
    """Returns the entries that are added to the space."""
    extra_space = {}
    for name, value in changes.items():
        with located(name):
            if name == "space":
                extra_space = _section(value, Path.cwd())
            elif name in ("config", "trainer", "for_each"):
                entries[name] = merge(entries[name], _section(value, Path.cwd()))
            elif name not in ("scheduler", "searcher") or not _names(entries.get(name), value):
                entries[name] = value
    return extra_space


def _names(scheduler: Any, name: Any) -> bool:
    """Naming the file's own scheduler or searcher keeps its options."""
    is_named = isinstance(scheduler, Mapping) and isinstance(name, str)
    return is_named and str(scheduler.get("name")).lower() == name.lower()


def apply_setting(
    entries: dict[str, Any], name: str, value: Any, flag: str = "--set "
) -> Key | None:
    """Carry out one ``--set``. Returns its path if it is a key of the config."""
    head, _, rest = name.partition(".")
    with located(f"{flag}{name}"):
        if head in KEYS and head != "config" and head in entries["config"]:
            raise ArgumentError(
                f"both config and the file have it. Write config.{name} or file.{name}."
            )
        if head == "file" and rest.partition(".")[0] in KEYS:
            head, _, rest = rest.partition(".")
        if head not in KEYS and head not in map(str, entries["config"]):
            meanings = {key: key for key in KEYS} | {
                k: f"trainer.{k}" for k in KEYWORDS if k != "seed"
            }
            if close := get_close_matches(head.lower(), meanings, n=1, cutoff=0.85):
                raise ArgumentError(
                    f"config has no such key. Did you mean `{meanings[close[0]]}`? To add it to "
                    f"config, write config.{name}."
                )
        if head not in KEYS or (head == "config" and rest):
            key = path_in(entries["config"], rest if head == "config" else name)
            if isinstance(value_at(entries["config"], key), dict) and not isinstance(value, dict):
                raise ArgumentError("it is a section of config. Set the keys inside it.")
            entries["config"] = with_values(entries["config"], {key: value})
            return key
        if head in ("config", "space", "for_each") or (rest and head not in _SECTIONS):
            raise ArgumentError("it cannot be set. Name a key of config, or use --space.")
        if not rest:
            entries[head] = _section(value, Path.cwd()) if head == "trainer" else value
        else:
            section = entries.get(head)
            if not isinstance(section, dict):
                section = {"name": section} if head in ("scheduler", "searcher") else {}
            entries[head] = section | {rest: value}
    return None


def _checked(
    file: Path | None, directory: Path, entries: dict[str, Any], searched: space.Space
) -> Spec:
    given = {name: value for name, value in entries.items() if value is not None}
    if not isinstance(given.get("creators"), str | os.PathLike | Mapping | ModuleType):
        raise ArgumentError("creators must name the file or the module that defines them.")
    with located("trainer"):
        trainer = _trainer(given["trainer"])
    with located("scheduler"):
        scheduler = schedulers.parse(given.get("scheduler"))
    with located("searcher"):
        searcher = searchers.parse(given.get("searcher"))
    with located("columns"):
        columns = checked_columns(given.get("columns", []))
    with located("loggers"):
        loggers = trackers.parse(given.get("loggers"))
    metric = given.get("metric", "val_loss")
    if not isinstance(metric, str) or not metric.strip():
        raise ArgumentError(f"metric must be a name, such as val_loss, not {metric!r:.60}.")
    with located("mode"):
        mode = one_of(given["mode"], ("min", "max")) if "mode" in given else _mode_of(metric)
    with located("early_stopping"):
        early = stopping.parse_early_stopping(given.get("early_stopping"), metric.strip(), mode)
    with located("time_limit"):
        time_limit = stopping.parse_time_limit(given.get("time_limit"))
    start_from = given.get("start_from")
    is_path = isinstance(start_from, str | os.PathLike) and "\0" not in str(start_from)
    if start_from is not None and not (is_path and str(start_from).strip()):
        raise ArgumentError(f"start_from must be a checkpoint's path, not {start_from!r:.60}.")
    seed = as_whole(given.get("seed", trainer.get("seed")))
    counts = _counts(given)
    if seed is not None:
        check_count("seed", seed, 0)
    space.num_trials(searched, counts["samples"])
    return Spec(
        file=file,
        directory=directory,
        creators=given["creators"],
        config=given["config"],
        space=searched,
        trainer={name: value for name, value in trainer.items() if name != "seed"},
        scheduler=scheduler,
        searcher=searcher,
        metric=metric.strip(),
        mode=mode,
        seed=seed,
        columns=[name for name in columns if name != metric.strip()],
        loggers=loggers,
        for_each=given["for_each"],
        repeat=given["repeat"],
        early_stopping=early,
        time_limit=time_limit,
        start_from=start_from and os.fspath(start_from),
        **counts,
    )


def _check_combinations(spec: Spec) -> None:
    if spec.finalists is not None and repeats.count(spec.repeat) < 2:
        raise ArgumentError(
            "finalists get the other repeats, and there are none. Add `repeat: {seed: [0, 1, 2]}`."
        )
    if spec.num_trials > space.MAX_TRIALS:
        raise ArgumentError(f"repeat: it makes more than {space.MAX_TRIALS:,} trials, the limit.")
    if spec.repeat and spec.start_from:
        raise ArgumentError(
            "repeat cannot go with start_from: that checkpoint has its seed, and has trained on "
            "what another fold validates on. Give for_each a start_from for each."
        )


def _counts(given: dict[str, Any]) -> dict[str, Any]:
    if "steps" in given and "epochs" in given:
        raise ArgumentError("steps takes the place of epochs. Give only one of them.")
    if "validate_every" in given and "steps" not in given:
        raise ArgumentError("validate_every counts steps, so give steps in place of epochs.")
    counts = {"samples": 1, "epochs": None if "steps" in given else 10}
    counts |= {"steps": None, "validate_every": None, "finalists": None}
    for name in filter(given.__contains__, counts):
        counts[name] = as_whole(given[name])
        check_count(name, counts[name], 1)
    if (counts["steps"] or 0) > (counts["validate_every"] or math.inf) * MAX_VALIDATIONS:
        raise ArgumentError(
            f"validate_every: a trial may validate {MAX_VALIDATIONS:,} times at most. Raise it."
        )
    return counts


def checked_columns(entry: Any) -> list[str]:
    names = entry.split(",") if isinstance(entry, str) else entry
    if not isinstance(names, list | tuple) or not all(
        isinstance(name, str) and name.strip() for name in names
    ):
        raise ArgumentError(f"expected a list of names, such as [train_loss], not {entry!r:.60}.")
    if len(names) > MAX_COLUMNS:
        raise ArgumentError(f"there may be {MAX_COLUMNS} at most. trials.csv has every metric.")
    return list(dict.fromkeys(name.strip() for name in names))


def _trainer(keywords: dict[str, Any]) -> dict[str, Any]:
    check_keys(keywords.keys() - {"apex_args"}, KEYWORDS)
    return {
        name: value.strip().lower() if name in _WORDS and isinstance(value, str) else value
        for name, value in keywords.items()
    }


def _mode_of(metric: str) -> str:
    if (mode := mode_of(metric)) is None:
        raise ArgumentError(f"say whether `{metric}` should be min or max.")
    return mode
