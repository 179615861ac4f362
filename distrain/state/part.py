"""What a stateful part of a session must offer, so that all that saves or loads finds it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from distrain.checkpoint.format import State
from distrain.errors import CheckpointError
from distrain.parallel.resharding import Take


class Scope(Enum):
    REPLICATED = auto()  # small, and the same on all ranks
    BY_RANK = auto()  # each rank may have its own
    SHARDED = auto()  # it goes with the parameters, and is sharded if they are


class StatePart(ABC):
    """Owns some keys of the state. docs/formats.md lists them all."""

    name: str  # for messages
    scope: Scope

    @abstractmethod
    def state_dict(self) -> State:
        """Its keys, with the live tensors in them."""

    @abstractmethod
    def load_state_dict(self, state: State, take: Take) -> None:
        """``state`` is the whole one, and is not modified. What is kept goes through ``take``."""


@dataclass
class Entry(StatePart):
    """A part with one key."""

    name: str
    key: str
    get: Callable[[], Any]
    load: Callable[[Any, Take], object]
    scope: Scope = Scope.REPLICATED

    def state_dict(self) -> State:
        return {self.key: self.get()}

    def load_state_dict(self, state: State, take: Take) -> None:
        with fitting(self.name):
            self.load(state.get(self.key), take)


@contextmanager
def fitting(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"The saved {name} does not fit this trainer's: {error}") from error
