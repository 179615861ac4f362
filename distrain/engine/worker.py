"""The commands that a worker runs. Each is collective unless its decorator says otherwise."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from distrain.checkpoint.raysgd import completed, is_from_raysgd
from distrain.config import (
    MISSING,
    Config,
    Key,
    changed_keys,
    merge,
    name_keys,
    nested,
    overlapping,
    to_storable,
    value_at,
)
from distrain.context import WorkerContext
from distrain.data.reader import Position
from distrain.distributed.communicator import Communicator
from distrain.engine.accumulation import rewind_if_incomplete
from distrain.engine.commands import command
from distrain.engine.config_tracker import untracked
from distrain.engine.loaders import (
    Loaders,
    as_seen_by_data,
    create_loaders,
    create_own_loaders,
)
from distrain.engine.models import copy_without_hooks
from distrain.engine.preload import preload_optimizers
from distrain.engine.reconfigure import reconfigure_state
from distrain.engine.recovery_state import RankProgress, RecoveryState, WorkerStatus
from distrain.engine.session import TrainingSession
from distrain.engine.state import State, accumulation_of, capture, origin_of, restore, snapshot
from distrain.errors import ArgumentError
from distrain.metrics.log_buffer import Entry, LogBuffer
from distrain.metrics.progress import ProgressCallback
from distrain.metrics.reduction import Result
from distrain.metrics.step_log import StepMetricsLog
from distrain.metrics.timers import Timers
from distrain.operator import has_custom_loop, overrides
from distrain.settings import Settings


class SessionInfo(NamedTuple):
    """What the trainer needs to know about a new session."""

    has_validation: bool
    is_frequency_guessed: bool


class TrainingStatus(NamedTuple):
    position: Position
    batches_per_epoch: int | None
    has_unstepped_scheduler: bool
    is_divisible: bool

    @property
    def progress(self) -> float:
        """Epochs done, as a fraction. Without a length, the earlier epochs' mean is assumed."""
        epoch, batch = self.position.epoch, self.position.batch
        length = self.batches_per_epoch or (epoch and (self.position.global_step - batch) / epoch)
        return epoch + (batch / max(length, batch + 1) if length else 0.0)


