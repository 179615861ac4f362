"""TorchTrainer: checks its arguments, then hands the work to its group of workers."""

import contextlib
import itertools
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, TypeVar

from distrain import checkpoint
from distrain.callbacks import Callback
from distrain.checkpoint import PathLike
from distrain.checkpoint.format import check_format
from distrain.config import Config, Key, changed_keys, copy_config, merge, name_keys
from distrain.distributed.rng import draw_seed
from distrain.engine.creators import check_signature
from distrain.engine.models import rebuilt
from distrain.engine.state import snapshot
from distrain.engine.worker import TrainingStatus, Worker
from distrain.errors import ArgumentError, CheckpointError, RunError
from distrain.fit.loop import Fit, checked_callbacks, goal_of, run_id_of
from distrain.fit.run_folder import RunFolder
from distrain.metrics.meters import to_plain
from distrain.metrics.progress import ProgressBar, ProgressCallback, is_interactive
from distrain.metrics.reduction import Result, join_calls, join_workers
from distrain.operator import TrainingOperator
from distrain.runtime.failures import StateLost
from distrain.runtime.group import WorkerGroup
from distrain.runtime.launchers import create_group
from distrain.runtime.launchers.spmd import as_launched
from distrain.runtime.retries import Retries, whole_state
from distrain.settings import Creator, Settings, check_count

T = TypeVar("T")


