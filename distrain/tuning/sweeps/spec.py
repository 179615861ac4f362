"""A sweep's settings: its file and the flags that override it, checked before anything starts."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Any

from distrain.config import Config, copy_config, merge, overlapping, value_at, with_values
from distrain.engine.creators import check_signature
from distrain.errors import ArgumentError
from distrain.metrics.best import mode_of
from distrain.settings import KEYWORDS, check_count
from distrain.trainer import checked_settings
from distrain.tuning.sweeps import creators, documents, schedulers, space
from distrain.tuning.sweeps.entries import as_mapping, check_keys, located, one_of, path_in

KEYS = (
    "creators",
    "config",
    "space",
    "trainer",
    "scheduler",
    "metric",
    "mode",
    "samples",
    "epochs",
    "seed",
)
_WORDS = ("launcher", "use_gpu", "backend", "precision", "scheduler_step_freq")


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
    metric: str
    mode: str
    samples: int
    epochs: int
    seed: int | None

    @property
    def name(self) -> str:
        return self.file.stem if self.file else "sweep"

    @property
    def num_trials(self) -> int:
        return space.num_trials(self.space, self.samples)

    @contextlib.contextmanager
    def keywords(self) -> Iterator[tuple[dict[str, Any], Any]]:
        """The trainer's keywords and ``after_epoch``, in the sweep's directory."""
        with contextlib.ExitStack() as stack:
            with located(self.file):
                with located("creators"):
                    keywords = stack.enter_context(creators.loaded(self.creators, self.directory))
                after_epoch = keywords.pop("after_epoch", None)
                if after_epoch is not None:
                    check_signature("after_epoch", after_epoch, ["trainer", "result"])
                config = merge(as_mapping(keywords.get("config")), self.config)
                keywords |= self.trainer | {"config": config}
                keywords |= {} if self.seed is None else {"seed": self.seed}
                with located("trainer"):
                    settings = checked_settings(keywords)
                with located("config"):
                    settings.checked_config(config)
            yield keywords, after_epoch


def load(
    file: str | os.PathLike[str] | None,
    changes: Mapping[str, Any],
    settings: Sequence[tuple[str, Any]] = (),
    reads_space: bool = True,
) -> Spec:
    """``changes`` have the file's keys, and ``settings`` are the pairs of ``--set``."""
    path = None if file is None else Path(file).expanduser()
    document = {} if path is None else documents.read(path)
    directory = Path.cwd() if path is None else path.absolute().parent
    with located(path):
        entries = as_mapping(document)
        check_keys([*entries, *changes], KEYS)
        if not reads_space:  # which would import Ray
            entries["space"] = None
        for name in ("config", "space", "trainer"):
            with located(name):
                entries[name] = _section(entries.get(name), directory)
        extra_space = _override(entries, changes)
        pinned = [key for name, value in settings if (key := apply_setting(entries, name, value))]
        with located("space"):
            searched = space.parse(entries["space"], entries["config"])
            extra = space.parse(extra_space, entries["config"])
        gone = overlapping(searched, [*pinned, *extra])
        searched = {key: domain for key, domain in searched.items() if key not in gone} | extra
        return _checked(path, directory, entries, searched)


def _section(value: Any, directory: Path) -> dict[Any, Any]:
    if isinstance(value, str | os.PathLike):
        value = documents.read(directory / Path(value).expanduser())
    copied: dict[Any, Any] = copy_config(as_mapping(value))
    return copied


def _override(entries: dict[str, Any], changes: Mapping[str, Any]) -> dict[Any, Any]:
    """Returns the entries that are added to the space."""
    extra_space = {}
    for name, value in changes.items():
        with located(name):
            if name == "space":
                extra_space = _section(value, Path.cwd())
            elif name in ("config", "trainer"):
                entries[name] = merge(entries[name], _section(value, Path.cwd()))
            elif name != "scheduler" or not _names(entries.get(name), value):
                entries[name] = value
    return extra_space


def _names(scheduler: Any, name: Any) -> bool:
    """Naming the file's own scheduler keeps its options."""
    is_named = isinstance(scheduler, Mapping) and isinstance(name, str)
    return is_named and str(scheduler.get("name")).lower() == name.lower()


def apply_setting(entries: dict[str, Any], name: str, value: Any) -> tuple[Any, ...] | None:
    """Carry out one ``--set``. Returns its path if it is a key of the config."""
    head, _, rest = name.partition(".")
    with located(f"--set {name}"):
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
        if head in ("config", "space") or (rest and head not in ("trainer", "scheduler")):
            raise ArgumentError("it cannot be set. Name a key of config, or use --space.")
        if not rest:
            entries[head] = _section(value, Path.cwd()) if head == "trainer" else value
        else:
            section = entries.get(head)
            entries[head] = (section if isinstance(section, dict) else {"name": section}) | {
                rest: value
            }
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
    metric = given.get("metric", "val_loss")
    if not isinstance(metric, str) or not metric.strip():
        raise ArgumentError(f"metric must be a name, such as val_loss, not {metric!r:.60}.")
    with located("mode"):
        mode = one_of(given["mode"], ("min", "max")) if "mode" in given else _mode_of(metric)
    seed = given.get("seed", trainer.get("seed"))
    counts = {"samples": given.get("samples", 1), "epochs": given.get("epochs", 10)}
    counts = {
        k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in counts.items()
    }
    for name, count in counts.items():
        check_count(name, count, 1)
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
        metric=metric.strip(),
        mode=mode,
        seed=seed,
        **counts,
    )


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
