"""The commands that a worker runs. Each is collective unless its decorator says otherwise."""

import contextlib
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import nn

from distrain.checkpoint import folder, outline, preprocessors, ranks
from distrain.checkpoint.export import Key as WeightKey
from distrain.checkpoint.export import tensors_of
from distrain.checkpoint.folder_writer import FolderWriter
from distrain.checkpoint.format import State
from distrain.checkpoint.snapshot import device_view, host_view, snapshot
from distrain.commands import command
from distrain.config import MISSING, Config, Key, changed_keys, merge, nested, to_storable, value_at
from distrain.config_reads import untracked
from distrain.constants import BATCH_SIZE
from distrain.context import WorkerContext
from distrain.data.reader import Position
from distrain.distributed.communicator import Communicator
from distrain.metrics.log_buffer import Entry, LogBuffer
from distrain.metrics.progress import ProgressCallback
from distrain.metrics.reduction import Result
from distrain.metrics.step_log import StepMetricsLog
from distrain.metrics.timers import Timers
from distrain.operator import has_custom_loop
from distrain.session import export, shapes
from distrain.session.frozen import without_frozen
from distrain.session.halving import Halving, Purpose
from distrain.session.live import LiveSession
from distrain.session.loaders import GivenData
from distrain.session.models import copy_without_hooks, recipe_of
from distrain.session.origin import keys_that_differ
from distrain.session.prediction import Piece, Prediction, Task, source_checksum
from distrain.session.recovery import RankProgress, Recovery, RecoveryState, WorkerStatus
from distrain.session.schedule_length import find_long_schedule
from distrain.session.session import Session
from distrain.session.unread_keys import KeyReport, report_of
from distrain.session.validation import validate
from distrain.settings import Settings
from distrain.state.digest import config_digests


class SessionInfo(NamedTuple):
    """What the trainer needs to know about a new session."""

    validation_sets: list[str | None]  # None stands for one without a name
    keys: KeyReport
    long_schedule: str | None


class TrainingStatus(NamedTuple):
    position: Position
    batches_per_epoch: int | None
    awaits_metric: bool
    stepped_mid_epoch: str | None
    is_divisible: bool
    accumulate_batches: int
    has_diverged: bool

    @property
    def progress(self) -> float:
        """Epochs done, as a fraction. Without a length, the earlier epochs' mean is assumed."""
        epoch, batch = self.position.epoch, self.position.batch
        length = self.batches_per_epoch or (epoch and (self.position.global_batch - batch) / epoch)
        return epoch + (batch / max(length, batch + 1) if length else 0.0)

    def step_after(self, epochs: int) -> int | None:
        """The step with which that epoch will end, if the loader has a length."""
        position, length, size = self.position, self.batches_per_epoch, self.accumulate_batches
        if not length:
            return None
        later = (epochs - position.epoch - 1) * math.ceil(length / size)
        return position.global_step + math.ceil((length - position.batch) / size) + later


