"""Go on after a failure under FSDP: the leader gives the outline, and twins give lost shards."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from distrain.checkpoint.format import State
from distrain.distributed.shards import rows_of, sharded_like
from distrain.engine import outline
from distrain.engine.accumulation import rewind_if_incomplete
from distrain.engine.resharding import first_shard
from distrain.engine.session import TrainingSession
from distrain.engine.snapshot import device_view, snapshot
from distrain.engine.state import restore


class OwnShards(NamedTuple):
    """What a survivor keeps until the whole new group has its state."""

    outline: State
    rows: dict[outline.Path, Tensor]
    is_level: bool  # with the leader, so that what it holds for itself is of the same step

    @classmethod
    def of(cls, state: State, is_level: bool = False) -> "OwnShards":
        """Accumulated gradients are given up, since the ranks may be a batch apart."""
        if (accumulation := state["accumulation"]) is not None:
            state = state | {"accumulation": accumulation | {"workers": [None]}}
        own = outline.split(device_view(rewind_if_incomplete(state)))
        return cls(snapshot(own.outline), own.rows, is_level)

    def copied(self) -> "OwnShards":
        """On the host, for a survivor whose creator runs again."""
        return self._replace(rows=snapshot(self.rows))


def restore_shards(
    session: TrainingSession, leaders: State, own: OwnShards | None, holders: set[int]
) -> None:
    """Collective. ``own`` is None on the ranks that are no ``holders``."""
    comm, like = session.context.comm, first_shard(session)
    twins = [rank in holders for rank in session.loop.strategy.replica_ranks]

    @cache
    def shard(gap: outline.Gap) -> Tensor:
        rows = None if own is None else own.rows[gap.path]
        if not all(twins):
            is_source = twins.index(True) == comm.twins.rank
            size = len(rows_of(like, gap.shape))
            sent = torch.empty(size, *gap.shape[1:], dtype=gap.dtype, device="cpu")
            sent = rows.cpu() if rows is not None and is_source else sent
            comm.twins.broadcast(sent, source=twins.index(True))
            rows = sent if rows is None else rows
        assert rows is not None
        return sharded_like(like, rows, gap.shape)

    state = outline.fill(snapshot(leaders), shard)
    if own is not None and own.is_level:
        keys = ("operator", "operator_gpus", "by_rank")
        state |= outline.fill({key: own.outline[key] for key in keys}, shard)
    restore(session, state, device_view)
