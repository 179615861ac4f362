"""TorchTrainer: checks its arguments, then hands the work to its controller."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, TypeVar, overload

from torch import nn

from distrain.callbacks import Callback
from distrain.checkpoint import PathLike
from distrain.compat import raysgd
from distrain.config import Config, merge
from distrain.errors import ArgumentError, CheckpointError
from distrain.fit.loop import Fit
from distrain.fit.options import FitOptions
from distrain.loggers import Logger
from distrain.metrics.progress import ProgressBar, is_interactive
from distrain.metrics.reduction import Result
from distrain.operator import TrainingOperator
from distrain.runtime.controller import Controller
from distrain.session.creators import check_signature
from distrain.settings import Creator, Settings, check_count

if TYPE_CHECKING:
    from distrain.check.report import Findings
    from distrain.tuning.trainable import TorchTrainable

T = TypeVar("T")
PathT = TypeVar("PathT", bound=PathLike)


class TorchTrainer:
    """Trains a model on one or more data-parallel workers.

    Example::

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

    Args:
        model_creator: ``(config)`` to a module, or to a list of them.
        data_creator: ``(config)`` to a training loader, or to ``(training, validation)``.
            ``validation`` may be a dict of loaders by name.
        optimizer_creator: ``(model, config)`` to one or more optimizers, or an optimizer class,
            which gets the config's keys that it names.
        loss_creator: ``(config)`` to a loss function, or a loss class. A model that returns its
            own ``loss`` needs none.
        scheduler_creator: ``(optimizer, config)`` to one or more schedulers, or a class. It
            may also take ``updates_per_epoch``.
        metrics_creator: ``(config)`` to a dict of torchmetrics metrics, or of functions
            ``(outputs, targets)`` that get the whole validation set.
        config: Passed to every creator. ``config[BATCH_SIZE]`` is the global batch size.
        training_operator_cls: A subclass of ``TrainingOperator``, for a step of your own.
            If its ``setup`` calls ``register``, no creators are needed.
        initialization_hook: Run first on each worker, without arguments.
        num_workers: The world size, or ``(min, max)`` for an elastic group.
        spare_workers: Idle workers that are ready to replace a dead one.
        launcher: ``"local"`` for child processes, or ``"ray"`` for actors. ``"auto"`` runs one
            worker in this process, joins those of torchrun, srun or Ray Train, takes Ray if the
            program uses it, and otherwise is ``"local"``.
        num_cpus_per_worker: Sets torch's threads, and what is reserved on Ray.
        use_gpu: ``"auto"`` uses GPUs if there are any.
        num_gpus_per_worker: One by default. A fraction lets workers share a GPU.
        backend: ``"gloo"`` or ``"nccl"``. ``"auto"`` takes NCCL for whole GPUs.
        scaling_config: A ``ray.train.ScalingConfig``, in place of the workers' number and
            resources.
        use_fp16: The same as ``precision="fp16"``.
        precision: ``"fp32"``, or mixed precision in ``"fp16"`` or ``"bf16"``. Left out, it
            follows the weights. ``"bf16-true"`` trains bf16 weights without copies in fp32.
        scheduler_step_freq: ``"batch"``, ``"epoch"`` or ``"manual"``. Required, unless the
            scheduler clearly counts updates or follows a metric.
        seed: Fixes the initial weights, the data's order and dropout. Left out, it is drawn.
        accumulate_batches: How many batches make one optimizer step.
        micro_batch_size: The most samples that a worker puts through the model at once. The step
            stays the same. Left out: its whole share, or less once memory has run out.
        clip_grad_norm: The largest norm of the global, unscaled gradient.
        compile: Runs the models through ``torch.compile``.
        sync_batchnorm: Converts BatchNorm layers to ``SyncBatchNorm``. GPUs only.
        timeout_s: The longest wait for a worker that lags or is frozen (1,800 s if left out), or
            for resources (30 s).
        use_tqdm: Shows a progress bar. Left out: on a terminal or in a notebook.
        wrap_ddp: ``False`` leaves gradient sync to your operator.
        ddp_args: Keywords for ``DistributedDataParallel``. Any dict selects DDP. Those that
            would change the result and cannot be applied are refused, and mere hints are ignored.
        add_dist_sampler: ``False`` if the loaders are already split by rank.
        serialize_data_creation: One worker on each host runs ``data_creator`` before the others,
            so that downloads do not collide.
        fast_paths: ``False`` turns off the optimisations in docs/performance.md.
        deterministic: Use only deterministic kernels, which equal bits need on a GPU.
        ema_decay: Keep an exponential moving average of the weights, for validation, ``predict``,
            ``get_model`` and ``export``.
        save_frozen: ``False`` leaves frozen weights out of checkpoints, as long as they are still
            as ``model_creator`` made them.
        on_nan: For a loss or gradient that is not finite: ``"skip"`` the update, ``"raise"``
            before it, or ``"warn"`` once and make it.
        strategy: ``"fsdp"`` shards weights, gradients and optimizer state over the workers.
        shard_size: How many workers share one copy under FSDP. By default all.
        block_classes: The modules that are sharded, checkpointed and compiled one by one.
        fsdp_args: Keywords for ``fully_shard``.
        activation_checkpointing: Recompute the blocks in backward, to save memory.

    Raises:
        ArgumentError: A keyword, or what a creator returned, cannot be used.
        ResourceError: The CPUs or GPUs are not to be had.
        WorkerError: A creator has raised.
    """

    def __init__(
        self,
        *,
        model_creator: Creator | None = None,
        data_creator: Creator | None = None,
        optimizer_creator: Creator | None = None,
        loss_creator: Creator | None = None,
        scheduler_creator: Creator | None = None,
        metrics_creator: Creator | None = None,
        config: Any = None,
        training_operator_cls: type[TrainingOperator] | None = None,
        initialization_hook: Callable[[], Any] | None = None,
        num_workers: int | tuple[int, int] = 1,
        spare_workers: int = 0,
        launcher: Literal["auto", "local", "ray"] = "auto",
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
        micro_batch_size: int | None = None,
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
        deterministic: bool = False,
        ema_decay: float | None = None,
        save_frozen: bool = True,
        on_nan: Literal["warn", "skip", "raise"] = "skip",
        strategy: Literal["replicated", "fsdp"] = "replicated",
        shard_size: int | None = None,
        block_classes: Sequence[type | str] | None = None,
        fsdp_args: Mapping[str, Any] | None = None,
        activation_checkpointing: bool = False,
        **unknown: Any,
    ) -> None:
        use_tqdm = is_interactive() if use_tqdm is None else use_tqdm
        # A copy, since a debugger or a coverage tool may add to the locals meanwhile.
        keywords = {k: v for k, v in dict(locals()).items() if k not in ("self", "unknown")}
        self._controller = Controller(checked_settings(keywords | unknown), config)

    @classmethod
    def as_trainable(
        cls,
        override_tune_step: Callable[["TorchTrainer", dict[str, Any]], Result] | None = None,
        steps_per_iteration: int | None = None,
        **keywords: Any,
    ) -> "type[TorchTrainable]":
        """A ``tune.Trainable`` subclass whose trials each run one trainer.

        Example::

            tune.run(TorchTrainer.as_trainable(**parts), config={"lr": tune.uniform(0.01, 0.1)})

        Args:
            override_tune_step: ``(trainer, info)`` to an iteration's result. By default an
                iteration trains for an epoch and then validates.
            steps_per_iteration: Train for so many updates in place of an epoch.
            **keywords: Those of ``TorchTrainer``. A trial's config is merged over ``config``.
        """
        from distrain.tuning.trainable import make_trainable

        return make_trainable(cls, keywords, override_tune_step, steps_per_iteration)

    @classmethod
    def as_train_loop(cls, **keywords: Any) -> Callable[[Config], None]:
        """A ``train_loop_per_worker`` for Ray Train, which runs ``config["epochs"]`` epochs.

        Example::

            loop = TorchTrainer.as_train_loop(**parts)
            ray.train.torch.TorchTrainer(loop, train_loop_config={"epochs": 10}, ...).fit()

        Args:
            **keywords: Those of ``TorchTrainer``. Ray Train decides on workers and GPUs.
        """
        from distrain.ray_train import make_train_loop

        return make_train_loop(cls, keywords)

    @classmethod
    def check(cls, **keywords: Any) -> "Findings":
        """Try the promises on this code in a few steps, print a line each, and return the findings.

        Args:
            **keywords: Those of ``TorchTrainer``. At most two workers are started.
        """
        from distrain.check.promises import check

        return check(cls, keywords)

    @property
    def config(self) -> Config:
        """A copy of the config that trains. ``reconfigure`` and a load change it."""
        config, tracker = self._controller.config, self._controller.keys.tracker
        return tracker.view(config) if tracker else config

    @property
    def num_workers(self) -> int:
        """How many workers there are now."""
        return self._controller.num_workers

    @overload
    def train(
        self,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: Literal[True] = True,
        max_retries: int = 3,
        info: Mapping[str, Any] | None = None,
    ) -> Result: ...

    @overload
    def train(
        self,
        num_steps: int | None = None,
        profile: bool = False,
        *,
        reduce_results: Literal[False],
        max_retries: int = 3,
        info: Mapping[str, Any] | None = None,
    ) -> list[Result]: ...

    def train(
        self,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: bool = True,
        max_retries: int = 3,
        info: Mapping[str, Any] | None = None,
        dataset: None = None,
    ) -> Result | list[Result]:
        """Train to the end of the epoch, and return the metrics.

        Args:
            num_steps: Stop after so many updates, if the epoch has not ended by then.
            profile: Add timings to the result, under ``profile``.
            reduce_results: ``False`` returns a list with each rank's own result.
            max_retries: How many worker failures to recover from before raising.
            info: Passed to the operator's ``train_epoch`` and ``train_batch``.
            dataset: RaySGD's. It raises, and says what to use.
        """
        if dataset is not None:
            raise ArgumentError(raysgd.NO_DATASET)
        check_count("max_retries", max_retries, 0)
        arguments = _loop_arguments(num_steps, profile, info)
        with ProgressBar(self._controller.shows_progress) as bar:
            show = bar.show if bar.is_shown else None
            results = self._controller.train(*arguments, max_retries, show)
        return results.reduced() if reduce_results else results.by_rank()

    @overload
    def validate(
        self,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: Literal[True] = True,
        info: Mapping[str, Any] | None = None,
        *,
        data: Any = None,
        ema: bool | None = None,
    ) -> Result: ...

    @overload
    def validate(
        self,
        num_steps: int | None = None,
        profile: bool = False,
        *,
        reduce_results: Literal[False],
        info: Mapping[str, Any] | None = None,
        data: Any = None,
        ema: bool | None = None,
    ) -> list[Result]: ...

    def validate(
        self,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: bool = True,
        info: Mapping[str, Any] | None = None,
        *,
        data: Any = None,
        ema: bool | None = None,
    ) -> Result | list[Result]:
        """Score the validation data from its start. Training's position is not disturbed.

        Args:
            num_steps: Score only so many global batches.
            profile: Add timings to the result, under ``profile``.
            reduce_results: ``False`` returns a list with each rank's own result.
            info: Passed to the operator's ``validate`` and ``validate_batch``.
            data: Score this instead: a loader, or a function of the config that returns one.
            ema: ``False`` scores the latest weights, even with ``ema_decay``.
        """
        arguments = _loop_arguments(num_steps, profile, info)
        results = self._controller.validate(*arguments, data, ema, reduce_results)
        return results[0] if reduce_results else results

    def predict(self, data: Any, *, out: PathLike | None = None, ema: bool | None = None) -> Any:
        """The model's outputs on the CPU, for each sample once and in the data's order.

        Example::

            classes = trainer.predict(DataLoader(test_set, batch_size=256)).argmax(1)

        Args:
            data: A loader, or a function of the config that returns one.
            out: A folder or an fsspec URL. The outputs go there as they come, in files for
                ``torch.load`` whose names sort in the data's order, and ``out`` is returned.
            ema: ``False`` uses the latest weights, even with ``ema_decay``.
        """
        if out is not None:
            _check_folder("out", out)
        return self._controller.predict(data, out, ema)

    def fit(
        self,
        epochs: int | None = None,
        *,
        max_steps: int | None = None,
        validate_every: int | None = None,
        run_dir: PathLike | None = None,
        checkpoint_every: int | None = None,
        keep_best: int = 1,
        log_every: int = 50,
        callbacks: Sequence[Callback | Callable[["TorchTrainer", Result], Any]] = (),
        loggers: Sequence[Logger] = (),
        metric: str | None = None,
        mode: str | None = None,
    ) -> list[Result]:
        """Train and validate up to whichever limit comes first. Return a row for each validation.

        Example::

            trainer.fit(max_steps=5000, validate_every=500, run_dir="runs/first")

        Args:
            epochs: How many to reach in all, counting those of earlier calls.
            max_steps: The same in updates.
            validate_every: In steps, across epochs. Left out: after each epoch. The end is
                always validated.
            run_dir: A folder or an fsspec URL, for logs and checkpoints. If it holds a run, that
                is resumed.
            checkpoint_every: Also save every so many steps.
            keep_best: How many of the best checkpoints to keep.
            log_every: Log the loss, learning rate, gradient norm and speed every so many steps.
            callbacks: ``Callback`` objects, or functions ``(trainer, result)`` that are called
                after each validation. True ends the fit.
            loggers: From ``distrain.loggers``.
            metric: What makes a checkpoint the best. By default the validation loss.
            mode: ``"min"`` or ``"max"``, whichever is better. Required unless the name tells.
        """
        options = FitOptions(
            epochs=epochs,
            max_steps=max_steps,
            validate_every=validate_every,
            run_dir=run_dir,
            checkpoint_every=checkpoint_every,
            keep_best=keep_best,
            log_every=log_every,
            callbacks=callbacks,
            loggers=loggers,
            metric=metric,
            mode=mode,
        )
        return Fit(self, self._controller, options).run()

    def update_scheduler(self, metric: Any = None) -> None:
        """Step the manual schedulers. Plateau schedulers get ``metric``."""
        self._controller.update_scheduler(metric)

    def apply_all_workers(self, fn: Callable[[], T]) -> list[T]:
        """Call ``fn()`` on every worker, and return the results in rank order."""
        _check_function(fn, [])
        return self._controller.apply(fn)

    def apply_all_operators(self, fn: Callable[[Any], T]) -> list[T]:
        """Call ``fn(operator)`` on every worker, and return the results in rank order."""
        _check_function(fn, ["operator"])
        return self._controller.apply_to_operators(fn)

    def get_local_operator(self) -> NoReturn:
        """RaySGD's. It raises, and says what to use."""
        raise ArgumentError(raysgd.NO_LOCAL_OPERATOR)

    def get_model(self, to_cpu: bool = True, *, ema: bool | None = None) -> nn.Module | Any:
        """A copy of the model with its current weights, or a list if there are several.

        Args:
            to_cpu: ``False`` leaves the copy on the worker's device.
            ema: ``False`` gives the latest weights, even with ``ema_decay``.
        """
        models = self._controller.copy_models(to_cpu, ema)
        return models[0] if len(models) == 1 else models

    def export(self, folder: PathT, *, ema: bool | None = None) -> PathT:
        """Write the model for use outside distrain, and return ``folder``.

        A model with ``save_pretrained`` writes itself. Any other becomes ``model.safetensors``.
        The collator's tokenizer or processor goes with it, or else the base model's.

        Args:
            folder: A local path or an fsspec URL.
            ema: ``False`` writes the latest weights, even with ``ema_decay``.
        """
        _check_folder("folder", folder)
        self._controller.export(folder, ema)
        return folder

    def state_dict(self) -> dict[str, Any]:
        """A snapshot on the CPU, from which ``load_state_dict`` resumes exactly."""
        return self._controller.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], blocking: bool = True) -> None:
        """Resume from what ``state_dict`` returned. If that fails, the trainer is unchanged.

        A value that is given as it was to that run becomes what the run had changed it to. One that
        has been edited since takes effect, as by ``reconfigure``.

        Args:
            state: It is not changed.
            blocking: Accepted for RaySGD's sake. A load always blocks.
        """
        self._resume(state, "the state")

    def save(self, path: PathT, *, sharded: bool = False) -> PathT:
        """Write the state to one file, atomically, and return ``path``.

        Args:
            path: A local path or an fsspec URL.
            sharded: Write a folder instead, with a file from each worker. All must see it.
        """
        stores = self._controller.stores
        self._controller.save(path, stores.folders if sharded else stores.files, {})
        return path

    def load(self, path: PathLike, *, weights_only: bool = True) -> None:
        """Resume from a file or a folder that ``save``, ``fit``, a Tune trial or RaySGD wrote.

        Args:
            path: A local path or an fsspec URL.
            weights_only: ``False`` unpickles any object, and so runs whatever code the file holds.
        """
        self._resume(self._controller.stores.read(path, weights_only), path)

    def reconfigure(self, changes: Mapping[str, Any]) -> None:
        """Change the config of the live run: ``trainer.reconfigure({"lr": 0.01})``.

        Each setting becomes what a run begun with the new config would have by now, and all that
        was learned stays. If that cannot be done, nothing changes. A key that nothing reads is
        refused, at the latest by the next call that should have read it, unless ``setup`` reads the
        whole config or a creator keeps it in what it builds.

        Args:
            changes: Merged into the config, level by level.
        """
        if not isinstance(changes, Mapping):
            raise ArgumentError(f"changes must be a dict, not {type(changes).__name__}.")
        self._controller.reconfigure(merge(self._controller.config, changes))

    def shutdown(self, force: bool = False) -> None:
        """End the workers. Leaving a ``with`` block does that too, and so does the process's exit.

        Args:
            force: Do not wait for the workers to close their loaders.
        """
        self._controller.shutdown(force)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _resume(self, state: Any, source: PathLike) -> None:
        if self._controller.drops_average(state):
            raise CheckpointError(
                f"Cannot load {source}. Its scores are those of its averaged weights, so pass "
                'ema_decay. For the latest weights, load_state_dict(state | {"ema": None}).'
            )
        self._controller.resume(state, source)


def controller_of(trainer: TorchTrainer) -> Controller:
    """For distrain's own modules that drive a trainer, such as the Tune adapter."""
    return trainer._controller


def checked_settings(keywords: Mapping[str, Any]) -> Settings:
    settings = Settings.from_keywords(raysgd.with_operators_creators(keywords))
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


def _check_folder(name: str, folder: Any) -> None:
    if not isinstance(folder, str | os.PathLike):
        raise ArgumentError(f"{name} must be a path or a URL, not {type(folder).__name__}.")


def _check_function(function: Any, arguments: list[str]) -> None:
    if not callable(function):
        raise ArgumentError(f"fn must be a function, not {type(function).__name__}.")
    check_signature("fn", function, arguments)
