"""Decide how a group goes on after a failure. The functions here are pure."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from distrain.session.recovery import WorkerStatus

T = TypeVar("T")


class Action(Enum):
    REJOIN = auto()  # the same workers, all at the same step, form a new process group
    CATCH_UP = auto()  # the same, but some first take the source's state
    REPLACE = auto()  # a group with new workers, or fewer, starts from the source's state
    LOAD_CHECKPOINT = auto()  # no worker is left, or none has a copy of what was lost


class RecoveryPlan(NamedTuple):
    action: Action
    source: int = 0  # the lowest rank among those that have come furthest


def plan_recovery(statuses: Mapping[int, WorkerStatus], world_size: int) -> RecoveryPlan:
    """``statuses`` has an entry for each rank that still answers."""
    if not statuses:
        return RecoveryPlan(Action.LOAD_CHECKPOINT)
    source = max(statuses, key=lambda rank: (statuses[rank].progress, -rank))
    is_any_behind = any(
        status.progress != statuses[source].progress for status in statuses.values()
    )
    is_any_lost = len(statuses) < world_size
    if (is_any_lost or is_any_behind) and statuses[source].sole_optimizers:
        return RecoveryPlan(Action.LOAD_CHECKPOINT, source)
    if (is_any_lost or is_any_behind) and statuses[source].shard is not None:
        return _plan_for_shards(statuses, source)
    if is_any_lost:
        return RecoveryPlan(Action.REPLACE, source)
    return RecoveryPlan(Action.CATCH_UP if is_any_behind else Action.REJOIN, source)


def missing_shards(holders: Iterable[int], num_shards: int) -> list[int]:
    return sorted(set(range(num_shards)) - {rank % num_shards for rank in holders})


def shard_holders(statuses: Mapping[int, WorkerStatus], source: int) -> set[int]:
    """The ranks whose shards go with the source's state.

    One that is in doubt is at most one update behind, and has the gradients for it. If the source
    goes back to the state before the call, all have theirs.
    """
    shards = {rank: status.shard for rank, status in statuses.items() if status.shard}
    if not shards or shards[source].can_go_back:
        return set(shards)
    newest = shards[source].version
    return {rank for rank, own in shards.items() if own.version == newest or own.is_in_doubt}


def _plan_for_shards(statuses: Mapping[int, WorkerStatus], source: int) -> RecoveryPlan:
    shards = {rank: status.shard for rank, status in statuses.items() if status.shard}
    source = min((rank for rank, own in shards.items() if own.can_go_back), default=source)
    is_lost = missing_shards(shard_holders(statuses, source), shards[source].num_shards)
    return RecoveryPlan(Action.LOAD_CHECKPOINT if is_lost else Action.REPLACE, source)


def assign_ranks(members: Sequence[T | None], spares: Sequence[T], max_workers: int) -> list[T]:
    """The next group. Survivors keep their ranks, as far as there are spares for the gaps."""
    remaining = iter(spares)
    filled = [next(remaining, None) if member is None else member for member in members]
    return [member for member in (*filled, *remaining) if member is not None][:max_workers]
