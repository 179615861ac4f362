"""Walk nested containers, such as a batch, a state dict or a config."""

import copy
import dataclasses
import functools
from abc import ABC
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection, is_dataclass_instance

TypeTest = Callable[[type], bool]

_TARGET_COLUMNS = ("target", "label", "labels", "y")


class Columns(dict[str, Any]):
    """A batch of a Ray Dataset, by column name."""

    @property
    def num_rows(self) -> int:
        return len(next(iter(self.values())))

    @property
    def target_name(self) -> str:
        return target_in(self) or list(self)[-1]

    def as_inputs_and_target(self) -> list[Any]:
        target = self.target_name
        return [*(value for name, value in self.items() if name != target), self[target]]


def target_in(batch: Mapping[str, Any]) -> str | None:
    return next((name for name in _TARGET_COLUMNS if name in batch), None)


def is_container(kind: type) -> bool:
    """Mappings, lists, tuples and dataclasses, except a sequence that moves itself with ``to``."""
    if issubclass(kind, list | tuple):
        return not hasattr(kind, "to")  # PackedSequence keeps one of its tensors on the CPU
    return issubclass(kind, Mapping) or dataclasses.is_dataclass(kind)


def is_dict_or_list(kind: type) -> bool:
    return kind is dict or kind is list


def map_leaves(function: Callable[[Any], Any], value: Any, opens: TypeTest = is_container) -> Any:
    """Copy the containers in ``value``, keeping their types, and apply ``function`` to the rest.

    ``opens`` says which types are containers. Its answers are cached, so it must not be a lambda.
    """
    return apply_to_collection(value, _stop_at(opens), _visit, function, opens)


def leaves(value: Any) -> Iterator[Any]:
    """The leaves in order. Unlike ``map_leaves`` it copies nothing, and can stop early."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass_instance(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


@functools.cache
def _stop_at(opens: TypeTest) -> type:
    """The type of what the library hands to ``_visit``: leaves, and what it cannot rebuild."""

    class Stop(ABC):  # noqa: B024
        @classmethod
        def __subclasshook__(cls, kind: type) -> bool:
            has_attributes = issubclass(kind, MutableMapping) or dataclasses.is_dataclass(kind)
            return not opens(kind) or (has_attributes and kind is not dict)

    return Stop


def _visit(value: Any, function: Callable[[Any], Any], opens: TypeTest) -> Any:
    if not opens(type(value)):
        return function(value)
    # The library would call the constructor, which loses a state dict's `_metadata` and a
    # BatchEncoding's word offsets. It also refuses frozen dataclasses.
    result = copy.copy(value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            result[key] = map_leaves(function, item, opens)
    else:
        for field in dataclasses.fields(value):
            item = map_leaves(function, getattr(value, field.name), opens)
            object.__setattr__(result, field.name, item)
    return result
