"""A file's ``for_each``: a sweep of its own for each combination, and one summary of them all."""

import contextlib
import copy
import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from distrain.checkpoint import PathLike
from distrain.errors import ArgumentError, CheckpointError, DistrainError
from distrain.redaction import SECRET
from distrain.sweeps.report import certainty, outputs, page, table
from distrain.sweeps.spec import file as specs
from distrain.sweeps.spec import limits, repeats
from distrain.sweeps.spec.entries import flattened, located
from distrain.sweeps.spec.file import Spec
from distrain.sweeps.spec.scores import number_in
from distrain.sweeps.store import replacement
from distrain.sweeps.store.folder import SweepFolder
from distrain.sweeps.store.recorder import as_json

MAX_COMBINATIONS = 100

_INDEX, _FORMAT, _FORMAT_VERSION = "for_each.json", "distrain for_each", 1
_MAX_LABEL = 100


def load(
    file: PathLike | None,
    changes: Mapping[str, Any],
    settings: Sequence[tuple[str, Any]] = (),
    reads_space: bool = True,
) -> list[Spec]:
    """As ``specs.load``, for each combination. Without ``for_each`` there is one, with no label."""
    whole = specs.load(file, changes, settings, reads_space)
    pinned = {_plain_name(name) for name, _ in settings}
    with located(whole.file), located("for_each"):
        varied = _checked(whole.for_each)
    varied = {name: values for name, values in varied.items() if _plain_name(name) not in pinned}
    found, total = [], limits.Total(math.prod(map(len, varied.values())))
    for chosen in repeats.combinations(varied):
        spec = specs.load(file, changes, settings, reads_space, chosen)
        total.add(spec)
        if "instance" in spec.searcher and varied:  # each sweep's searcher learns its own results
            spec = replace(spec, searcher=copy.deepcopy(spec.searcher))
        found.append(replace(spec, label=_label(chosen)))
    if len({spec.label.lower() for spec in found}) < len(found):
        with located(whole.file):
            raise ArgumentError("for_each: two of its values are the same, or differ only in case.")
    return found


class Summary:
    """Owns the files beside the folders of for_each's sweeps: their index, and their results."""

    def __init__(self, path: PathLike) -> None:
        self.folder = SweepFolder(path)

    @property
    def exists(self) -> bool:
        return (self.folder.path / _INDEX).exists()

    @property
    def replaced(self) -> list[str]:
        """The ids of runs that an --overwrite has given up, even if it has not reached them."""
        return list(self._read().get("replaced", ())) if self.exists else []

    def manifests(self, more: Sequence[str] = ()) -> dict[str, dict[str, Any]]:
        """Those of the sweeps that have begun and can be read, by label. ``more`` need no index."""
        labels = [*self._read()["sweeps"], *more] if self.exists else []
        return {label: folder.manifest for label, folder in self._readable(labels).items()}

    def check_free(self, may_hold_sweeps: bool) -> None:
        path = self.folder.path
        if self.exists:
            if self.manifests() and not may_hold_sweeps:
                raise ArgumentError(
                    f"{path} already holds sweeps. Add --resume or --overwrite, or choose another "
                    "--out."
                )
        elif self.folder.holds_run:
            raise ArgumentError(f"{path} holds a run without for_each. Choose another --out.")
        elif foreign := [name for name in ("summary.csv", "report.html") if (path / name).exists()]:
            raise ArgumentError(
                f"{path / foreign[0]} is in the way, and is not distrain's. Choose another --out."
            )

    def write_index(self, name: str, labels: list[str], replaced: list[str]) -> None:
        """It goes on listing the sweeps that are to be replaced, until a new one has a result."""
        if replaced and not self._has_new_result(labels, replaced):
            name, labels = self._read()["name"], self._read()["sweeps"]
        index = {"format": _FORMAT, "format_version": _FORMAT_VERSION, "name": name}
        lists = {"sweeps": labels, "replaced": replaced}
        self.folder.write_text(_INDEX, json.dumps(index | lists, indent=2) + "\n")

    def sweeps(self) -> dict[str, SweepFolder]:
        return {label: self._folder_of(label) for label in self._read()["sweeps"]}

    def write(self) -> None:
        """Write summary.csv and report.html from the sweeps' folders, and print the same."""
        sweeps = self.sweeps()
        # Old and new scores never stand in one table.
        hidden = self.replaced if self._has_new_result(list(sweeps), self.replaced) else []
        rows = [_row(label, folder, hidden) for label, folder in sweeps.items()]
        names = [*dict.fromkeys(name for row in rows for name in row if name != "trials"), "trials"]
        self.folder.write_text("summary.csv", outputs.as_csv(names, rows))
        self.folder.write_text(
            "report.html", page.render_summary(self._read()["name"], names, rows)
        )
        table.show_summary(names, rows, self.folder.path / "report.html")

    def _folder_of(self, label: str) -> SweepFolder:
        return replacement.settled(self.folder.path / label)

    def _readable(self, labels: Sequence[str]) -> dict[str, SweepFolder]:
        found = {}
        for label in dict.fromkeys(labels):
            with contextlib.suppress(DistrainError):
                (folder := self._folder_of(label)).read()
                found[label] = folder
        return found

    def _has_new_result(self, labels: Sequence[str], replaced: list[str]) -> bool:
        folders = (folder for label in labels for folder in self._readable([label]).values())
        return any(f.history.best and f.manifest.get("run_id") not in replaced for f in folders)

    def _read(self) -> dict[str, Any]:
        path = self.folder.path / _INDEX
        try:
            index: dict[str, Any] = json.loads(path.read_bytes())
            if index["format_version"] > _FORMAT_VERSION:
                raise CheckpointError(f"{path.parent} is from a later release. Upgrade distrain.")
            if index["format"] == _FORMAT and all(Path(s).name == s for s in index["sweeps"]):
                return index
        except CheckpointError:
            raise
        except (OSError, ValueError, LookupError, TypeError):
            pass
        raise CheckpointError(f"{path} is damaged, or is not distrain's.")