class Worker:
    """One rank, as the runtime sees it."""

    def __init__(self, settings: Settings, device: torch.device, comm: Communicator) -> None:
        self.context = WorkerContext(
            settings, device, comm, Timers(device), LogBuffer(), StepMetricsLog()
        )
        self.on_progress: ProgressCallback | None = None
        self.has_tuned_allocator = False
        self._live = LiveSession(self.context)
        self._recovery = Recovery(self._live)
        self._writer = FolderWriter(comm)

    @property
    def session(self) -> Session:
        return self._live.session

    @command(replaces_state=True)
    def start(self, config: Config, seed: int, changed: set[Key]) -> SessionInfo:
        """Start from scratch. The loaders are kept, unless they depend on a key in ``changed``."""
        self._writer.wait()  # since a checkpoint may be read next
        self._recovery.forget()
        self._live.build(config, seed, changed)
        return self._info()

    def remember_initial_weights(self) -> None:
        self._live.remember_initial_weights()

    @command(has_timeout=True)
    def train(
        self, num_steps: int | None, profile: bool, info: dict[str, Any], log_every: int | None
    ) -> Result:
        self.context.timers.reset(profile)
        self._live.collect_garbage()
        session = self.session
        # A step with several updates cannot be rolled back if a worker dies between them.
        is_at_risk = has_custom_loop(session.operator) and len(session.components.optimizers) > 1
        is_at_risk &= self.context.comm.size > 1
        self._live.state_before_call = snapshot(self._live.capture()) if is_at_risk else None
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
        num_gathered: int | None,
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
            result = validate(session, loader, num_steps, info, ema, num_gathered)
            return self._profiled(result, profile)

    @command(has_timeout=True)
    def predict(
        self, data: GivenData | None, start: Position, limit: int, ema: bool, task: Task
    ) -> Piece:
        """The outputs of the next batches. Without ``data``, it goes on with the open loader."""
        prediction, self._live.prediction = self._live.prediction, None
        if data is not None:
            if prediction is not None:
                prediction.close()
            loader = self.session.distribute(data, is_ordered=True)
            prediction = Prediction(self.session, loader, start)
        assert prediction is not None
        try:
            piece = prediction.next_piece(limit, ema, task)
            self._live.prediction = None if piece.is_last else prediction
        finally:
            if self._live.prediction is None:
                prediction.close()
        return piece

    @command(has_timeout=True)
    def halve_micro_batches(self, purpose: Purpose) -> Halving:
        return self.session.micro_batching.halve(purpose)

    def prediction_source(self, ema: bool) -> int:
        return source_checksum(self.session, self._live.capture(), ema)

    @command(collective=False)
    def long_schedule(self, epochs: int) -> str | None:
        return find_long_schedule(self.session, epochs)

    @command(collective=False)
    def update_scheduler(self, metric: Any) -> None:
        self.session.step.updater.schedulers.step_manually(metric)

    @command(collective=False)
    def step_plateaus(self, result: Result, goal: tuple[str, str] | None) -> None:
        self.session.step.updater.schedulers.step_plateaus(result, goal)

    @command(has_timeout=True)
    def apply(self, fn: Callable[[], Any]) -> Any:
        return fn()

    @command(has_timeout=True)
    def apply_to_operator(self, fn: Callable[[Any], Any]) -> Any:
        with self.session.step.strategy.running_models(self.session.components.models):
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
        own = ranks.own_entries(state, rank)
        contents = folder.contents_of(state, own, rank, self._is_first_copy())
        self._writer.write(contents, locations, in_background, is_shared)

    def finish_writing(self) -> bool:
        """Return false if a worker was replaced before it had written its file."""
        return self._writer.finish()

    @command(collective=False)
    def sees(self, location: str) -> bool:
        return folder.sees(location)

    def own_entries(self) -> State:
        """What this rank holds for itself."""
        own: State = snapshot(ranks.own_entries(self._live.capture(), self.context.comm.rank))
        return own

    @command(collective=False)
    def status(self) -> TrainingStatus:
        session = self.session
        return TrainingStatus(
            session.step.position,
            session.training.reader.num_batches_left(Position()),
            session.step.updater.schedulers.awaits_metric,
            session.step.updater.schedulers.stepped_mid_epoch,
            session.loop.is_divisible,
            self.context.settings.accumulate_batches,
            session.step.updater.monitor.has_diverged,
        )

    def collect_logs(self, keep_going: bool) -> list[Entry]:
        return self.context.log_buffer.collect(keep_going and self.context.comm.rank == 0)

    @command(collective=False)
    def copy_models(
        self, to_cpu: bool, ema: bool, left_out: Collection[WeightKey] = ()
    ) -> list[nn.Module]:
        session, models = self.session, self.session.components.models
        tensors = tensors_of([model.state_dict(keep_vars=True) for model in models if left_out])
        with session.averaged(ema):
            first_dropped = session.models.first_operator_hook_id
            return copy_without_hooks(models, first_dropped, to_cpu, [tensors[k] for k in left_out])

    @command(collective=False)
    def export_layout(self) -> export.Layout:
        return export.layout_of(self.session)

    @command(collective=False, carries_state=True)
    def whole_rows(self, spans: list[export.Span], ema: bool) -> list[torch.Tensor | None]:
        return export.own_rows(self.session, spans, ema, with_whole=True)

    @command(carries_state=True)
    def shard_rows(self, spans: list[export.Span], ema: bool) -> list[torch.Tensor | None]:
        if not self._is_first_copy():
            return [None] * len(spans)
        return export.own_rows(self.session, spans, ema, with_whole=self.context.comm.rank == 0)

    @command(collective=False)
    def preprocessor_files(self) -> preprocessors.Files:
        return preprocessors.held_by([self.session.loaders.train, self.session.loaders.validation])

    @command(collective=False)
    def model_recipe(
        self, ema: bool, left_out: Collection[WeightKey] = ()
    ) -> tuple[Config, list[Any]]:
        session, weights_of = self.session, self.session.step.strategy.model_state
        copied = snapshot if session.swaps_weights(ema) else host_view
        with session.averaged(ema):
            recipes = copied(
                [
                    recipe_of(
                        model, weights_of(model), [name for i, name in left_out if i == index]
                    )
                    for index, model in enumerate(session.components.models)
                ]
            )
        return merge(session.config, session.loaders.written), recipes

    @command(carries_state=True)
    def model_recipe_part(
        self, ema: bool, left_out: Collection[WeightKey] = ()
    ) -> tuple[Config, outline.Part]:
        config, recipes = self.model_recipe(ema, left_out)
        return config, self._part_of(recipes)

    @command(carries_state=True, replaces_state=True)
    def load(self, state: State) -> None:
        self._recovery.forget()
        self._live.load(state)

    @command(carries_state=True, replaces_state=True)
    def load_with_edits(
        self, state: State, config: Config, stale: set[Key], same_run: str | None
    ) -> tuple[list[str], SessionInfo]:
        self._recovery.forget()
        return self._live.resume(state, config, stale, same_run), self._info()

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
        state = self._live.completed(state)
        self.session.drop_optimizer_state()
        if stale is None and not mutated:
            self.load(state)
        else:
            self._live.patch(config, stale or set(), state)
        return mutated, self._info()

    def shapes_with(self, key: Key, value: Any) -> Any:
        return shapes.shapes_with(self._live, key, value)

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
        self._live.reconfigure(config, changed)
        return self._info()

    def key_report(self) -> KeyReport:
        return report_of(self.session)

    def unread(self, keys: set[Key]) -> set[Key]:
        """Those of ``keys`` that no creator or operator has made use of so far."""
        return self._live.effects.unused(self.session, keys)

    @command(collective=False)
    def take_back_step(self) -> bool:
        """Undo what a failed step has done to the variables. Return whether the state is whole."""
        self.session.variables.undo_unfinished_step()
        return self.session.loop.can_resume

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
    def resume(self, recovery_state: RecoveryState, holders: set[int]) -> None:
        self._recovery.resume(recovery_state, holders)

    @command(carries_state=True)
    def reconnect(self, state: State | None, progress: RankProgress) -> None:
        self._recovery.reconnect(state, progress)

    def close(self) -> None:
        self._writer.wait()
        self.context.comm.leave()
        self._live.close()

    def disconnect(self) -> None:
        """Leave the process group, which unblocks the other ranks."""
        self.context.comm.leave()
        self._live.prediction = None
        if self._live.current is not None:
            self._live.current.disconnect()

    def _to_save(self) -> State:
        state = without_frozen(self.session, self._live.capture())
        return outline.with_plain_replicas(state) | {"non_finite": self.non_finite_weights()}

    def _part_of(self, value: Any) -> outline.Part:
        part = outline.split(value)
        return part if self._is_first_copy() else part._replace(rows={})

    def _is_first_copy(self) -> bool:
        return self.session.step.strategy.replica_ranks[0] == self.context.comm.rank

    def _info(self) -> SessionInfo:
        session = self.session
        return SessionInfo(
            list(session.validation),
            report_of(session),
            find_long_schedule(session),
        )

    def _profiled(self, result: Result, profile: bool) -> Result:
        if profile:
            fast_paths = {"allocator": self.has_tuned_allocator} | self.session.fast_paths()
            result["profile"] = self.context.timers.summary() | {
                "gradient_sync": self.session.step.strategy.name,
                "fast_paths": [name for name, is_on in fast_paths.items() if is_on],
            }
        return result
