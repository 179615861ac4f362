"""How ``--overwrite`` replaces a run, so that one of the two is whole at every moment.

The new run has a folder inside the old one's. When it ends with a best model, its files are linked
into the old ones' place, and only then is its own folder deleted.
"""

import contextlib
import os
import shutil
from pathlib import Path

from distrain.errors import DistrainError
from distrain.sweeps.store.folder import MANIFEST, SweepFolder, own_paths, stored_manifest

NEW = "distrain-new"

_OLD_MANIFEST = "replaced.json"  # in the new run's folder, from the moment that it takes over
_SET_ASIDE = ".distrain-replaced"  # where earlier releases put the old run meanwhile


def successor_of(home: SweepFolder) -> SweepFolder:
    """The folder of the run that is to replace the one in ``home``. It may not exist."""
    return SweepFolder(home.path / NEW)


def settled(path: str | os.PathLike[str]) -> SweepFolder:
    """The folder at ``path``, once what a kill has cut short there is finished."""
    home = SweepFolder(path)
    if _is_taking_over(home):
        with home.locked(), home.writing(NEW):
            if _is_taking_over(home):
                _move_in(home)
    elif stored_manifest(home.path / _SET_ASIDE / MANIFEST) is not None:
        with contextlib.suppress(DistrainError), home.locked(), home.writing(_SET_ASIDE):
            _put_back(home)
    return home


def take_over(home: SweepFolder) -> None:
    """Replace its run by the successor, whose results are written. Call it within ``locked``."""
    with home.writing(NEW):
        os.replace(home.path / MANIFEST, home.path / NEW / _OLD_MANIFEST)
        _move_in(home)
    home.read()


def discard_successor(home: SweepFolder) -> None:
    new = home.path / NEW
    if new.is_symlink():
        new.unlink()
    (new / MANIFEST).unlink(missing_ok=True)  # first, since the rest is no run without it
    shutil.rmtree(new, ignore_errors=True)


def _is_taking_over(home: SweepFolder) -> bool:
    new = home.path / NEW
    return not new.is_symlink() and stored_manifest(new / _OLD_MANIFEST) is not None


def _move_in(home: SweepFolder) -> None:
    """It may be cut short anywhere, and run again."""
    new = home.path / NEW
    if (new / MANIFEST).exists():
        home.clear(stored_manifest(new / _OLD_MANIFEST))
        for path in sorted(new.rglob("*")):
            if path.is_file() and path not in (new / MANIFEST, new / _OLD_MANIFEST):
                _link_or_copy(path, home.path / path.relative_to(new))
        os.replace(new / MANIFEST, home.path / MANIFEST)
    discard_successor(home)
    shutil.rmtree(home.path / _SET_ASIDE, ignore_errors=True)


def _link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:  # not every file system has links
        shutil.copyfile(source, target)


def _put_back(home: SweepFolder) -> None:
    """Undo the start of an earlier release's overwrite that was killed with nothing to show."""
    aside = home.path / _SET_ASIDE
    if home.holds_run:
        home.read()
        if home.history.epochs or (home.path / "last.pt").exists():
            return
        home.clear(home.manifest)
    for path in own_paths(aside, stored_manifest(aside / MANIFEST)):
        os.renames(path, home.path / path.relative_to(aside))