class TorchTrainer:
    """Trains one model on one or more data-parallel workers.

    docs/interface.md describes each keyword. Example::

        with TorchTrainer(
            model_creator=make_model,
            data_creator=make_loaders,
            optimizer_creator=torch.optim.AdamW,
            loss_creator=nn.CrossEntropyLoss,
            config={"lr": 1e-3},
            num_workers=2,
        ) as trainer:
            trainer.train()
            print(trainer.validate())
    """

    def __init__(
        self,
        *,
        model_creator: Creator,
        data_creator: Creator,
        optimizer_creator: Creator,
        loss_creator: Creator | None = None,
        scheduler_creator: Creator | None = None,
        metrics_creator: Creator | None = None,
        config: Mapping[str, Any] | None = None,
        training_operator_cls: type[TrainingOperator] | None = None,
        initialization_hook: Callable[[], Any] | None = None,
        num_workers: int | tuple[int, int] = 1,
        spare_workers: int = 0,
        num_cpus_per_worker: float = 1,
        use_gpu: bool | Literal["auto"] = "auto",
        num_gpus_per_worker: float | None = None,
        backend: str = "auto",
        scaling_config: Any = None,
        use_fp16: bool = False,
        precision: str | None = None,
        scheduler_step_freq: str | None = None,
        seed: int | None = None,
        accumulate_batches: int = 1,
        clip_grad_norm: float | None = None,
        compile: bool = False,
        sync_batchnorm: bool = False,
        timeout_s: float | None = None,
        use_tqdm: bool | None = None,
        wrap_ddp: bool = True,
        ddp_args: Mapping[str, Any] | None = None,
        add_dist_sampler: bool = True,
        serialize_data_creation: bool = True,
        fast_paths: bool = True,
        **unknown: Any,
    ) -> None:
        use_tqdm = is_interactive() if use_tqdm is None else use_tqdm
        keywords = {k: v for k, v in locals().items() if k not in ("self", "unknown")}
        self._settings = as_launched(checked_settings(keywords | unknown))
        self._config = self._settings.checked_config(config)
        self._run_id: str | None = None
        own_seed = self._new_seed()
        self._last_saved: str | None = None
        self._group: WorkerGroup | None = create_group(self._settings)
        self._finalizer = weakref.finalize(self, _end_group, self._group, os.getpid())
        try:
            seed = self._seed = self._workers.read_once(lambda: own_seed)
            facts = self._workers.call_all(Worker.start, self._config, seed, set())[0]
            self._has_validation = facts.has_validation
            self._workers.keep_warm(self._config, seed)
            if facts.is_frequency_guessed:
                warnings.warn(
                    "scheduler_step_freq is not set, so the scheduler steps after every batch. "
                    'Pass "batch", "epoch" or "manual".',
                    stacklevel=2,
                )
        except BaseException:
            self.shutdown(force=True)
            raise

    @classmethod
    def as_trainable(
        cls,
        override_tune_step: Callable[["TorchTrainer", dict[str, Any]], Result] | None = None,
        steps_per_iteration: int | None = None,
        **keywords: Any,
    ) -> Any:
        """A ``tune.Trainable`` subclass whose trials each run one trainer.

        Example::

            tune.run(TorchTrainer.as_trainable(**parts), config={"lr": tune.uniform(0.01, 0.1)})
        """
        from distrain.tuning.trainable import make_trainable

        return make_trainable(cls, keywords, override_tune_step, steps_per_iteration)

    @classmethod
    def as_train_loop(cls, **keywords: Any) -> Callable[[Config], None]:
        """A ``train_loop_per_worker`` for Ray Train, which runs ``config["epochs"]`` epochs.

        Example::

            loop = TorchTrainer.as_train_loop(**parts)
            ray.train.torch.TorchTrainer(loop, train_loop_config={"epochs": 10}, ...).fit()
        """
        from distrain.ray_train import make_train_loop

        return make_train_loop(cls, keywords)

    @property
    def config(self) -> Config:
        """A copy of the current config. ``reconfigure`` changes it."""
        config: Config = copy_config(self._config)
        return config

    @property
    def num_workers(self) -> int:
        """How many workers there are now."""
        return self._settings.max_workers if self._group is None else self._group.num_workers

    def train(
        self,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: bool = True,
        max_retries: int = 3,
        info: Mapping[str, Any] | None = None,
    ) -> Any:
        """Go on to the end of the epoch, or for ``num_steps`` batches if that comes first."""
        check_count("max_retries", max_retries, 0)
        arguments = _loop_arguments(num_steps, profile, info)
        with ProgressBar(self._shows_bar) as bar, self._explaining_total_loss():
            retries = Retries(self._workers, max_retries)
            stretches = retries.train(*arguments, bar.show if bar.is_shown else None)
        return _reported(stretches, reduce_results)

    def validate(
        self,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: bool = True,
        info: Mapping[str, Any] | None = None,
    ) -> Any:
        """Score the validation data from its start. Training's position is not disturbed."""
        arguments = _loop_arguments(num_steps, profile, info)
        with self._explaining_total_loss():
            results = Retries(self._workers).repeat(Worker.validate, *arguments)
        return _reported([results], reduce_results)

    def fit(
        self,
        epochs: int,
        *,
        run_dir: PathLike | None = None,
        checkpoint_every: int | None = None,
        callbacks: Sequence[Callback | Callable[["TorchTrainer", Result], Any]] = (),
        metric: str | None = None,
        mode: str = "min",
    ) -> list[Result]:
        """Train and validate until ``epochs`` are done in all, and return each epoch's result.

        With ``run_dir`` it logs, keeps the last checkpoint and the best by ``metric``, and resumes
        by itself: ``trainer.fit(20, run_dir="runs/first")``.
        """
        check_count("epochs", epochs, 1)
        if checkpoint_every is not None:
            check_count("checkpoint_every", checkpoint_every, 1)
            if run_dir is None:
                raise ArgumentError("checkpoint_every needs a run_dir to write to.")
        checked = checked_callbacks(callbacks)
        goal = goal_of(metric, mode, checked)
        folder = None if run_dir is None else RunFolder(run_dir, self._workers.is_leader)
        fit = Fit(self, folder, checkpoint_every, checked, goal)
        return fit.run(epochs, self._shows_bar)

    def update_scheduler(self, metric: Any = None) -> None:
        """Step the manual schedulers. Plateau schedulers get ``metric``."""
        Retries(self._workers).once(Worker.update_scheduler, to_plain(metric))

    def apply_all_workers(self, fn: Callable[[], T]) -> list[T]:
        """Call ``fn()`` on every worker, and return the results in rank order."""
        _check_function(fn, [])
        return self._workers.call_all(Worker.apply, fn)

    def apply_all_operators(self, fn: Callable[[Any], T]) -> list[T]:
        """Call ``fn(operator)`` on every worker, and return the results in rank order."""
        _check_function(fn, ["operator"])
        return self._workers.call_all(Worker.apply_to_operator, fn)

    def get_model(self, to_cpu: bool = True) -> Any:
        """A copy of the model with its current weights, or a list if there are several."""
        try:
            models = self._workers.call_leader(Worker.copy_models, to_cpu)
        except ArgumentError:  # torch refuses to pickle some modules, such as parametrized ones
            models = rebuilt(self._settings, *self._workers.call_leader(Worker.model_recipe))
        return models[0] if len(models) == 1 else models

    def state_dict(self) -> dict[str, Any]:
        """A snapshot on the CPU, from which ``load_state_dict`` resumes exactly."""
        state: dict[str, Any] = snapshot(whole_state(self._workers))
        return state

    def load_state_dict(self, state: Mapping[str, Any], blocking: bool = True) -> None:
        """Resume from a state. It always blocks, and if it fails the trainer is unchanged."""
        self._load(Worker.load, state, "the state")

    def save(self, path: PathLike) -> Any:
        """Write the state to one file, at a local path or an fsspec URL. Return ``path``."""
        state = whole_state(self._workers)
        self._workers.write_once(lambda: checkpoint.write(state, path))
        self._last_saved = f"step {state['position']['global_step']}, which is saved in {path}"
        return path

    def load(self, path: PathLike, *, weights_only: bool = True) -> None:
        """Resume from a file that ``save`` or RaySGD wrote.

        ``weights_only=False`` unpickles any object, and so runs whatever code the file holds.
        """
        state = self._workers.read_once(lambda: checkpoint.read(path, weights_only))
        self._load(Worker.load, state, path)

    def reconfigure(self, changes: Mapping[str, Any]) -> None:
        """Change the config of the live run: ``trainer.reconfigure({"lr": 0.01})``.

        Each setting becomes what a run begun with the new config would have by now, and all that
        was learned stays. If that cannot be done, nothing changes.
        """
        if not isinstance(changes, Mapping):
            raise ArgumentError(f"changes must be a dict, not {type(changes).__name__}.")
        config = self._settings.checked_config(merge(self._config, changes))
        changed = changed_keys(self._config, config)
        Retries(self._workers).repeat(Worker.reconfigure, config, changed)
        self._config = config
        self._workers.keep_warm(config, self._seed)
        if unread := self._unread(changed):
            warnings.warn(
                f"Nothing has read {name_keys(unread)} so far, so the change may have no effect.",
                stacklevel=2,
            )

    def shutdown(self, force: bool = False) -> None:
        """End the workers. ``force`` does not wait for them to tidy up."""
        group, self._group = self._group, None
        if group is not None and self._finalizer.detach():
            group.shutdown(force)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @property
    def _workers(self) -> WorkerGroup:
        if self._group is None:
            raise RunError("This trainer has been shut down.")
        return self._group

    @property
    def _shows_bar(self) -> bool:
        return bool(self._settings.use_tqdm) and self._workers.is_leader

    def _new_seed(self) -> int:
        return draw_seed() if self._settings.seed is None else int(self._settings.seed)

    def _load(self, command: Callable[..., T], state: Any, source: PathLike, *args: Any) -> T:
        workers = self._workers
        try:
            check_format(state)
            result = Retries(workers).repeat(command, dict(state), *args)[0]
        except CheckpointError as error:
            raise CheckpointError(f"Cannot load {source}. {error}") from error.__cause__
        self._run_id = run_id_of(state)
        return result

    @contextlib.contextmanager
    def _explaining_total_loss(self) -> Iterator[None]:
        try:
            yield
        except StateLost:
            since = self._last_saved or "it was built or loaded"
            raise StateLost(
                f"All workers have died or stalled. What this trainer has learned since {since} is "
                "lost. Load a checkpoint to go on; fit(run_dir=...) does that by itself."
            ) from None

    # The rest is for fit and the Tune adapter.

    def _train(self, num_steps: int | None, on_progress: ProgressCallback | None) -> Result:
        result: Result = _reported(
            Retries(self._workers).train(num_steps, False, {}, on_progress), True
        )
        return result

    def _status(self) -> TrainingStatus:
        return self._workers.call_leader(Worker.status)

    def _warn_of_unstepped_scheduler(self, where: str) -> None:
        if self._status().has_unstepped_scheduler:
            warnings.warn(
                f"A manual or plateau scheduler has not been stepped. Call "
                f"trainer.update_scheduler in {where}.",
                stacklevel=1,
            )

    def _prepare_to_start_over(self) -> None:
        Retries(self._workers).repeat(Worker.remember_initial_weights)

    def _start_over(self, config: Config) -> None:
        """Become a new trainer with another config, on the same workers."""
        config = self._settings.checked_config(config)
        changed = changed_keys(self._config, config)
        self._seed = self._new_seed()
        facts = Retries(self._workers).repeat(Worker.start, config, self._seed, changed)[0]
        self._workers.keep_warm(config, self._seed)
        self._config, self._has_validation = config, facts.has_validation
        self._prepare_to_start_over()

    def _load_under_config(self, state: Any, source: PathLike, config: Config | None) -> set[Key]:
        """Load what was learned, under the live config or a new trial's. Return what differs."""
        stale = None
        if config is None:
            config = self._config
        else:
            config = self._settings.checked_config(config)
            stale = changed_keys(self._config, config)
        mutated = self._load(Worker.load_under_config, state, source, config, stale)
        self._config, self._seed = config, state["seed"]
        self._workers.keep_warm(config, self._seed)
        return mutated

    def _unread(self, keys: set[Key]) -> set[Key]:
        return keys and set.intersection(*Retries(self._workers).repeat(Worker.unread, keys))


