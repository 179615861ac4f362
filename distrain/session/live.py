"""A worker's current session, and how a new one takes its place on all ranks or on none."""

import gc
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from torch import Tensor, nn

from distrain.checkpoint import ranks
from distrain.checkpoint.format import RANK_STATES, State
from distrain.checkpoint.migration import migrated
from distrain.checkpoint.raysgd import completed, is_from_raysgd
from distrain.checkpoint.snapshot import device_view, host_view, snapshot
from distrain.config import Config, Key, changed_keys, dotted, merge
from distrain.context import WorkerContext
from distrain.data.reader import Position
from distrain.distributed.shards import local
from distrain.session.build import refresh_configs
from distrain.session.data_summary import summary_of
from distrain.session.effects import KeyEffects
from distrain.session.frozen import with_frozen
from distrain.session.loaders import Loaders, as_seen_by_data, create_loaders
from distrain.session.origin import (
    keys_changed_since,
    keys_that_differ,
    origin_of,
    settings_that_differ,
)
from distrain.session.patch import SettingsPatch
from distrain.session.prediction import Prediction
from distrain.session.resume import check_resumable
from distrain.session.reuse import BuiltModels
from distrain.session.session import Session
from distrain.state.digest import config_digests

Check = Callable[[Session], None]  # may refuse the session that is about to load a state