def _row(label: str, folder: SweepFolder, replaced: list[str]) -> dict[str, Any]:
    if folder.holds_run:
        folder.read()
    if not folder.holds_run:
        return {"sweep": label, "trials": "queued"}
    if folder.manifest["run_id"] in replaced:
        return {"sweep": label, "trials": "not replaced yet"}
    history, row = folder.history, dict[str, Any](sweep=label)
    if (winner := history.winner) is not None:
        best, metric = winner.epoch, folder.manifest["metric"]
        row[metric] = winner.value
        if (spread := certainty.spread_of(winner)) is not None:
            row["spread"] = spread
        if (
            test := number_in(history.test_metrics or {}, certainty.name_in_test(metric))
        ) is not None:
            row[f"test_{metric.removeprefix('val_')}"] = test
        row["trial"] = best.trial
        row[f"at {history.length.unit}"] = table.time_of(history, winner)
        row |= {f"config.{name}" if name in row else name: v for name, v in best.values.items()}
    return row | {"trials": table.counts_of(history)}


def _checked(entries: Mapping[Any, Any]) -> dict[str, list[Any]]:
    varied = {}
    for name, values in flattened(entries):
        with located(name):
            if not (isinstance(values, list | tuple) and values):
                raise ArgumentError(f"expected a list of one value or more, not {values!r:.60}.")
        varied[name] = list(values)
    if math.prod(map(len, varied.values())) > MAX_COMBINATIONS:
        raise ArgumentError(f"it makes more than {MAX_COMBINATIONS} sweeps, the limit.")
    return varied


def _plain_name(name: str) -> str:
    return name.removeprefix("config.").removeprefix("file.")


def _label(chosen: dict[str, Any]) -> str:
    """A folder's name. Where that cannot spell the values, a digest keeps it apart from others."""
    text = ",".join(f"{name}={as_json(value)}" for name, value in chosen.items())
    label = re.sub(r"[^\w.,=+-]+", "_", text).lstrip(".")
    label = label.encode()[:_MAX_LABEL].decode(errors="ignore")
    whole = repr(chosen) if SECRET in text else text
    digest = hashlib.sha256(whole.encode(errors="backslashreplace")).hexdigest()[:6]
    return label if label == text else f"{label.rstrip('_')}-{digest}"
