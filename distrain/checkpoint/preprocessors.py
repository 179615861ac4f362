"""Find the Hugging Face tokenizer or processor that belongs with an exported model."""

import functools
import inspect
import json
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from distrain.checkpoint.storage import naming_full_disk

Files = dict[str, bytes]  # by their paths in the folder

# The first of each kind counts. A processor holds the others, and is written over them.
_KINDS = (
    "PreTrainedTokenizerBase",
    "ImageProcessingMixin",
    "FeatureExtractionMixin",
    "ProcessorMixin",
)
_VOCABULARY = re.compile(r"tokenizer\.json|.*vocab.*\.(json|txt)|.*\.(model|spm|tiktoken)")
_COMPANION = re.compile(
    r"(tokenizer_config|special_tokens_map|added_tokens|.*processor_config)\.json"
    r"|merges\.txt|bpe\.codes|chat_template\.(json|jinja)"
)
# Given a folder with no tokenizer, transformers makes one up that maps every word to UNK. With
# this class it raises instead, until a tokenizer is saved over the file.
_NO_TOKENIZER = {
    "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}).encode()
}
_MAX_DEPTH = 6
_MAX_ITEMS = 100  # a larger container is data


def held_by(loaders: Any) -> Files:
    """The files of those that the collators hold, or else the data sets."""
    if "transformers" not in sys.modules:
        return {}
    found = [item for item in _reachable([loaders]) if isinstance(item, DataLoader)]
    holders: list[list[Any]] = [
        [each.collate_fn for each in found],
        [each.dataset for each in found],
    ]
    by_kind: dict[str, Any] = {}
    for item in (item for roots in holders for item in _reachable(roots)):
        if kind := _kind_of(item):
            by_kind.setdefault(kind, item)
    with tempfile.TemporaryDirectory() as staging, naming_full_disk(staging):
        for kind in filter(by_kind.__contains__, _KINDS):
            by_kind[kind].save_pretrained(staging)
        paths = filter(Path.is_file, Path(staging).rglob("*"))
        return {path.relative_to(staging).as_posix(): path.read_bytes() for path in paths}


def of_base_model(model: Any, existing: list[str]) -> Files:
    """Copies of the files beside the weights that it was loaded from. Nothing is downloaded.

    ``existing`` are the names in the export's folder, where the user may have saved their own.
    """
    if "transformers" not in sys.modules or any(map(_VOCABULARY.fullmatch, existing)):
        return {}
    config = getattr(model, "config", None)
    base = _folder_of(config)
    files = {
        path.name: path.read_bytes()
        for path in (base.iterdir() if base else ())
        if path.is_file() and (_VOCABULARY.fullmatch(path.name) or _COMPANION.fullmatch(path.name))
    }
    if base is not None and files and _has_more_tokens(config, base):
        files = {}
    if not files and getattr(model, "main_input_name", None) == "input_ids":
        files = _NO_TOKENIZER
    is_own = [
        name for name in existing if name != "tokenizer_config.json" or files is _NO_TOKENIZER
    ]
    return {name: content for name, content in files.items() if name not in is_own}


def _folder_of(config: Any) -> Path | None:
    if not (name := getattr(config, "name_or_path", None)):
        return None
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import try_to_load_from_cache

    try:
        revision = getattr(config, "_commit_hash", None)
        cached = try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:  # a local folder that this machine lacks
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def _has_more_tokens(config: Any, base: Path) -> bool:
    """Then the base model's tokenizer lacks those that were added."""
    path = base / "config.json"
    size = json.loads(path.read_bytes()).get("vocab_size") if path.exists() else None
    return size is not None and getattr(config, "vocab_size", size) > size


def _kind_of(value: Any) -> str | None:
    names = {kind.__name__ for kind in type(value).__mro__}
    return next((kind for kind in _KINDS if kind in names), None)


def _reachable(roots: list[Any]) -> Iterator[Any]:
    """The nearest first."""
    seen: dict[int, Any] = {}
    for _ in range(_MAX_DEPTH):
        new = {id(item): item for item in roots if id(item) not in seen}
        seen |= new
        yield from new.values()
        roots = [part for item in new.values() for part in _parts(item)]


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, type | Tensor | nn.Module | DataLoader) or inspect.ismodule(value):
        return ()
    if isinstance(value, dict | list | tuple):
        items = dict.values(value) if isinstance(value, dict) else value  # no read of a config
        return items if len(items) <= _MAX_ITEMS else ()
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if inspect.isfunction(value):
        return *_named_by(value).values(), value.__defaults__, value.__kwdefaults__
    if _kind_of(value):
        return ()
    methods = [vars(type(value)).get(name) for name in ("__call__", "__getitem__", "__iter__")]
    return *getattr(value, "__dict__", {}).values(), *methods


def _named_by(function: Any) -> Mapping[str, Any]:
    try:
        variables = inspect.getclosurevars(function)
    except ValueError:  # one of its variables is not yet assigned
        return {}
    return {**variables.nonlocals, **variables.globals}
