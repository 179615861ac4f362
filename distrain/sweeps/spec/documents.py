"""Read YAML and JSON in their common encodings, within size limits, and evaluate nothing."""

import codecs
import json
import os
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from distrain.errors import ArgumentError, did_you_mean

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # once aliases are expanded
MAX_DIGITS = 100  # so that any whole number can become a float

_CHARACTERS_PER_VALUE = 100  # a long text counts as many values
_TOO_LONG = f"a whole number has more than {MAX_DIGITS} digits"
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_TOO_MANY = f"it holds more than {MAX_VALUES:,} values, counting what aliases stand for"
# As an indent, or after a key outside quotes and comments. YAML would make it a part of the key.
_NO_BREAK_SPACE = re.compile(r"""^( *|[^#"'\n]*:)\xa0""", re.MULTILINE)
_TAG = "tag:yaml.org,2002:"
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._checked: set[yaml.Node] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Looks for duplicates before ``<<`` is resolved, whose keys may be overridden."""
        if node not in self._checked:
            self._checked.add(node)
            seen = set()
            for key_node, _ in node.value:
                if key_node.tag == _TAG + "bool":  # `on` and `no` are good names
                    key_node.tag = _TAG + "str"
                key = key_node.value
                if isinstance(key, Hashable) and key in seen:
                    raise ValueError(f"line {key_node.start_mark.line + 1}: `{key}` is given twice")
                seen.add(key if isinstance(key, Hashable) else id(key))
        super().flatten_mapping(node)


def _whole_number(loader: _Loader, node: yaml.ScalarNode) -> Any:
    """YAML 1.1 takes 010 for 8 and 1:30 for 90, which no one means."""
    is_text = re.fullmatch(r"[-+]?0[\d_]+|.*:.*", node.value)
    if not is_text and len(node.value.lstrip("+-")) > MAX_DIGITS:
        raise ValueError(f"line {node.start_mark.line + 1}: {_TOO_LONG}")
    return node.value if is_text else loader.construct_yaml_int(node)


def _whole_number_in_json(text: str) -> int:
    if len(text.lstrip("-")) > MAX_DIGITS:
        raise ValueError(_TOO_LONG)
    return int(text)


# YAML 1.1 wants a dot and a signed exponent, and so takes 1e-4 for text.
_Loader.add_implicit_resolver(
    _TAG + "float",
    re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)[eE][-+]?\d+|\.\d+)$"),
    list("-+.0123456789"),
)
_Loader.add_constructor(_TAG + "int", _whole_number)
_Loader.add_constructor(_TAG + "timestamp", _SafeLoader.construct_yaml_str)


def read(path: Path) -> Any:
    if "\0" in str(path):
        raise ArgumentError(f"{str(path)!r} cannot be a file's name, since it holds a NUL.")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise missing_file(path) from None
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MB")
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
        return _from_json(text) if path.suffix.lower() == ".json" else _from_yaml(text)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ArgumentError(f"Cannot read {path}: line {line} is not UTF-8 text.") from None
    except ValueError as error:
        raise ArgumentError(f"Cannot read {path}: {error}.") from None


def parse_value(text: str) -> Any:
    """A value from the command line. Outside of brackets and quotes, `a: b` and `#1` are text."""
    if not text.lstrip().startswith(("[", "{", '"', "'")) and not re.fullmatch(r"[-+.\w~]+", text):
        return text
    try:
        value = _from_yaml(text)
    except ValueError as error:
        raise ArgumentError(f"Cannot read `{text:.60}`: {error}.") from None
    return text if text.startswith("-") and not isinstance(value, int | float) else value


def size_of(value: Any) -> int:
    """How many values it holds, with what aliases stand for."""
    if isinstance(value, dict | list | tuple):
        return 1 + sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return 1 + (len(value) // _CHARACTERS_PER_VALUE if isinstance(value, str) else 0)


def missing_file(path: Path) -> ArgumentError:
    names = [entry.name for entry in path.parent.iterdir()] if os.path.isdir(path.parent) else []
    return ArgumentError(f"{path} does not exist.{did_you_mean(path.name, names)}")


def _from_yaml(text: str) -> Any:
    if found := _NO_BREAK_SPACE.search(text):
        line = text.count("\n", 0, found.end()) + 1
        raise ValueError(f"line {line} has a no-break space, as web pages do. Type a plain one")
    try:
        _check_events(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = (error.problem_mark.line if error.problem_mark else 0) + 1
        culprit = "".join(text.splitlines()[line - 1 : line])
        hint = ""
        if "nesting" in str(error.problem):  # some versions of libyaml notice first
            raise ValueError(_TOO_DEEP) from None
        if "*batch_size" in culprit:
            hint = '. Put "*batch_size" in quotes'
        elif culprit.startswith("```"):
            hint = ". Take out the Markdown code fence"
        elif "\t" in culprit:
            hint = ". YAML is indented with spaces, not tabs"
        raise ValueError(f"line {line}: {error.problem}{hint}") from None
    except (
        yaml.YAMLError,
        LookupError,
        AttributeError,
        OverflowError,
    ) as error:  # as of `!!bool x`
        raise ValueError(" ".join(str(error).split())) from None


def _check_events(text: str) -> None:
    """Enforce the limits on depth and size before any value is built."""
    anchors: dict[str, tuple[int, int]] = {}  # how many values, and how many levels
    open_ones: list[list[Any]] = []  # anchor, the count at its start, the deepest level inside
    count = 0
    for event in yaml.parse(text, _Loader):
        depth = len(open_ones)
        if isinstance(event, yaml.CollectionStartEvent):
            open_ones.append([event.anchor, count, depth + 1])
            count, depth = count + 1, depth + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start, depth = open_ones.pop()
            anchors[anchor] = count - start, depth - len(open_ones)
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in open_ones):
                raise ValueError(f"the alias *{event.anchor} lies inside what it stands for")
            size, levels = anchors.get(str(event.anchor), (1, 0))
            count, depth = count + size, depth + levels
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // _CHARACTERS_PER_VALUE
            anchors[str(event.anchor)], count = (size, 0), count + size
        if open_ones:
            open_ones[-1][2] = max(open_ones[-1][2], depth)
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise ValueError(_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY)


def _from_json(text: str) -> Any:
    try:
        document = json.loads(
            text, object_pairs_hook=_without_duplicates, parse_int=_whole_number_in_json
        )
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: {error.msg}") from None
    level, count = [document], 0
    for _ in range(MAX_DEPTH + 1):
        containers = [value for value in level if isinstance(value, dict | list)]
        if (count := count + len(level)) > MAX_VALUES:
            raise ValueError(_TOO_MANY)
        if not containers:
            return document
        level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
    raise ValueError(_TOO_DEEP)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"`{key}` is given twice")
        mapping[key] = value
    return mapping
