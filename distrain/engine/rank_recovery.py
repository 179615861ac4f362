"""One rank's part in a recovery: what it reports, what it keeps, and how it goes on."""

import contextlib
import gc

from distrain.checkpoint.format import State
from distrain.config import Config, changed_keys, same
from distrain.engine.accumulation import rewind_if_incomplete
from distrain.engine.live_session import LiveSession
from distrain.engine.loaders import Loaders, create_loaders, create_own_loaders
from distrain.engine.preload import preload_optimizers
from distrain.engine.recovery_state import (
    OwnState,
    RankProgress,
    RecoveryState,
    ShardStatus,
    WorkerStatus,
    restore_with,
)
from distrain.engine.shard_recovery import OwnShards, restore_shards
from distrain.engine.snapshot import host_view, snapshot
from distrain.engine.state import restore


class RankRecovery:
    """Owns what a rank keeps during a recovery, so that a second failure does not lose it."""

    def __init__(self, live: LiveSession) -> None:
        self.context, self._live = live.context, live
        self._own_state: OwnState | None = None
        self._own_shards: OwnShards | None = None
        self._preloaded: tuple[Config, Loaders] | None = None

    def status(self) -> WorkerStatus:
        loop = self._live.session.loop
        shard = ShardStatus(
            self.context.settings.num_shards,
            loop.weights_version,
            loop.optimizer_step.in_doubt is not None,
            loop.failed_mid_update and self._live.state_before_call is not None,
        )
        return WorkerStatus(
            self._rank_progress(),
            self.context.step_log.records(self.context.comm.rank),
            self._live.session.common_result(),
            tuple(self._live.session.rank_differences.optimizers),
            shard if self._live.is_sharded else None,
        )

    def state(self) -> RecoveryState:
        """Everything that a new process group needs in order to continue."""
        session = self._live.session
        state, progress = self._live.state_before_call, None
        if state is None or not session.loop.failed_mid_update:
            state, progress = self._live.capture(), self._rank_progress()
        if not self._live.is_sharded:
            return RecoveryState(session.config, host_view(state), session.loaders.info, progress)
        state = host_view(OwnShards.of(state).outline)
        version = session.loop.weights_version
        return RecoveryState(session.config, state, session.loaders.info, progress, version)

    def warm_up(self, config: Config, seed: int) -> None:
        """Do a new worker's slowest start-up work in advance: imports and ``data_creator``."""
        preload_optimizers()
        # A creator that needs the process group fails here, and runs again after joining.
        with contextlib.suppress(Exception):
            if self.context.settings.add_dist_sampler and not self.context.settings.is_registered:
                self._preloaded = (config, create_own_loaders(self.context, config, seed))

    def restore(self, recovery_state: RecoveryState) -> None:
        """Continue from another rank's state, after workers were replaced, added or removed."""
        config, state = recovery_state.config, rewind_if_incomplete(recovery_state.state)
        loaders, kept = self._loaders_for(recovery_state), None
        if (old := self._live.current) is not None:
            if self._is_level(recovery_state.progress, state) and same(old.config, config):
                # A new worker runs model_creator and setup, and would wait in their collectives.
                fits = old.models.fit(set(), state["seed"], self.context.comm)
                if fits and not old.models.ran_collectives:
                    kept = old.models
                self._own_state = OwnState.of(old, keeps_weights=kept is not None)
            elif recovery_state.progress is None and (before := self._live.state_before_call):
                self._own_state = OwnState(before["operator"], before["operator_gpus"])
            if kept is None:  # the driver holds the state, so nothing is lost with this session
                old.close()
                old, self._live.current, self._preloaded = None, None, (config, loaders)
                gc.collect()  # the hooks of an operator make cycles
        with self._live.replacing(config, state["seed"], loaders, kept, is_recovery=True) as new:
            restore_with(self._own_state, new, state)
        self._live.origin, self._preloaded, self._own_state = state["origin"], None, None

    def restore_shards(self, recovery_state: RecoveryState, holders: set[int]) -> None:
        """Continue from the leader's outline. Ranks that are no ``holders`` ask their twins."""
        config, seed = recovery_state.config, recovery_state.state["seed"]
        comm, loaders, kept = self.context.comm, self._loaders_for(recovery_state), None
        if comm.rank not in holders:
            self._own_shards = None
        elif self._own_shards is None:  # and otherwise this is a second attempt
            self._own_shards = self._shards_for(recovery_state)
        if (old := self._live.current) is not None:
            fits = same(old.config, config) and old.models.fit(set(), seed, comm)
            if fits and not old.models.ran_collectives:
                kept = old.models
            else:
                self._own_shards = self._own_shards and self._own_shards.copied()
                old.close()
                old, self._live.current, self._preloaded = None, None, (config, loaders)
                gc.collect()
        with self._live.replacing(config, seed, loaders, kept, is_recovery=True) as session:
            restore_shards(session, recovery_state.state, self._own_shards, holders)
        self._live.origin = snapshot(recovery_state.state["origin"])
        self._preloaded = self._own_shards = None

    def reconnect(self, state: State | None, progress: RankProgress) -> None:
        """Resume in a new group, from the state of the leading rank if one got ahead."""
        live = self._live
        if not self.context.settings.wrap_ddp:
            # The operator's own DDP wrapper belongs to the old group, so setup must run again.
            own = (
                OwnState.of(live.session) if not state or self._is_level(progress, state) else None
            )
            state = rewind_if_incomplete(state) if state else live.state_to_carry(None)
            with live.replacing(live.session.config, state["seed"], live.session.loaders) as new:
                restore_with(own, new, state)
            return
        if state is not None and self._is_level(progress, state):
            own = OwnState.of(live.session, keeps_weights=True)
            restore_with(own, live.session, rewind_if_incomplete(state))
        elif state is not None:
            live.session.drop_optimizer_state()
            restore(live.session, rewind_if_incomplete(state))
        live.session.loop.reconnect(live.session.extras)

    def forget_shards(self) -> None:
        self._own_shards = None

    def _shards_for(self, recovery_state: RecoveryState) -> OwnShards:
        loop = self._live.session.loop
        if recovery_state.progress is None:
            assert self._live.state_before_call is not None
            return OwnShards.of(self._live.state_before_call, is_level=True)
        is_level = self._is_level(recovery_state.progress, recovery_state.state)
        if loop.optimizer_step.in_doubt and loop.weights_version != recovery_state.weights_version:
            loop.finish_doubtful_update()
        return OwnShards.of(self._live.capture(), is_level)

    def _rank_progress(self) -> RankProgress:
        loop = self._live.session.loop
        return loop.position.global_step, loop.position.epoch, loop.num_uncommitted_updates

    def _is_level(self, progress: RankProgress | None, state: State) -> bool:
        """Whether this rank has what the leader has, so that it can keep its own tensors."""
        return progress == self._rank_progress() and same(state["origin"], self._live.origin)

    def _loaders_for(self, recovery_state: RecoveryState) -> Loaders:
        config, seed = recovery_state.config, recovery_state.state["seed"]
        # These belong to a rank, which may have changed.
        if recovery_state.loader_info.is_presplit or self.context.settings.is_registered:
            return create_loaders(self.context, config, seed)
        old = self._live.current
        known = self._preloaded if old is None else (old.config, old.loaders)
        if known is not None and known[1].are_valid_for(changed_keys(known[0], config), seed):
            return known[1].with_info(recovery_state.loader_info)
        return create_own_loaders(self.context, config, seed).with_info(recovery_state.loader_info)
