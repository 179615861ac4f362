"""The commands that a worker runs. Each is collective unless its decorator says otherwise."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from distrain.checkpoint import folder
from distrain.checkpoint.format import State, migrated
from distrain.checkpoint.raysgd import completed, is_from_raysgd
from distrain.config import MISSING, Config, Key, changed_keys, merge, nested, to_storable, value_at
from distrain.constants import BATCH_SIZE
from distrain.context import WorkerContext
from distrain.data.reader import Position
from distrain.distributed.communicator import Communicator
from distrain.distributed.shards import local
from distrain.engine import outline
from distrain.engine.accumulation import rewind_if_incomplete
from distrain.engine.class_creators import near_misses
from distrain.engine.commands import command
from distrain.engine.config_tracker import untracked
from distrain.engine.digest import config_digests
from distrain.engine.folder_writer import FolderWriter
from distrain.engine.frozen import with_frozen, without_frozen
from distrain.engine.live_session import LiveSession
from distrain.engine.loaders import GivenData, create_loaders
from distrain.engine.models import copy_without_hooks, recipe_of
from distrain.engine.origin import keys_that_differ, origin_of
from distrain.engine.prediction import Piece, Prediction
from distrain.engine.rank_recovery import RankRecovery
from distrain.engine.recovery_state import RankProgress, RecoveryState, WorkerStatus
from distrain.engine.schedule_length import warning_of_long_schedule
from distrain.engine.session import TrainingSession
from distrain.engine.snapshot import device_view, host_view, snapshot
from distrain.engine.state import RankState, rank_state_in, rank_state_of, restore, with_rank_states
from distrain.metrics.log_buffer import Entry, LogBuffer
from distrain.metrics.progress import ProgressCallback
from distrain.metrics.reduction import Result
from distrain.metrics.step_log import StepMetricsLog
from distrain.metrics.timers import Timers
from distrain.operator import has_custom_loop, overrides
from distrain.settings import Settings


class SessionInfo(NamedTuple):
    """What the trainer needs to know about a new session."""

    validation_sets: list[str | None]  # None stands for one without a name
    is_frequency_guessed: bool
    warnings: list[str]
    schedule_warning: str | None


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
    """One rank, as the runtime sees it."""

    def __init__(self, settings: Settings, device: torch.device, comm: Communicator) -> None:
        self.context = WorkerContext(
            settings, device, comm, Timers(device), LogBuffer(), StepMetricsLog()
        )
        self.on_progress: ProgressCallback | None = None
        self.has_tuned_allocator = False
        self._live = LiveSession(self.context)
        self._recovery = RankRecovery(self._live)
        self._writer = FolderWriter(comm)
        self._initial_weights: list[tuple[weakref.ref[torch.Tensor], torch.Tensor]] = []

    @property
    def session(self) -> TrainingSession:
        return self._live.session

    @command(replaces_state=True)
    def start(self, config: Config, seed: int, changed: set[Key]) -> SessionInfo:
        """Start from scratch. The loaders are kept, unless they depend on a key in ``changed``."""
        self._writer.wait()  # since a checkpoint may be read next
        self._recovery.forget_shards()
        for reference, initial in self._initial_weights:
            if (tensor := reference()) is not None:
                local(tensor).detach().copy_(initial)
        if self._live.current is not None and self._live.is_sharded:
            self._live.current.drop_optimizer_state()
        loaders = self._live.loaders_for(config, seed, changed)
        with self._live.replacing(config, seed, loaders) as session:
            origin = origin_of(session)
        self._live.origin, self._live.state_before_call = origin, None
        return self._info()

    def remember_initial_weights(self) -> None:
        """Save them for the next ``start``, since a creator may return the same module again."""
        if self._live.is_sharded and self.session.models.are_new:
            return
        models = nn.ModuleList(self.session.components.models)
        tensors = [t for t in (*models.parameters(), *models.buffers()) if not is_lazy(t)]
        self._initial_weights = [(weakref.ref(t), snapshot(local(t))) for t in tensors]

    @command(has_timeout=True)
    def train(
        self, num_steps: int | None, profile: bool, info: dict[str, Any], log_every: int | None
    ) -> Result:
        self.context.timers.reset(profile)
        self._live.free_old_shards()
        session = self.session
        # A step with several updates cannot be rolled back if a worker dies between them.
        is_at_risk = has_custom_loop(session.operator) and len(session.components.optimizers) > 1
        self._live.state_before_call = (
            self.state_dict() if is_at_risk and self.context.comm.size > 1 else None
        )
        result = session.train(num_steps, info, log_every, self.on_progress)
        self._live.state_before_call = None
        return self._profiled(result, profile)

    @command(has_timeout=True)
    def validate(
        self,
        data: GivenData | str | None,
        num_steps: int | None,
        profile: bool,
        info: dict[str, Any],
        ema: bool,
    ) -> Result:
        """``data`` is given, or else the name of one of data_creator's sets."""
        self.context.timers.reset(profile)
        session = self.session
        with contextlib.ExitStack() as cleanup:
            if isinstance(data, GivenData):
                loader = session.distribute(data, is_ordered=False)
                cleanup.callback(loader.reader.close)
            else:
                loader = session.validation[data]
            return self._profiled(session.validate(loader, num_steps, info, ema), profile)

    @command(has_timeout=True)
    def predict(self, data: GivenData | None, start: Position, limit: int, ema: bool) -> Piece:
        """The outputs of the next batches. Without ``data``, it goes on with the open loader."""
        prediction, self._live.prediction = self._live.prediction, None
        if data is not None:
            loader = self.session.distribute(data, is_ordered=True)
            prediction = Prediction(self.session, loader, start)
        assert prediction is not None
        try:
            piece = prediction.next_piece(limit, ema)
            self._live.prediction = None if piece.is_last else prediction
        finally:
            if self._live.prediction is None:
                prediction.close()
        return piece

    @command(collective=False)
    def schedule_warning(self, epochs: int) -> str | None:
        return warning_of_long_schedule(self.session, epochs)

    @command(collective=False)
    def update_scheduler(self, metric: Any) -> None:
        self.session.loop.schedulers.step_manually(metric)

    @command(has_timeout=True)
    def apply(self, fn: Callable[[], Any]) -> Any:
        return fn()

    @command(has_timeout=True)
    def apply_to_operator(self, fn: Callable[[Any], Any]) -> Any:
        with self.session.loop.strategy.running_models(self.session.components.models):
            result = fn(self.session.operator)
        self.session.loop.compare_replicas()
        return result

    @command(collective=False)
    def drift(self) -> str | None:
        return self.session.loop.drift

    @command(collective=False, carries_state=True)
    def state_view(self) -> State:
        """The state without a copy of its CPU tensors, valid until training continues."""
        state: State = host_view(self._live.capture())
        return state

    @command(collective=False, carries_state=True)
    def checkpoint_view(self) -> State:
        """As ``state_view``, but with only what ``save_frozen`` says to save."""
        state: State = host_view(without_frozen(self.session, self._live.capture()))
        return state | {"non_finite": sorted(self.session.non_finite_weights())}

    @command(collective=False)
    def state_outline(self) -> State:
        """The state without its weights and moments, which thus stay on the device."""
        state = self._live.capture()
        state |= {"models": [], "optimizers": [], "attributes": {}, "held": {}, "extras": {}}
        state |= {"ema": None, "non_finite": sorted(self.session.non_finite_weights())}
        state["by_rank"] = {name: [None] * len(found) for name, found in state["by_rank"].items()}
        view: State = host_view(state)
        return view

    @command(carries_state=True)
    def checkpoint_part(self) -> outline.Part:
        """This rank's share of what ``checkpoint_view`` is for whole models."""
        return self._part_of(host_view(self._to_save()))

    def non_finite_weights(self) -> list[str]:
        by_rank = self.context.comm.all_gather_object(self.session.non_finite_weights())
        return sorted(set().union(*by_rank))

    def write_folders(
        self, locations: list[str], metadata: State, in_background: bool, is_shared: bool
    ) -> None:
        """Write this rank's file into each sharded folder. ``finish_writing`` must follow."""
        state, rank = device_view(self._to_save()) | metadata, self.context.comm.rank
        own = list(rank_state_in(state, rank))
        contents = folder.contents_of(state, own, rank, self.context.settings.num_shards)
        self._writer.write(contents, locations, in_background, is_shared)

    def finish_writing(self) -> bool:
        """Return false if a worker was replaced before it had written its file."""
        return self._writer.finish()

    @command(collective=False)
    def sees(self, location: str) -> bool:
        return folder.sees(location)

    def state_dict(self) -> State:
        state: State = snapshot(self._live.capture())
        return state

    def rank_state(self) -> RankState:
        return RankState(*map(snapshot, rank_state_of(self.session)))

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
    def copy_models(self, to_cpu: bool, ema: bool) -> list[nn.Module]:
        session = self.session
        with session.averaged(ema):
            first_dropped = session.models.first_operator_hook_id
            return copy_without_hooks(session.components.models, first_dropped, to_cpu)

    @command(collective=False)
    def model_recipe(self, ema: bool) -> tuple[Config, list[Any]]:
        session, weights_of = self.session, self.session.loop.strategy.model_state
        copied = snapshot if ema else host_view
        with session.averaged(ema):
            recipes = copied([recipe_of(m, weights_of(m)) for m in session.components.models])
        return merge(session.config, session.loaders.written), recipes

    @command(carries_state=True)
    def model_recipe_part(self, ema: bool) -> tuple[Config, outline.Part]:
        config, recipes = self.model_recipe(ema)
        return config, self._part_of(recipes)

    @command(carries_state=True, replaces_state=True)
    def load(self, state: State) -> None:
        """Load on all ranks or on none. Hyperparameters come from the state; the config is kept."""
        if is_from_raysgd(state):
            state = completed(state, self.state_view())
        state, config = self._completed(state), self.session.config
        if self.session.loaders.are_valid_for(set(), state["seed"]):
            self._load_in_place(state)
        else:  # data_creator draws random numbers, so it must rerun with the saved seed
            loaders = create_loaders(self.context, config, state["seed"])
            with self._live.replacing(config, state["seed"], loaders) as session:
                restore(session, state)
        self._live.origin, self._live.state_before_call = state["origin"], None

    @command(carries_state=True, replaces_state=True)
    def load_under_config(
        self, state: State, config: Config, stale: set[Key] | None
    ) -> tuple[set[Key], SessionInfo]:
        """Load with the hyperparameters of ``config``. Return the keys that differ in the state.

        ``stale`` is None if the session was built for this trial, else the keys that differ in it.
        The trial's own moments are freed first, so it cannot go on if this fails.
        """
        mutated = keys_that_differ(state["origin"], config, config_digests(config))
        mutated = set().union(*self.context.comm.all_gather_object(mutated))
        state = self._completed(state)
        self.session.drop_optimizer_state()
        if stale is None and not mutated:
            self.load(state)
        else:
            self._live.change_config(config, stale or set(), state)
        return mutated, self._info()

    @command(collective=False)
    def written_config(self) -> Config:
        """What the creators and the operator have written into their config."""
        held = untracked(getattr(self.session.operator, "config", {}))
        values = {
            key: value_at(held, key, MISSING) for key in changed_keys(self.session.config, held)
        }
        written: Config = to_storable(
            nested(
                {k: v for k, v in values.items() if k and v is not MISSING and k != (BATCH_SIZE,)}
            )
        )
        return written

    def reconfigure(self, config: Config, changed: set[Key]) -> SessionInfo:
        self._live.change_config(config, changed)
        return self._info()

    def unread(self, keys: set[Key]) -> set[Key]:
        """Those of ``keys`` that no creator or operator has made use of so far."""
        return self._live.effects.unused(self.session, keys)

    @command(collective=False)
    def recovery_status(self) -> WorkerStatus:
        return self._recovery.status()

    @command(collective=False, carries_state=True)
    def recovery_state(self) -> RecoveryState:
        return self._recovery.state()

    @command(collective=False)
    def warm_up(self, config: Config, seed: int) -> None:
        self._recovery.warm_up(config, seed)

    @command(carries_state=True)
    def restore_recovery_state(self, recovery_state: RecoveryState) -> None:
        self._recovery.restore(recovery_state)

    @command(carries_state=True)
    def restore_shards(self, recovery_state: RecoveryState, holders: set[int]) -> None:
        self._recovery.restore_shards(recovery_state, holders)

    @command(carries_state=True)
    def reconnect(self, state: State | None, progress: RankProgress) -> None:
        self._recovery.reconnect(state, progress)

    def close(self) -> None:
        self._writer.wait()
        self.context.comm.leave()
        self._live.prediction = None
        if self._live.current is not None:
            self._live.current.close()
        self._live.current = None

    def disconnect(self) -> None:
        """Leave the process group, which unblocks the other ranks."""
        self.context.comm.leave()
        self._live.prediction = None
        if self._live.current is not None:
            self._live.current.loop.disconnect()

    def _to_save(self) -> State:
        state = without_frozen(self.session, self._live.capture())
        return outline.with_plain_replicas(state) | {"non_finite": self.non_finite_weights()}

    def _part_of(self, value: Any) -> outline.Part:
        part = outline.split(value)
        is_first_copy = self.context.comm.rank < self.context.settings.num_shards
        return part if is_first_copy else part._replace(rows={})

    def _completed(self, state: State) -> State:
        if by_rank := state.get(folder.RANK_STATES):
            state = with_rank_states(state, [RankState(*own) for own in by_rank])
            state[folder.RANK_STATES] = None  # the key stays, to mark a state from a folder
        return with_frozen(self.session, rewind_if_incomplete(migrated(state)))

    def _info(self) -> SessionInfo:
        session = self.session
        return SessionInfo(
            list(session.validation),
            session.loop.schedulers.is_frequency_guessed,
            near_misses(self.context.settings, session.config, session.keys_read),
            warning_of_long_schedule(session),
        )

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
        replaced = {key: view[key] for key in ("optimizers", "attributes")}
        before = snapshot(view | dict.fromkeys(replaced)) | replaced
        try:
            self.session.drop_optimizer_state()  # or a GPU would hold the moments twice
            restore(self.session, state)
            self.context.comm.barrier()  # fails if any worker has failed
        except BaseException:
            restore(self.session, before)
            raise