class Worker:
    """Owns one rank's ``TrainingSession``, and replaces it when the config or group changes."""

    def __init__(self, settings: Settings, device: torch.device, comm: Communicator) -> None:
        self.context = WorkerContext(
            settings, device, comm, Timers(device), LogBuffer(), StepMetricsLog()
        )
        self.on_progress: ProgressCallback | None = None
        self.has_tuned_allocator = False
        self._session: TrainingSession | None = None
        self._origin: dict[str, Any] = {}
        self._state_before_call: State | None = None
        self._preloaded: tuple[Config, Loaders] | None = None
        self._initial_weights: list[tuple[weakref.ref[torch.Tensor], torch.Tensor]] = []

    @property
    def session(self) -> TrainingSession:
        assert self._session is not None, "start comes first"
        return self._session

    @command(replaces_state=True)
    def start(self, config: Config, seed: int, changed: set[Key]) -> SessionInfo:
        """Start from scratch. The loaders are kept, unless they depend on a key in ``changed``."""
        for reference, initial in self._initial_weights:
            if (tensor := reference()) is not None:
                tensor.detach().copy_(initial)
        with self._replacing(config, seed, changed) as session:
            origin = origin_of(session)
        self._origin = origin
        return SessionInfo(
            session.validation is not None, session.loop.schedulers.is_frequency_guessed
        )

    def remember_initial_weights(self) -> None:
        """Save them for the next ``start``, since a creator may return the same module again."""
        models = nn.ModuleList(self.session.components.models)
        tensors = [t for t in (*models.parameters(), *models.buffers()) if not is_lazy(t)]
        self._initial_weights = [(weakref.ref(t), t.detach().to("cpu", copy=True)) for t in tensors]

    @command(timed=True)
    def train(self, num_steps: int | None, profile: bool, info: dict[str, Any]) -> Result:
        self.context.timers.reset(profile)
        session = self.session
        # A step with several updates cannot be rolled back if a worker dies between them.
        is_at_risk = has_custom_loop(session.operator) and len(session.components.optimizers) > 1
        self._state_before_call = (
            self.state_dict() if is_at_risk and self.context.comm.size > 1 else None
        )
        result = session.train(num_steps, info, self.on_progress)
        self._state_before_call = None
        return self._profiled(result, profile)

    @command(timed=True)
    def validate(self, num_steps: int | None, profile: bool, info: dict[str, Any]) -> Result:
        self.context.timers.reset(profile)
        return self._profiled(self.session.validate(num_steps, info), profile)

    @command(collective=False)
    def update_scheduler(self, metric: Any) -> None:
        self.session.loop.schedulers.step_manually(metric)

    @command(timed=True)
    def apply(self, fn: Callable[[], Any]) -> Any:
        return fn()

    @command(timed=True)
    def apply_to_operator(self, fn: Callable[[Any], Any]) -> Any:
        result = fn(self.session.operator)
        self.session.loop.compare_replicas()
        return result

    @command(collective=False)
    def drift(self) -> str | None:
        return self.session.loop.drift

    @command(collective=False, carries_state=True)
    def state_view(self) -> State:
        """The state without a copy of its CPU tensors, valid until training continues."""
        return capture(self.session, self._origin)

    def state_dict(self) -> State:
        state: State = snapshot(self.state_view())
        return state

    def rank_state(self) -> tuple[Any, Any]:
        return snapshot(accumulation_of(self.session)), snapshot(self.session.operator.state_dict())

    @command(collective=False)
    def status(self) -> TrainingStatus:
        loop, reader = self.session.loop, self.session.training.reader
        length = reader.num_batches_left(Position())
        is_divisible = not overrides(self.session.operator, "train_epoch")
        is_unstepped = loop.schedulers.has_unstepped_scheduler
        return TrainingStatus(loop.position, length, is_unstepped, is_divisible)

    def collect_logs(self, keep_going: bool) -> list[Entry]:
        return self.context.log_buffer.collect(keep_going and self.context.comm.rank == 0)

    @command(collective=False)
    def copy_models(self, to_cpu: bool) -> list[nn.Module]:
        copies = copy_without_hooks(
            self.session.components.models, self.session.first_operator_hook_id
        )
        return [model.cpu() for model in copies] if to_cpu else copies

    @command(collective=False)
    def model_recipe(self) -> tuple[Config, list[Any]]:
        weights = list(map(self.session.loop.strategy.model_state, self.session.components.models))
        return merge(self.session.config, self.session.loaders.written), snapshot(weights)

    @command(carries_state=True, replaces_state=True)
    def load(self, state: State) -> None:
        """Load on all ranks or on none. Hyperparameters come from the state; the config is kept."""
        state = (
            completed(state, self.state_view())
            if is_from_raysgd(state)
            else rewind_if_incomplete(state)
        )
        if self.session.loaders.are_valid_for(set(), state["seed"]):
            self._load_in_place(state)
        else:  # data_creator draws random numbers, so it must rerun with the saved seed
            with self._replacing(self.session.config, state["seed"], set()) as session:
                restore(session, state)
        self._origin = state["origin"]

    @command(carries_state=True, replaces_state=True)
    def load_under_config(self, state: State, config: Config, stale: set[Key] | None) -> set[Key]:
        """Load with the hyperparameters of ``config``. Return the keys that differ in the state.

        ``stale`` is None if the session was built for this trial, else the keys that differ in it.
        """
        mutated = changed_keys(state["origin"]["config"], to_storable(config))
        if stale is None and not mutated:
            self.load(state)
            return mutated
        state = rewind_if_incomplete(state)
        with self._replacing(config, state["seed"], stale or set()) as session:
            if mutated:
                state = reconfigure_state(
                    state, session, merge(config, session.loaders.written), set()
                )
            restore(session, state)
        self._origin = state["origin"]
        return mutated

    @command(collective=False)
    def written_config(self) -> Config:
        """What the creators and the operator have written into their config."""
        held = untracked(getattr(self.session.operator, "config", {}))
        values = {
            key: value_at(held, key, MISSING) for key in changed_keys(self.session.config, held)
        }
        written: Config = to_storable(
            nested({k: v for k, v in values.items() if k and v is not MISSING})
        )
        return written

    def reconfigure(self, config: Config, changed: set[Key]) -> None:
        state, known = self.state_dict(), merge(self.session.config, self.session.loaders.written)
        with self._replacing(config, state["seed"], changed) as session:
            state = reconfigure_state(state, session, known, changed)
            restore(session, state)
            self._refuse_unused(session, changed)
        self._origin = state["origin"]

    def unread(self, keys: set[Key]) -> set[Key]:
        """Those of ``keys`` that no creator or operator has read so far."""
        if self.session.loaders.may_read_unseen:
            return set()
        return keys - overlapping(keys, self.session.keys_read)

    @command(collective=False)
    def recovery_status(self) -> WorkerStatus:
        return WorkerStatus(
            self._rank_progress(),
            self.context.step_log.records(self.context.comm.rank),
            self.session.common_result(),
        )

    @command(collective=False, carries_state=True)
    def recovery_state(self) -> RecoveryState:
        """Everything that a new process group needs in order to continue."""
        session = self.session
        if session.loop.failed_mid_update and self._state_before_call is not None:
            return RecoveryState(
                session.config, self._state_before_call, session.loaders.info, progress=None
            )
        return RecoveryState(
            session.config, self.state_view(), session.loaders.info, self._rank_progress()
        )

    @command(collective=False)
    def warm_up(self, config: Config, seed: int) -> None:
        """Do a new worker's slowest start-up work in advance: imports and ``data_creator``."""
        preload_optimizers()
        # A creator that needs the process group fails here, and runs again after joining.
        with contextlib.suppress(Exception):
            if self.context.settings.add_dist_sampler:
                self._preloaded = (config, create_own_loaders(self.context, config, seed))

    @command(carries_state=True)
    def restore_recovery_state(self, recovery_state: RecoveryState) -> None:
        """Continue from another rank's state, after workers were replaced, added or removed."""
        config, state = recovery_state.config, rewind_if_incomplete(recovery_state.state)
        if self._session is not None:
            if recovery_state.progress is None and self._state_before_call is not None:
                state = state | {"operator": self._state_before_call["operator"]}
            state = self._with_own_operator(state, recovery_state.progress)
        with self._replacing(
            config, state["seed"], set(), self._loaders_for(recovery_state)
        ) as session:
            restore(session, state)
        self._origin, self._preloaded = state["origin"], None

    def close(self) -> None:
        self.context.comm.leave()
        if self._session is not None:
            self._session.close()
        self._session = None

    def disconnect(self) -> None:
        """Leave the process group, which unblocks the other ranks."""
        self.context.comm.leave()
        if self._session is not None:
            self._session.loop.disconnect()

    @command(carries_state=True)
    def reconnect(self, state: State | None, progress: RankProgress) -> None:
        """Resume in a new group, from the state of the leading rank if one got ahead."""
        state = state and self._with_own_operator(rewind_if_incomplete(state), progress)
        if not self.context.settings.wrap_ddp:
            # The operator's own DDP wrapper belongs to the old group, so setup must run again.
            state = state or self.state_dict()
            with self._replacing(self.session.config, state["seed"], set()) as session:
                restore(session, state)
            return
        if state is not None:
            restore(self.session, state)
        self.session.loop.reconnect(self.session.extras)

    def _rank_progress(self) -> RankProgress:
        loop = self.session.loop
        return loop.position.global_step, loop.position.epoch, loop.num_uncommitted_updates

    def _with_own_operator(self, state: State, progress: RankProgress | None) -> State:
        """A rank that is at the same step as the leader keeps its own operator's state."""
        if progress != self._rank_progress():
            return state
        return state | {"operator": snapshot(self.session.operator.state_dict()), "operators": None}

    def _loaders_for(self, recovery_state: RecoveryState) -> Loaders:
        config, seed = recovery_state.config, recovery_state.state["seed"]
        if recovery_state.loader_info.is_presplit:  # they belong to a rank, which may have changed
            return create_loaders(self.context, config, seed)
        known = (
            self._preloaded
            if self._session is None
            else (self.session.config, self.session.loaders)
        )
        if known is not None and known[1].are_valid_for(changed_keys(known[0], config), seed):
            return known[1].with_info(recovery_state.loader_info)
        return create_own_loaders(self.context, config, seed).with_info(recovery_state.loader_info)

    def _profiled(self, result: Result, profile: bool) -> Result:
        if profile:
            fast_paths = {"allocator": self.has_tuned_allocator} | self.session.fast_paths()
            result["profile"] = self.context.timers.summary() | {
                "gradient_sync": self.session.loop.strategy.name,
                "fast_paths": [name for name, is_on in fast_paths.items() if is_on],
            }
        return result

    def _load_in_place(self, state: State) -> None:
        # Loading replaces an optimizer's tensors, so those need no copy to be restored.
        view = self.state_view()
        before = snapshot(view | {"optimizers": None}) | {"optimizers": view["optimizers"]}
        try:
            restore(self.session, state)
            self.context.comm.barrier()  # fails if any worker has failed
        except BaseException:
            restore(self.session, before)
            raise

    def _refuse_unused(self, session: TrainingSession, changed: set[Key]) -> None:
        keys_read = set().union(*self.context.comm.gather(session.keys_read))
        unused = changed - overlapping(changed, keys_read)
        if unused and not any(tracker.is_held for tracker in session.trackers.values()):
            raise ArgumentError(
                f"Changing {name_keys(unused)} would have no effect: no creator reads it."
            )

    @contextmanager
    def _replacing(
        self, config: Config, seed: int, changed: set[Key], loaders: Loaders | None = None
    ) -> Iterator[TrainingSession]:
        """Build a new session. It replaces the old one once all ranks have finished the block."""
        old = self._session
        if loaders is None and old is not None and old.loaders.are_valid_for(changed, seed):
            loaders = old.loaders
        loaders = loaders or create_loaders(self.context, config, seed)
        session = TrainingSession(self.context, config, seed, loaders)
        try:
            yield session
            self.context.comm.barrier()
        except BaseException:
            session.close()
            raise
        if old is not None:
            old.close()
        loaders.tracker.refresh(as_seen_by_data(self.context, config))
        self._session = session
