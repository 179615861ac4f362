"""Drive a group of workers through one run."""

import contextlib
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch import nn

from distrain.checkpoint import PathLike, outline
from distrain.checkpoint.format import State, check_format, run_id_of
from distrain.checkpoint.snapshot import snapshot
from distrain.config import Config, Key, changed_keys, copy_config
from distrain.distributed.rng import draw_seed
from distrain.errors import ArgumentError, CheckpointError, RunError
from distrain.metrics.log_buffer import Entry
from distrain.metrics.meters import to_plain
from distrain.metrics.progress import ProgressCallback
from distrain.metrics.reduction import Result
from distrain.metrics.tokens import with_perplexity
from distrain.runtime import prediction
from distrain.runtime.config_changes import config_to_resume, stored_changes
from distrain.runtime.export import Export
from distrain.runtime.failures import RayNeeded, StateLost
from distrain.runtime.group import WorkerGroup, trial_resources
from distrain.runtime.key_check import KeyCheck
from distrain.runtime.launchers.choice import create_group, with_launched_size
from distrain.runtime.results import RankResults, join_sets
from distrain.runtime.retries import DEFAULT_RETRIES, Retries
from distrain.runtime.stores import CheckpointStore, Stores
from distrain.runtime.validation import Validations
from distrain.session.loaders import GivenData
from distrain.session.models import rebuild_models
from distrain.session.resume import another_run
from distrain.settings import Settings, config_as_dict
from distrain.worker import TrainingStatus, Worker

T = TypeVar("T")

_AFTER_NON_FINITE = {
    "warn": 'Training goes on. To leave such updates out, pass on_nan="skip"; to stop, "raise".',
    "skip": "The update was skipped. Further ones are only counted, in `skipped_steps`.",
}


