"""A worker's current session, and how a new one takes its place on all ranks or on none."""

import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from distrain.checkpoint.format import State
from distrain.config import Config, Key, changed_keys, merge, to_storable
from distrain.context import WorkerContext
from distrain.engine.builder import refresh_configs
from distrain.engine.digest import config_digests
from distrain.engine.effects import KeyEffects
from distrain.engine.loaders import Loaders, as_seen_by_data, create_loaders
from distrain.engine.origin import Origin, keys_that_differ
from distrain.engine.prediction import Prediction
from distrain.engine.reconfigure import Reconfiguration
from distrain.engine.reuse import BuiltModels
from distrain.engine.session import TrainingSession
from distrain.engine.snapshot import device_view, host_view, snapshot
from distrain.engine.state import capture


class LiveSession:
    """Owns one rank's ``TrainingSession``, and replaces it when the config or group changes."""

    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self.current: TrainingSession | None = None
        self.origin: Origin = {}
        self.effects = KeyEffects()
        self.state_before_call: State | None = None  # for steps that cannot be rolled back
        self.prediction: Prediction | None = None  # one that is under way
        self._has_old_shards = False

    @property
    def session(self) -> TrainingSession:
        assert self.current is not None, "start comes first"
        return self.current

    @property
    def is_sharded(self) -> bool:
        return self.context.settings.num_shards > 1

    def capture(self) -> State:
        return capture(self.session, self.origin)

    def free_old_shards(self) -> None:
        """Those of a model that has been replaced. FSDP's hooks keep it in a cycle."""
        if self._has_old_shards:
            self._has_old_shards = False
            gc.collect()

    def loaders_for(self, config: Config, seed: int, changed: set[Key]) -> Loaders:
        """The live ones, if all ranks have some that are still valid. Collective."""
        is_valid = self.current is not None and self.current.loaders.are_valid_for(changed, seed)
        if all(self.context.comm.all_gather_object(is_valid)):
            return self.session.loaders
        return create_loaders(self.context, config, seed)

    def change_config(self, config: Config, stale: set[Key], given: State | None = None) -> None:
        """Go on under ``config``, from the live state or a given one. Collective.

        ``stale`` has the keys in which the live session's config differs.
        """
        old, comm, digests = self.session, self.context.comm, config_digests(config)
        origin, seed = (given["origin"], given["seed"]) if given else (self.origin, old.loop.seed)
        rewritten = {key for key, value in old.config_digests.items() if digests.get(key) != value}
        differing = set().union(*comm.all_gather_object(stale | rewritten))
        state = given
        if old.loaders.registration and not old.models.are_new:  # setup may initialise them again
            state = given or self.state_to_carry(None)
        loaders = self.loaders_for(config, seed, differing)
        differing |= changed_keys(old.loaders.written, loaders.written)
        changed = keys_that_differ(origin, config, digests) | (set() if given else stale)
        changed |= changed_keys(origin["written"], to_storable(loaders.written))
        fits = old.models.fit(differing | changed, seed, comm)
        kept = old.models if all(comm.all_gather_object(fits)) else None
        state = state or self.state_to_carry(kept)
        before, after = merge(old.config, old.loaders.written), merge(config, loaders.written)
        with self.replacing(config, seed, loaders, kept) as session:
            change = Reconfiguration(session, state, changed, after if given else before, not kept)
            self.effects.judge(session, origin["config"], changed, change.sets)
            change.apply(snapshot if given else device_view)
            if given is None:
                self.effects.refuse_unread(session, stale)
        self.origin, self.state_before_call = change.origin, None
        if kept is not None:
            refresh_configs(kept, before, after)

    def state_to_carry(self, kept: BuiltModels | None) -> State:
        """The live state for the next session, with no more copied than must be."""
        live = self.capture()
        state: State = device_view(live) if kept else host_view(live)
        if not (kept or self.session.models.are_new):  # the creator may initialise them again
            state["models"] = snapshot(state["models"])
        return state

    @contextmanager
    def replacing(
        self,
        config: Config,
        seed: int,
        loaders: Loaders,
        kept: BuiltModels | None = None,
        is_recovery: bool = False,
    ) -> Iterator[TrainingSession]:
        """Build a new session. It replaces the old one once all ranks have finished the block.

        The new one takes over the ``kept`` models, or else the old one waits on the host.
        """
        old, session = self.current, None
        self.free_old_shards()
        if loaders.registration is not None and loaders.registration.is_used:
            loaders = create_loaders(self.context, config, seed)
        with old.set_aside(lends_models=kept is not None) if old else nullcontext():
            try:
                session = TrainingSession(self.context, config, seed, loaders, kept, is_recovery)
                yield session
                self.context.comm.barrier()
            except BaseException as error:
                if session is not None:
                    session.abandon(has_borrowed_models=kept is not None)
                traceback.clear_frames(error.__traceback__)  # which may hold a half-built model
                raise
        if old is not None:
            old.close()
            self._has_old_shards = self.is_sharded and kept is None
        self.prediction = None
        loaders.tracker.refresh(merge(as_seen_by_data(self.context, config), loaders.written))
        self.current = session