class LiveSession:
    """Owns one rank's ``Session``. Its methods that build, load or patch are collective."""

    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self.current: Session | None = None
        self.effects = KeyEffects()
        self.state_before_call: State | None = None  # for steps that cannot be rolled back
        self.prediction: Prediction | None = None  # one that is under way
        self._initial_weights: list[tuple[weakref.ref[Tensor], Tensor]] = []
        self._has_garbage = False

    @property
    def session(self) -> Session:
        assert self.current is not None, "build comes first"
        return self.current

    def capture(self) -> State:
        return self.session.state.state_dict()

    def build(self, config: Config, seed: int, changed: set[Key]) -> None:
        """Start from scratch. The loaders are kept, unless they depend on a key in ``changed``."""
        for reference, initial in self._initial_weights:
            if (tensor := reference()) is not None:
                local(tensor).detach().copy_(initial)
        if self.current is not None:
            self.current.drop_optimizer_state()
        with self.replacing(config, seed, self._loaders_for(config, seed, changed)) as session:
            session.origin = origin_of(session)
        self.state_before_call = None

    def remember_initial_weights(self) -> None:
        """Save them for the next ``build``, since a creator may return the same module again."""
        models = nn.ModuleList(self.session.components.models)
        tensors = [*models.parameters(), *models.buffers()]
        self._initial_weights = [
            (weakref.ref(t), snapshot(local(t))) for t in tensors if not nn.parameter.is_lazy(t)
        ]

    def load(self, state: State, check: Check = lambda _: None) -> None:
        """Load on all ranks or on none. Hyperparameters come from the state; the config is kept."""
        state, config = self.completed(state), self.session.config
        if self.session.loaders.are_valid_for(set(), state["seed"]):
            check(self.session)
            with self._undone_on_failure():
                self.session.state.load_state_dict(state)
                self.context.comm.barrier()  # fails if any worker has failed
        else:  # data_creator draws random numbers, so it must rerun with the saved seed
            loaders = create_loaders(self.context, config, state["seed"])
            with self.replacing(config, state["seed"], loaders) as session:
                check(session)
                session.state.load_state_dict(state)
        self.state_before_call = None

    def resume(
        self, state: State, config: Config, stale: set[Key], same_run: str | None
    ) -> list[str]:
        """Load under ``config`` and today's creators. Return the names of what that has changed.

        ``stale`` is as for ``patch``, and ``same_run`` as for ``check_resumable``.
        """
        state, comm = self.completed(state), self.context.comm
        origin, old = state["origin"], self.session
        keys = keys_that_differ(
            origin, config, config_digests(config) if stale else old.config_digests
        )
        is_unknown = "built" in origin and "built" not in old.origin  # it has loaded format 1
        # Rank 0 decides, since an optimizer may have its rank among its attributes.
        differs = bool(keys or stale or is_unknown or settings_that_differ(origin, old.origin))
        check = partial(check_resumable, state=state, edited=keys, same_run=same_run)
        if comm.broadcast_object(differs, 0):
            with self._undone_on_failure():
                self.patch(config, stale, state, check)
        else:
            if "built" in origin and "formulas" in old.origin["built"]:  # which format 2 lacks
                formulas = {"formulas": old.origin["built"]["formulas"]}
                state["origin"] = origin | {"built": formulas | origin["built"]}
            self.load(state, check)
        self._end_epoch_if_data_is_shorter(state["position"]["batches_per_epoch"])
        names = {f"`{dotted(key)}`" for key in keys}
        return sorted(names | settings_that_differ(origin, self.session.origin))

    def reconfigure(self, config: Config, changed: set[Key]) -> None:
        length = self.session.training.reader.num_batches_left(Position())
        self.patch(config, changed)
        self._end_epoch_if_data_is_shorter(length)

    def completed(self, state: State) -> State:
        """A stored state in today's format, with what it has left out."""
        if is_from_raysgd(state):
            state = completed(state, host_view(self.capture()))
        state = migrated(state, self.context.settings.accumulate_batches)
        if by_rank := state.get(RANK_STATES):
            # The key stays, to mark a state from a folder.
            state = ranks.joined(state, by_rank) | {RANK_STATES: None}
        return with_frozen(self.session, state)

    def patch(
        self,
        config: Config,
        stale: set[Key],
        given: State | None = None,
        check: Check | None = None,
    ) -> None:
        """Go on under ``config``, from the live state or a given one.

        ``stale`` has the keys in which the live session's config differs. Resuming gives ``check``.
        """
        old, comm, digests = self.session, self.context.comm, config_digests(config)
        origin, seed = (given["origin"], given["seed"]) if given else (old.origin, old.step.seed)
        rewritten = {key for key, value in old.config_digests.items() if digests.get(key) != value}
        differing = set().union(*comm.all_gather_object(stale | rewritten))
        state = given
        if old.loaders.registration and not old.models.are_new:  # setup may initialise them again
            state = given or self._state_to_carry(None)
        loaders = self._loaders_for(config, seed, differing)
        differing |= changed_keys(old.loaders.written, loaders.written)
        changed = keys_that_differ(origin, config, digests) | (set() if given else stale)
        changed |= keys_changed_since(origin["written"], loaders.written)
        fits = old.models.can_be_kept(differing | changed, seed, comm)
        kept = old.models if all(comm.all_gather_object(fits)) else None
        state = state or self._state_to_carry(kept)
        before, after = merge(old.config, old.loaders.written), merge(config, loaders.written)
        with self.replacing(config, seed, loaders, kept) as session:
            if check is not None:
                check(session)
            known = after if given else before
            patch = SettingsPatch(
                session,
                state,
                changed,
                known,
                has_new_models=not kept,
                is_resuming=check is not None,
            )
            if check is None:
                self.effects.judge(session, origin["config"], changed, patch.sets)
            patch.apply(snapshot if given else device_view)
            if given is None:
                self.effects.refuse_unread(session, stale)
        self.state_before_call = None
        if kept is not None:
            refresh_configs(kept, before, after)

    def close(self) -> None:
        self.prediction = None
        if self.current is not None:
            self.current.close()
        self.current = None

    def collect_garbage(self) -> None:
        """Free a model that has been replaced, if a cycle keeps it."""
        if self._has_garbage:
            self._has_garbage = False
            gc.collect()

    @contextmanager
    def replacing(
        self,
        config: Config,
        seed: int,
        loaders: Loaders,
        kept: BuiltModels | None = None,
        is_recovery: bool = False,
    ) -> Iterator[Session]:
        """Build a new session. It replaces the old one once all ranks have finished the block.

        The new one takes over the ``kept`` models, or else the old one waits on the host.
        """
        old, session = self.current, None
        self.collect_garbage()
        if loaders.registration is not None and loaders.registration.is_used:
            loaders = create_loaders(self.context, config, seed)
        is_same_data = old is not None and old.loaders.tracker is loaders.tracker
        data = (
            old.data_summary if old and is_same_data else summary_of(self.context, config, loaders)
        )
        with old.set_aside(lends_models=kept is not None) if old else nullcontext():
            try:
                session = Session(self.context, config, seed, loaders, kept, is_recovery)
                session.data_summary = data
                yield session
                self.context.comm.barrier()
            except BaseException as error:
                if session is not None:
                    session.abandon(has_borrowed_models=kept is not None)
                traceback.clear_frames(error.__traceback__)  # which may hold a half-built model
                raise
        if old is not None:
            old.close()
            self._has_garbage = old.step.strategy.leaves_cycles and kept is None
        self.prediction = None
        loaders.tracker.refresh(merge(as_seen_by_data(self.context, config), loaders.written))
        self.current = session

    def _loaders_for(self, config: Config, seed: int, changed: set[Key]) -> Loaders:
        """The live ones, if all ranks have some that are still valid."""
        is_valid = self.current is not None and self.current.loaders.are_valid_for(changed, seed)
        if all(self.context.comm.all_gather_object(is_valid)):
            return self.session.loaders
        return create_loaders(self.context, config, seed)

    def _state_to_carry(self, kept: BuiltModels | None) -> State:
        """The live state for the next session, with no more copied than must be."""
        live = self.capture()
        state: State = device_view(live) if kept else host_view(live)
        if not (kept or self.session.models.are_new):  # the creator may initialise them again
            state["models"] = snapshot(state["models"])
        return state

    def _end_epoch_if_data_is_shorter(self, old_length: int | None) -> None:
        # With the same length, an operator's own train_epoch has yet to see its epoch's end.
        if self.session.training.reader.num_batches_left(Position()) != old_length:
            self.session.end_epoch_if_past_data()

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """For a block that loads another state into the live models."""
        # Loading replaces an optimizer's tensors, so those need no copy to be restored.
        session, view = self.session, host_view(self.capture())
        replaced = {key: view[key] for key in ("optimizers", "attributes")}
        before = snapshot(view | dict.fromkeys(replaced)) | replaced
        try:
            session.drop_optimizer_state()  # or a GPU would hold the moments twice
            yield
        except BaseException:
            session.state.load_state_dict(before)
            raise