class Controller:
    """Owns a run's config, seed, run id and workers.

    ``TorchTrainer``, ``fit`` and the Tune adapter reach the workers through it.
    """

    def __init__(self, settings: Settings, config: Any) -> None:
        is_trial = trial_resources.get() is not None
        self.settings = replace(with_launched_size(settings), is_trial=is_trial)
        self.settings.check_shard_size()
        self._config = self._given_config = self.settings.checked_config(config)
        self._seed = self._new_seed()
        self.run_id: str | None = None
        self.validation_sets: list[str | None] = []
        self._has_warned = False  # of a value that is not finite
        self._last_saved: str | None = None
        self._failed_call: Retries | None = None
        self.num_changes = 0  # by update_scheduler and reconfigure
        self.unsaved_fit: Any = None  # what a fit has failed to save, for the next one
        self._validations = Validations()
        self._group: WorkerGroup | None = None
        owner = weakref.proxy(self)  # no cycle, so that dropping a trainer ends its workers
        self.stores = Stores(
            lambda: owner.group,
            lambda: stored_changes(owner._given_config, owner._config),
            self.settings,
        )
        self.keys = KeyCheck(lambda: owner._call(Worker.key_report), lambda k: owner.unread(k))
        try:
            self._start_workers(self.settings)
        except RayNeeded:
            self._start_workers(replace(self.settings, launcher="ray"))

    @property
    def config(self) -> Config:
        config: Config = copy_config(self._config)
        return config

    @property
    def group(self) -> WorkerGroup:
        if self._group is None:
            raise RunError("This trainer has been shut down.")
        return self._group

    @property
    def num_workers(self) -> int:
        return self.settings.max_workers if self._group is None else self._group.num_workers

    @property
    def has_validation(self) -> bool:
        return bool(self.validation_sets)

    @property
    def shows_progress(self) -> bool:
        return bool(self.settings.use_tqdm) and self.group.is_leader

    def train(
        self,
        num_steps: int | None,
        profile: bool = False,
        info: dict[str, Any] | None = None,
        max_retries: int = DEFAULT_RETRIES,
        on_progress: ProgressCallback | None = None,
        log_every: int | None = None,
    ) -> RankResults:
        with self._explaining_lost_state():
            retries = self._failed_call = Retries(self.group, max_retries)
            segments = retries.train(num_steps, profile, info or {}, log_every, on_progress)
        self.keys.after("train")
        self._failed_call = None
        results = RankResults(segments)
        if found := results.non_finite():
            self._warn_once(f"{found} {_AFTER_NON_FINITE[self.settings.on_nan]}")
        return results

    def salvage(self, has_all_workers: bool) -> RankResults:
        """After ``train`` has raised: return to its last finished step, and give its results."""
        call, self._failed_call, group = self._failed_call, None, self.group
        if not group.awaits_workers and (drift := group.call_leader(Worker.drift)):
            raise RunError(drift)
        segments = [] if call is None else call.finished_part()
        if segments is not None and not group.awaits_workers:
            command = Worker.take_back_step
            is_together = has_all_workers and not group.is_lost
            if not all(group.call_all(command) if is_together else [group.call_leader(command)]):
                segments = None
        if segments is None:
            raise RunError("The run stands at half a step.")
        return RankResults(segments)

    def validate(
        self,
        num_steps: int | None,
        profile: bool,
        info: dict[str, Any],
        data: Any,
        ema: bool | None,
        is_reduced: bool,
    ) -> list[Result]:
        """One result, or else each rank's."""
        if data is None and not self.has_validation:
            raise ArgumentError(
                "There is no validation loader. Have data_creator return (training, validation), "
                "or pass one to self.register_data."
            )
        given, ema = data is not None and self._given(data), self._uses_ema(ema)
        by_set = []
        names = [None] if given else self.validation_sets
        for name in names:
            own = info if name is None else {"validation_set": name} | info
            run = partial(self._validate_set, given or name, num_steps, profile, own, ema)
            key = None if given else (name, num_steps, self.group.num_workers, repr(self._config))
            reduced = [self._validations.reduced(run, key)] if is_reduced else None
            by_set.append(list(map(with_perplexity, reduced or RankResults([run(None)]).by_rank())))
        self.keys.after("validate")
        by_rank = zip(*by_set, strict=True)
        return [join_sets(dict(zip(names, own, strict=True))) for own in by_rank]

    def _validate_set(self, *arguments: Any) -> list[Result]:
        with self._explaining_lost_state():
            found: list[Result] = self._call(Worker.validate, *arguments)
        return found

    def predict(self, data: Any, out: PathLike | None, ema: bool | None) -> Any:
        given, ema = self._given(data), self._uses_ema(ema)
        with self._explaining_lost_state():
            if out is None:
                out = prediction.predict(self.group, given, ema)
            else:
                prediction.predict_to(out, self.group, given, ema)
        self.keys.after("predict")
        return out

    def check_schedule(self, epochs: int) -> None:
        if reason := self.group.call_leader(Worker.long_schedule, epochs):
            raise ArgumentError(reason)

    def status(self) -> TrainingStatus:
        return self.group.call_leader(Worker.status)

    def update_scheduler(self, metric: Any) -> None:
        Retries(self.group).once(Worker.update_scheduler, to_plain(metric))
        self.num_changes += 1

    def step_plateaus(self, result: Result, goal: tuple[str, str] | None) -> None:
        """After a validation: those that nothing has stepped since training."""
        if self.status().awaits_metric:
            numbers = {str(k): to_plain(v) for k, v in result.items() if isinstance(v, int | float)}
            Retries(self.group).once(Worker.step_plateaus, numbers, goal)

    def apply(self, fn: Callable[[], T]) -> list[T]:
        return self.group.call_all(Worker.apply, fn)

    def apply_to_operators(self, fn: Callable[[Any], T]) -> list[T]:
        return self.group.call_all(Worker.apply_to_operator, fn)

    def collect_logs(self, keep_going: bool) -> list[Entry]:
        """What rank 0's operator has logged since the last call with ``keep_going``."""
        return self._call(Worker.collect_logs, keep_going)[0]

    def copy_models(self, to_cpu: bool, ema: bool | None = None) -> list[nn.Module]:
        ema = self._uses_ema(ema)
        if self.settings.num_shards > 1:
            if not to_cpu:
                raise ArgumentError(
                    "A sharded model is gathered on the CPU, so to_cpu must be True."
                )
            configs, parts = zip(*self._call(Worker.model_recipe_part, ema), strict=True)
            return rebuild_models(self.settings, configs[0], outline.join(parts)[0])
        try:
            return self.group.call_leader(Worker.copy_models, to_cpu, ema)
        except ArgumentError:  # torch refuses to pickle some modules, such as parametrized ones
            return rebuild_models(self.settings, *self.group.call_leader(Worker.model_recipe, ema))

    def export(self, folder: PathLike, ema: bool | None) -> None:
        Export(self.group, self.settings, self._uses_ema(ema)).write(folder)

    def state_dict(self) -> State:
        state: State = snapshot(self.stores.files.gather())
        return state

    def save(self, path: PathLike, store: CheckpointStore, metadata: Mapping[str, Any]) -> None:
        if store is self.stores.folders:  # whose workers may still be writing
            self.stores.wait()
        step = store.save(path, metadata)
        self._last_saved = f"step {step}, which is saved in {path}"

    def load(self, state: Any, source: PathLike) -> None:
        """Load with the state's settings, whatever the config says. ``source`` is for errors."""
        self._load(Worker.load, state, source)

    def resume(self, state: Any, source: PathLike, as_same_run: bool = False) -> None:
        """Go on with the values that the state's run had reached, except where they are edited.

        With ``as_same_run``, one with another seed, other data or other batches is refused.
        """
        with _naming(source):
            check_format(state)
            config = config_to_resume(state, self._given_config, self._config, as_same_run)
        config, seed = self.settings.checked_config(config), state.get("seed", self._seed)
        if as_same_run and self.settings.seed not in (None, seed):
            raise another_run(str(source), f"its seed is {seed}, and not {self.settings.seed}")
        stale, same_run = changed_keys(self._config, config), str(source) if as_same_run else None
        edits, info = self._load(Worker.load_with_edits, state, source, config, stale, same_run)
        self.validation_sets = info.validation_sets
        self._adopt(config, seed)
        if self.drops_average(state):
            edits = [*edits, "`ema_decay`"]
        if edits and self.group.is_leader:
            print(f"Changed since {source}, and in effect from here: {', '.join(edits)}.")

    def drops_average(self, state: Any) -> bool:
        has_average = isinstance(state, Mapping) and any(state.get("ema") or ())
        return has_average and self.settings.ema_decay is None

    def count_as_given(self, config: Any) -> None:
        """For a trial, whose searched values are changes to the config that all trials share."""
        self._given_config = copy_config(config_as_dict(config))

    def load_under_config(self, state: Any, source: PathLike, config: Config | None) -> set[Key]:
        """Load what was learned, under the live config or a new trial's. Return what differs."""
        stale = None
        if config is None:
            config = self._config
        else:
            config = self.settings.checked_config(config)
            stale = changed_keys(self._config, config)
        mutated, info = self._load(Worker.load_under_config, state, source, config, stale)
        self.validation_sets = info.validation_sets
        self._adopt(config, state["seed"])
        return mutated

    def reconfigure(self, config: Config) -> set[Key]:
        """Go on under another config. Return the keys that have changed."""
        config = self.settings.checked_config(config)
        changed = changed_keys(self._config, config)
        infos = self._call(Worker.reconfigure, config, changed)
        self.validation_sets = infos[0].validation_sets
        self._adopt(config, self._seed)
        self.num_changes += 1
        self.keys.note_change(changed, [info.keys for info in infos])
        return changed

    def shapes_with(self, key: Key, value: Any) -> Any:
        """A digest of the shapes that the weights would have under this value."""
        return self._call(Worker.shapes_with, key, value)[0]

    def unread(self, keys: set[Key]) -> set[Key]:
        """Those of ``keys`` that nothing has read on any rank."""
        return keys and set.intersection(*self._call(Worker.unread, keys))

    def written_config(self) -> Config:
        return self.group.call_leader(Worker.written_config)

    def begin_run(self, run_id: str) -> None:
        self.run_id = run_id

    def restart(self) -> None:
        """Begin the same run afresh, on new workers if all have died."""
        self._call(Worker.start, self._config, self._seed, set())
        self.unsaved_fit = None

    def remember_initial_weights(self) -> None:
        """Prepare for ``start_over``."""
        self._call(Worker.remember_initial_weights)

    def start_over(self, config: Config) -> None:
        """Begin a new run with another config, on the same workers."""
        config, seed = self.settings.checked_config(config), self._new_seed()
        infos = self._call(Worker.start, config, seed, changed_keys(self._config, config))
        self.validation_sets, self._has_warned = infos[0].validation_sets, False
        self._adopt(config, seed)
        self.keys.begin([info.keys for info in infos])
        self.remember_initial_weights()

    def announce(self, error: Exception) -> None:
        """Under torchrun, have the other processes raise it too, and not wait for this one."""
        if self._group is not None:
            self._group.announce(error)

    def shutdown(self, force: bool = False) -> None:
        group, self._group = self._group, None
        if group is not None and self._finalizer.detach():
            group.shutdown(force)

    def _start_workers(self, settings: Settings) -> None:
        group = self._group = create_group(settings)
        self._finalizer = weakref.finalize(self, _end_group, group, os.getpid())
        try:
            seed = group.read_once(lambda: self._seed)
            info, *others = group.call_all(Worker.start, self._config, seed, set())
            self.keys.begin([own.keys for own in (info, *others)])
            self.validation_sets = info.validation_sets
            if info.long_schedule is not None:
                raise ArgumentError(info.long_schedule)
            self._adopt(self._config, seed)
        except BaseException:
            self.shutdown(force=True)
            raise

    def _given(self, data: Any) -> GivenData:
        given = GivenData(data, is_copied=not self.group.runs_the_script)
        given.check()
        return given

    def _uses_ema(self, ema: bool | None) -> bool:
        if ema not in (None, True, False):
            raise ArgumentError(f"ema must be True, False or None, not {ema!r}.")
        if ema and self.settings.ema_decay is None:
            raise ArgumentError("ema=True needs a trainer that was built with ema_decay.")
        return self.settings.ema_decay is not None and ema is not False

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, stacklevel=4)

    def _adopt(self, config: Config, seed: int) -> None:
        self._config, self._seed = config, seed
        self.group.keep_warm(config, seed)

    def _new_seed(self) -> int:
        return draw_seed() if self.settings.seed is None else int(self.settings.seed)

    def _call(self, command: Callable[..., T], *args: Any) -> list[T]:
        return Retries(self.group).repeat(command, *args)

    def _load(self, command: Callable[..., T], state: Any, source: PathLike, *args: Any) -> T:
        retries = Retries(self.group)
        with _naming(source):
            check_format(state)
            result = retries.repeat(command, dict(state), *args)[0]
        self.run_id, self.unsaved_fit = run_id_of(state), None
        return result

    @contextlib.contextmanager
    def _explaining_lost_state(self) -> Iterator[None]:
        try:
            yield
        except StateLost as loss:
            since = self._last_saved or "it was built or loaded"
            raise StateLost(
                f"{loss.why} What this trainer has learned since {since} is lost. Load a "
                "checkpoint to go on; fit(run_dir=...) does that by itself.",
                loss.why,
                loss.step,
            ) from None


@contextlib.contextmanager
def _naming(source: PathLike) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {source}. {error}") from error.__cause__


def _end_group(group: WorkerGroup, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked process that has inherited the trainer
        group.shutdown()
