"""One rank's part in a recovery: what it reports, what it keeps, and how it goes on.

The driver holds the state of the most advanced survivor. Shards stay out of that: survivors keep
theirs, and send them to the new workers that need the same.
"""

import contextlib
import copy
import gc
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from distrain.checkpoint import outline
from distrain.checkpoint.format import State
from distrain.checkpoint.snapshot import device_view, host_view, snapshot
from distrain.config import Config, changed_keys, same
from distrain.metrics.reduction import Result
from distrain.metrics.step_log import Records
from distrain.parallel.strategy import ShardStatus
from distrain.session.live import LiveSession
from distrain.session.loaders import LoaderInfo, Loaders, create_loaders, create_own_loaders
from distrain.session.preload import preload_optimizers
from distrain.session.session import Session
from distrain.state.part import Scope
from distrain.state.weights import parameters_by_name

# Step, epoch, and updates in a step that is not committed, or less than 0 after half an update.
# The greatest is the most advanced.
RankProgress = tuple[int, int, int]


class WorkerStatus(NamedTuple):
    """How far one rank got before a failure, and the metrics that it holds of the failed call."""

    progress: RankProgress
    records: Records
    common_result: Result
    sole_optimizers: tuple[str, ...] = ()  # the classes of those whose state no other rank has
    shard: ShardStatus | None = None


@dataclass(frozen=True)
class RecoveryState:
    config: Config
    state: State
    loader_info: LoaderInfo
    progress: RankProgress | None  # None if the last step was half applied, so the state is older
    has_gaps: bool  # for shards


@dataclass(frozen=True)
class _Kept:
    """What a survivor keeps. It never reads those pages of the driver's state, which is mapped."""

    entries: State  # none, unless it is at the same step
    rows: dict[outline.Path, Tensor]  # of its shards
    parameters: list[dict[str, Tensor]]  # of each model, if the next session has the same ones

    @classmethod
    def of(cls, session: Session, state: State, is_at_same_step: bool) -> "_Kept":
        part = outline.split(device_view(state))
        if not is_at_same_step:
            return cls({}, part.rows, [])
        keys = session.state.entries((Scope.BY_RANK, Scope.SHARDED)).keys() - {"models"}
        entries = {key: part.outline[key] for key in keys}
        entries["operator"] = snapshot(entries["operator"])  # a setup may reset it in place
        return cls(entries, part.rows, [])

    def with_parameters(self, session: Session) -> "_Kept":
        """Not the buffers, since the failure may have come before their broadcast."""
        models = session.components.models if self.entries else []
        return replace(self, parameters=list(map(parameters_by_name, models)))

    def on_the_host(self) -> "_Kept":
        """For a survivor whose creators run again."""
        return _Kept(host_view(self.entries), snapshot(self.rows), [])


