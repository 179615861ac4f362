"""Declare what the runtime must know about a method of ``Worker`` in order to call it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class CommandTraits(NamedTuple):
    is_collective: bool = True  # all ranks must run it together; otherwise one may run it alone
    carries_state: bool = False  # its tensors are only read, so they may travel without a copy
    replaces_state: bool = False  # it still works after all workers have lost their state
    has_timeout: bool = False  # a rank that lags timeout_s behind has stalled, though it is alive


def command(
    *,
    collective: bool = True,
    carries_state: bool = False,
    replaces_state: bool = False,
    has_timeout: bool = False,
) -> Callable[[F], F]:
    """Give a method its ``CommandTraits``. A method without this decorator is collective."""

    def declare(method: F) -> F:
        vars(method)["traits"] = CommandTraits(
            collective, carries_state, replaces_state, has_timeout
        )
        return method

    return declare


def traits_of(method: Callable[..., Any]) -> CommandTraits:
    return getattr(method, "traits", CommandTraits())
