"""Stop a sweep that searches a key which nothing reads."""

from collections.abc import Iterable
from typing import Any

from distrain.errors import ArgumentError
from distrain.sweeps.store.history import SweepHistory
from distrain.tuning.searched_keys import may_be_switch


def check(history: SweepHistory, trial: int, unread: Iterable[str], is_settled: bool) -> None:
    """Call it with a result that is not yet recorded. ``is_settled``: the trial reads no more.

    `momentum` may be read only if `optimizer` is "sgd". So each choice must have been tried.
    """
    idle = set(unread) if history.unread is None else history.unread & set(unread)
    if not (idle and (is_settled or any(t.status == "finished" for t in history.trials))):
        return
    tried = [t for t in history.trials if t.index == trial or t.epochs]
    for name in history.trials[trial].values.keys() - idle:
        offered = {_choice(t.values[name]) for t in history.trials}
        may_get_more = history.num_unsuggested and offered != {None}
        if may_get_more or offered - {_choice(t.values[name]) for t in tried}:
            return
    names = ", ".join(f"`{name}`" for name in sorted(idle))
    if any(name in history.repeats[0] or f"config.{name}" in history.repeats[0] for name in idle):
        raise ArgumentError(
            f"repeat: no creator, operator or after_epoch reads {names}, so each repeat would be "
            "the same run. Read it in data_creator, or take it out."
        )
    raise ArgumentError(
        f"space: no creator, operator or after_epoch reads {names}, so searching it has no "
        "effect. Read it in a creator, or take it out of the space."
    )


def _choice(value: Any) -> str | None:
    return repr(value) if may_be_switch(value) else None