class Recovery:
    """Owns what a rank keeps during a recovery, so that a second failure does not lose it."""

    def __init__(self, live: LiveSession) -> None:
        self.context, self._live = live.context, live
        self._kept: _Kept | None = None
        self._preloaded: tuple[Config, Loaders] | None = None

    def status(self) -> WorkerStatus:
        session, progress = self._live.session, self._progress()
        return WorkerStatus(
            progress,
            self.context.step_log.records(self.context.comm.rank),
            session.common_result(),
            tuple(session.rank_differences.optimizers),
            session.step.strategy.shard_status(progress[::2], self._must_go_back()),
        )

    def state(self) -> RecoveryState:
        """Everything that a new process group needs in order to continue."""
        session, goes_back = self._live.session, self._must_go_back()
        session.variables.undo_unfinished_step()
        part = outline.split(self._live.state_before_call if goes_back else self._live.capture())
        progress = None if goes_back else self._progress()
        state = host_view(part.outline)
        return RecoveryState(session.config, state, session.loaders.info, progress, bool(part.rows))

    def warm_up(self, config: Config, seed: int) -> None:
        """Do a new worker's slowest start-up work in advance: imports and ``data_creator``."""
        preload_optimizers()
        # A creator that needs the process group fails here, and runs again after joining.
        with contextlib.suppress(Exception):
            if self.context.settings.add_dist_sampler and not self.context.settings.is_registered:
                self._preloaded = (config, create_own_loaders(self.context, config, seed))

    def resume(self, given: RecoveryState, holders: set[int]) -> None:
        """Continue after workers were replaced, added or removed. ``holders`` have good shards."""
        config, seed, comm = given.config, given.state["seed"], self.context.comm
        loaders, models = self._loaders_for(given), None
        if given.has_gaps and comm.rank not in holders:
            self._kept = None
        elif self._kept is None and self._live.current is not None:  # or this is a second attempt
            self._kept = self._to_keep(given)
        if (old := self._live.current) is not None:
            # A new worker runs model_creator and setup, and would wait in their collectives.
            may_stay = same(old.config, config) and not old.models.ran_collectives
            if may_stay and old.models.can_be_kept(set(), seed, comm):
                models = old.models
                old.drop_optimizer_state()  # what is needed of it has been kept
                if self._kept is not None and given.progress is not None:
                    self._kept = self._kept.with_parameters(old)
            else:  # the driver holds the state, so nothing is lost with this session
                self._kept = self._kept and self._kept.on_the_host()
                old.close()
                old, self._live.current, self._preloaded = None, None, (config, loaders)
                gc.collect()  # the hooks of an operator make cycles
        with self._live.replacing(config, seed, loaders, models, is_recovery=True) as session:
            _load(session, given.state, self._kept, holders if given.has_gaps else None)
        self._preloaded = self._kept = None

    def reconnect(self, state: State | None, progress: RankProgress) -> None:
        """Resume in a new group, from the state of the most advanced rank if one got ahead."""
        live, session = self._live, self._live.session
        kept = None
        if state is not None and self._is_at_same_step(progress, state):
            kept = _Kept.of(session, live.capture(), is_at_same_step=True)
        if not self.context.settings.wrap_ddp:
            # The operator's own DDP wrapper belongs to the old group, so setup must run again.
            state, kept = state or snapshot(live.capture()), kept and kept.on_the_host()
            with live.replacing(session.config, state["seed"], session.loaders) as new:
                _load(new, state, kept)
            return
        if state is not None:
            if kept is None:
                session.drop_optimizer_state()
            _load(session, state, kept and kept.with_parameters(session))
        session.step.updater.is_half_applied = progress[2] < 0  # as the source is
        session.reconnect()

    def forget(self) -> None:
        """A recovery has been given up."""
        self._kept = None
        if self._live.current is not None:  # whose state is about to be replaced
            self._live.current.step.updater.is_half_applied = False

    def _to_keep(self, given: RecoveryState) -> _Kept:
        live, session = self._live, self._live.session
        session.variables.undo_unfinished_step()
        if given.progress is None and live.state_before_call is not None:
            return _Kept.of(session, live.state_before_call, is_at_same_step=True)
        is_at_same_step = self._is_at_same_step(given.progress, given.state)
        if given.progress is not None and given.progress[::2] != self._progress()[::2]:
            session.step.updater.finish_doubtful_update()
        return _Kept.of(session, live.capture(), is_at_same_step)

    def _must_go_back(self) -> bool:
        live = self._live
        return live.session.loop.failed_mid_update and live.state_before_call is not None

    def _progress(self) -> RankProgress:
        step = self._live.session.step
        num_updates = step.batch.num_updates
        if step.updater.is_half_applied:
            # It stopped inside an optimizer's step, at a point that no other rank need share.
            num_updates = -1 - self.context.comm.rank
        return step.position.global_step, step.position.epoch, num_updates

    def _is_at_same_step(self, progress: RankProgress | None, state: State) -> bool:
        return progress == self._progress() and same(state["origin"], self._live.session.origin)

    def _loaders_for(self, given: RecoveryState) -> Loaders:
        config, seed = given.config, given.state["seed"]
        # These belong to a rank, which may have changed.
        if given.loader_info.is_presplit or self.context.settings.is_registered:
            return create_loaders(self.context, config, seed)
        old = self._live.current
        known = self._preloaded if old is None else (old.config, old.loaders)
        if known is not None and known[1].are_valid_for(changed_keys(known[0], config), seed):
            return known[1].with_info(given.loader_info)
        return create_own_loaders(self.context, config, seed).with_info(given.loader_info)


def _load(
    session: Session, state: State, kept: _Kept | None, holders: set[int] | None = None
) -> None:
    """Load another rank's state, except for what is kept. With ``holders`` it has gaps."""
    own = kept.entries if kept else {}
    if holders is not None:
        rows = kept.rows if kept else None
        state, own = session.step.strategy.restore_from_peers([state, own], rows, holders)
    state = state | own | {"models": list(map(copy.copy, state["models"]))}
    size = session.context.comm.size  # its rank may have changed
    mine = {name: next(filter(None, each), None) for name, each in own.get("by_rank", {}).items()}
    state["by_rank"] = state["by_rank"] | {name: [entry] * size for name, entry in mine.items()}
    for weights, parameters in zip(state["models"], kept.parameters if kept else (), strict=False):
        weights.update(parameters)
    session.state.load_state_dict(state, device_view if own or holders is not None else snapshot)
