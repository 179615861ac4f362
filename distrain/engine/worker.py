"""The commands that one worker carries out. Unless noted, all workers run each together."""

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
from distrain.engine.accumulation import made_whole
from distrain.engine.commands import command
from distrain.engine.config_tracker import untracked
from distrain.engine.loaders import (
    Loaders,
    as_seen_by_data,
    create_loaders,
    create_own_loaders,
)
from distrain.engine.models import bare_copies
from distrain.engine.preload import preload_optimizers
from distrain.engine.reconfigure import carry_over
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
    """What the trainer needs to know of a newly built run."""

    has_validation: bool
    is_frequency_guessed: bool


class TrainingStatus(NamedTuple):
    position: Position
    batches_per_epoch: int | None
    has_unstepped_scheduler: bool
    is_divisible: bool

    @property
    def progress(self) -> float:
        """The epochs done. A loader without a length is taken to be as long as it has been."""
        epoch, batch = self.position.epoch, self.position.batch
        length = self.batches_per_epoch or (epoch and (self.position.global_step - batch) / epoch)
        return epoch + (batch / max(length, batch + 1) if length else 0.0)


class Worker:
    def __init__(self, settings: Settings, device: torch.device, comm: Communicator) -> None:
        self.context = WorkerContext(
            settings, device, comm, Timers(device), LogBuffer(), StepMetricsLog()
        )
        self.on_progress: ProgressCallback | None = None
        self.has_tuned_allocator = False
        self._session: TrainingSession | None = None
        self._origin: dict[str, Any] = {}
        self._fallback: State | None = None
        self._warm: tuple[Config, Loaders] | None = None
        self._initial_weights: list[tuple[weakref.ref[torch.Tensor], torch.Tensor]] = []

    @property
    def session(self) -> TrainingSession:
        assert self._session is not None, "start comes first"
        return self._session

    @command(replaces_state=True)
    def start(self, config: Config, seed: int, changed: set[Key]) -> SessionInfo:
        """Begin afresh. The loaders stay, unless they depend on a key in ``changed``."""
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
        """For the next ``start``, as a creator may hand out the same module again."""
        models = nn.ModuleList(self.session.components.models)
        tensors = [t for t in (*models.parameters(), *models.buffers()) if not is_lazy(t)]
        self._initial_weights = [(weakref.ref(t), t.detach().to("cpu", copy=True)) for t in tensors]

    def train(self, num_steps: int | None, profile: bool, info: dict[str, Any]) -> Result:
        self.context.timers.reset(profile)
        session = self.session
        # A step with several updates cannot be rolled back if a worker dies between them.
        is_at_risk = has_custom_loop(session.operator) and len(session.components.optimizers) > 1
        self._fallback = self.state_dict() if is_at_risk and self.context.comm.size > 1 else None
        result = session.train(num_steps, info, self.on_progress)
        self._fallback = None
        return self._profiled(result, profile)

    def validate(self, num_steps: int | None, profile: bool, info: dict[str, Any]) -> Result:
        self.context.timers.reset(profile)
        return self._profiled(self.session.validate(num_steps, info), profile)

    @command(collective=False)
    def update_scheduler(self, metric: Any) -> None:
        self.session.loop.schedulers.step_by_hand(metric)

    def apply(self, fn: Callable[[], Any]) -> Any:
        return fn()

    def apply_to_operator(self, fn: Callable[[Any], Any]) -> Any:
        return fn(self.session.operator)

    @command(collective=False, carries_state=True)
    def state_view(self) -> State:
        """Valid until training goes on."""
        return capture(self.session, self._origin)

    def state_dict(self) -> State:
        state: State = snapshot(self.state_view())
        return state

    def own_parts(self) -> tuple[Any, Any]:
        return snapshot(accumulation_of(self.session)), snapshot(self.session.operator.state_dict())

    @command(collective=False)
    def status(self) -> TrainingStatus:
        loop, reader = self.session.loop, self.session.training.reader
        length = reader.num_batches_left(Position())
        is_divisible = not overrides(self.session.operator, "train_epoch")
        is_unstepped = loop.schedulers.is_left_unstepped
        return TrainingStatus(loop.position, length, is_unstepped, is_divisible)

    def collect_logs(self, keep_going: bool) -> list[Entry]:
        return self.context.log_buffer.collect(keep_going and self.context.comm.rank == 0)

    @command(collective=False)
    def copy_models(self, to_cpu: bool) -> list[nn.Module]:
        copies = bare_copies(self.session.components.models, self.session.first_operator_hook_id)
        return [model.cpu() for model in copies] if to_cpu else copies

    @command(collective=False)
    def model_recipe(self) -> tuple[Config, list[Any]]:
        weights = list(map(self.session.loop.strategy.model_state, self.session.components.models))
        return merge(self.session.config, self.session.loaders.written), snapshot(weights)

    @command(carries_state=True, replaces_state=True)
    def load(self, state: State) -> None:
        """Load on all workers or on none. The settings are the state's, the config stays."""
        state = completed(state, self.state_view()) if is_from_raysgd(state) else made_whole(state)
        if self.session.loaders.are_valid_for(set(), state["seed"]):
            self._load_in_place(state)
        else:  # data_creator has drawn random numbers, and must draw the saved run's
            with self._replacing(self.session.config, state["seed"], set()) as session:
                restore(session, state)
        self._origin = state["origin"]

    @command(carries_state=True, replaces_state=True)
    def load_under_config(self, state: State, config: Config, stale: set[Key] | None) -> set[Key]:
        """Load, but take the settings from ``config``. Return the keys in which the state differs.

        ``stale`` is None if the live run was built for this trial, else the keys it differs in.
        """
        mutated = changed_keys(state["origin"]["config"], to_storable(config))
        if stale is None and not mutated:
            self.load(state)
            return mutated
        state = made_whole(state)
        with self._replacing(config, state["seed"], stale or set()) as session:
            if mutated:
                state = carry_over(state, session, merge(config, session.loaders.written), set())
            restore(session, state)
        self._origin = state["origin"]
        return mutated

    @command(collective=False)
    def written_config(self) -> Config:
        """What the creators and the operator have put into their config."""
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
            state = carry_over(state, session, known, changed)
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
        """All that a new group needs."""
        session = self.session
        if session.loop.failed_mid_update and self._fallback is not None:
            return RecoveryState(session.config, self._fallback, session.loaders.info, mark=None)
        return RecoveryState(
            session.config, self.state_view(), session.loaders.info, self._rank_progress()
        )

    @command(collective=False)
    def warm_up(self, config: Config, seed: int) -> None:
        """Do ahead of time what takes a new worker longest."""
        preload_optimizers()
        # A creator that needs the process group fails here, and is run in good time instead.
        with contextlib.suppress(Exception):
            if self.context.settings.add_dist_sampler:
                self._warm = (config, create_own_loaders(self.context, config, seed))

    @command(carries_state=True)
    def restore_recovery_state(self, recovery_state: RecoveryState) -> None:
        """Go on from another worker's state, in a group with new workers or another size."""
        config, state = recovery_state.config, made_whole(recovery_state.state)
        if self._session is not None:
            if recovery_state.mark is None and self._fallback is not None:
                state = state | {"operator": self._fallback["operator"]}
            state = self._with_own_operator(state, recovery_state.mark)
        with self._replacing(
            config, state["seed"], set(), self._loaders_for(recovery_state)
        ) as session:
            restore(session, state)
        self._origin, self._warm = state["origin"], None

    def close(self) -> None:
        self.context.comm.leave()
        if self._session is not None:
            self._session.close()
        self._session = None

    def disconnect(self) -> bool:
        """Free the workers that wait for this one. Return whether it is the first to leave."""
        is_first = self.context.comm.leave()
        if self._session is not None:
            self._session.loop.disconnect()
        return is_first

    @command(carries_state=True)
    def reconnect(self, state: State | None, mark: RankProgress) -> None:
        """Resume in a new group, from the state of the furthest worker if one got ahead."""
        state = state and self._with_own_operator(made_whole(state), mark)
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

    def _with_own_operator(self, state: State, mark: RankProgress | None) -> State:
        """A worker that is level with the leader keeps what its own operator has learned."""
        if mark != self._rank_progress():
            return state
        return state | {"operator": snapshot(self.session.operator.state_dict()), "operators": None}

    def _loaders_for(self, recovery_state: RecoveryState) -> Loaders:
        config, seed = recovery_state.config, recovery_state.state["seed"]
        if recovery_state.agreement.is_presplit:  # they belong to a rank, which may have changed
            return create_loaders(self.context, config, seed)
        known = self._warm if self._session is None else (self.session.config, self.session.loaders)
        if known is not None and known[1].are_valid_for(changed_keys(known[0], config), seed):
            return known[1].with_info(recovery_state.agreement)
        return create_own_loaders(self.context, config, seed).with_info(recovery_state.agreement)

    def _profiled(self, result: Result, profile: bool) -> Result:
        if profile:
            fast_paths = {"allocator": self.has_tuned_allocator} | self.session.fast_paths()
            result["profile"] = self.context.timers.summary() | {
                "gradient_sync": self.session.loop.strategy.name,
                "fast_paths": [name for name, is_on in fast_paths.items() if is_on],
            }
        return result

    def _load_in_place(self, state: State) -> None:
        # Loading replaces an optimizer's tensors, so those need no copy to be put back.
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
        """Build a new run, which replaces the old once all workers have come through the block."""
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