def checked_settings(keywords: Mapping[str, Any]) -> Settings:
    settings = Settings.from_keywords(keywords)
    kind = settings.training_operator_cls
    if kind is not None and not (isinstance(kind, type) and issubclass(kind, TrainingOperator)):
        raise ArgumentError(
            f"training_operator_cls must be a subclass of distrain.TrainingOperator, not {kind!r}."
        )
    return settings


def _loop_arguments(
    num_steps: Any, profile: bool, info: Any
) -> tuple[int | None, bool, dict[str, Any]]:
    if num_steps is not None:
        check_count("num_steps", num_steps, 1)
    if not isinstance(info, Mapping | None):
        raise ArgumentError(f"info must be a dict, not {type(info).__name__}.")
    return num_steps and int(num_steps), profile, dict(info or {})


def _reported(stretches: list[list[Result]], reduce_results: bool) -> Any:
    if reduce_results:
        return join_calls([join_workers(results) for results in stretches])
    by_rank = itertools.zip_longest(*stretches)
    return [join_calls([join_workers([r]) for r in results if r]) for results in by_rank]


def _check_function(function: Any, arguments: list[str]) -> None:
    if not callable(function):
        raise ArgumentError(f"fn must be a function, not {type(function).__name__}.")
    check_signature("fn", function, arguments)


def _end_group(group: WorkerGroup, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked process that has inherited the trainer
        group.shutdown()
