"""The trainer's keywords, checked once and then passed around as one object."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

import torch

from distrain.config import Config, as_dict, copy_config
from distrain.constants import BATCH_SIZE
from distrain.errors import ArgumentError, did_you_mean
from distrain.scaling import Placement, keywords_from

Creator = Callable[..., Any]

NO_SYNC_BATCHNORM = (
    "sync_batchnorm needs GPUs, as torch's SyncBatchNorm does not run on the CPU. Without it, "
    "each worker normalises its own share of a batch."
)
NO_APEX = (
    "apex_args is not supported: distrain uses torch's own mixed precision. "
    'Pass precision="fp16" or precision="bf16" instead.'
)
_STALL_TIMEOUT_S = 1800.0
_ALL_OR_NONE = (
    " If the operator's setup calls self.register, pass no creator: register the criterion and the "
    "schedulers too."
)
_REQUIRED = ("model_creator", "data_creator", "optimizer_creator")
_OPTIONAL = ("loss_creator", "scheduler_creator", "metrics_creator", "initialization_hook")
_FSDP_ARGS = ("mp_policy", "offload_policy", "reshard_after_forward")
# Those that take effect, and those that only tune or place what distrain does by itself.
_DDP_ARGS = (
    *("bucket_cap_mb", "gradient_as_bucket_view", "init_sync"),
    *("broadcast_buffers", "forward_sync_buffers", "find_unused_parameters", "static_graph"),
    *("device_ids", "output_device", "dim", "check_reduction", "skip_all_reduce_unused_params"),
    *("delay_all_reduce_named_params", "param_to_hook_all_reduce"),
    *("bucket_cap_mb_list", "batched_grad_copy"),
)
_INSTEAD_OF_DDP_ARGS = {
    "mixed_precision": ' Pass precision="bf16" or precision="fp16" instead.',
    **dict.fromkeys(("process_group", "device_mesh"), " Gradients are synced over all workers."),
}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "launcher": ("auto", "local", "ray"),
    "use_gpu": ("auto", True, False),
    "backend": ("auto", "gloo", "nccl"),
    "precision": (None, "fp32", "fp16", "bf16", "bf16-true"),
    "scheduler_step_freq": (None, "batch", "epoch", "manual"),
    "use_tqdm": (None, True, False),
    "use_fp16": (True, False),
    "compile": (True, False),
    "sync_batchnorm": (True, False),
    "wrap_ddp": (True, False),
    "add_dist_sampler": (True, False),
    "serialize_data_creation": (True, False),
    "fast_paths": (True, False),
    "deterministic": (True, False),
    "save_frozen": (True, False),
    "on_nan": ("warn", "skip", "raise"),
    "strategy": ("replicated", "fsdp"),
    "activation_checkpointing": (True, False),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every keyword of ``TorchTrainer`` but ``config``, which changes during a run."""

    model_creator: Creator
    data_creator: Creator
    optimizer_creator: Creator
    loss_creator: Creator | None = None
    scheduler_creator: Creator | None = None
    metrics_creator: Creator | None = None
    training_operator_cls: type | None = None
    initialization_hook: Callable[[], Any] | None = None
    num_workers: int | tuple[int, int] = 1
    spare_workers: int = 0
    launcher: str = "auto"
    num_cpus_per_worker: float = 1
    use_gpu: bool | str = "auto"
    num_gpus_per_worker: float | None = None
    backend: str = "auto"
    use_fp16: bool = False
    precision: str | None = None
    scheduler_step_freq: str | None = None
    seed: int | None = None
    accumulate_batches: int = 1
    micro_batch_size: int | None = None
    clip_grad_norm: float | None = None
    compile: bool = False
    sync_batchnorm: bool = False
    timeout_s: float | None = None
    use_tqdm: bool | None = None
    wrap_ddp: bool = True
    ddp_args: Mapping[str, Any] | None = None
    add_dist_sampler: bool = True
    serialize_data_creation: bool = True
    fast_paths: bool = True
    deterministic: bool = False
    ema_decay: float | None = None
    save_frozen: bool = True
    on_nan: str = "skip"
    strategy: str = "replicated"
    shard_size: int | None = None
    block_classes: Sequence[type | str] | None = None
    fsdp_args: Mapping[str, Any] | None = None
    activation_checkpointing: bool = False
    placement: Placement = Placement()  # noqa: RUF009  (it is immutable)
    is_trial: bool = False  # whether Tune runs it

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Settings":
        given = {name: value for name, value in keywords.items() if name != "config"}
        if given.pop("apex_args", None) is not None:
            raise ArgumentError(NO_APEX)
        given.pop("use_local", None)  # RaySGD's way to put rank 0 in the driver
        for name in given.keys() - KEYWORDS:
            hint = (
                did_you_mean(name, [*KEYWORDS, "config"]) or " Values for creators go in `config`."
            )
            raise ArgumentError(f"TorchTrainer has no keyword `{name}`.{hint}")
        if (scaling := given.pop("scaling_config", None)) is not None:
            given |= keywords_from(scaling, given)
        arguments: dict[str, Any] = dict.fromkeys(_REQUIRED) | given
        return cls(**arguments)

    def __post_init__(self) -> None:
        self._check_functions()
        self._check_numbers()
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ArgumentError(f"{name} must be one of {choices}, not {value!r}.")
        self._check_ddp_args()
        self._check_conflicts()
        self._check_sharding()

    @property
    def is_registered(self) -> bool:
        """Whether the operator's ``setup`` builds the parts, as in RaySGD 1.x."""
        names = (*_REQUIRED, "loss_creator", "scheduler_creator")
        return bool(self.training_operator_cls) and all(getattr(self, n) is None for n in names)

    @property
    def min_workers(self) -> int:
        return int(
            self.num_workers[0] if isinstance(self.num_workers, Sequence) else self.num_workers
        )

    @property
    def max_workers(self) -> int:
        return int(
            self.num_workers[1] if isinstance(self.num_workers, Sequence) else self.num_workers
        )

    @property
    def num_reserved(self) -> int:
        return self.min_workers + self.spare_workers

    def batches_in(self, num_steps: int | None) -> int | None:
        """At most."""
        return num_steps and num_steps * self.accumulate_batches

    def steps_in(self, num_batches: int) -> int:
        """The updates that so many batches make, if they end an epoch."""
        return -(-num_batches // self.accumulate_batches)

    @property
    def num_shards(self) -> int:
        """Into how many parts the weights are cut. It is 1 if each worker holds them whole."""
        return int(self.shard_size or self.max_workers) if self.strategy == "fsdp" else 1

    @property
    def precision_name(self) -> str:
        return self.precision or ("fp16" if self.use_fp16 else "fp32")

    @property
    def stall_timeout_s(self) -> float:
        return self.timeout_s or _STALL_TIMEOUT_S

    def gpus_per_worker(self, gpus_exist: bool) -> float:
        if self.num_gpus_per_worker is not None:
            return self.num_gpus_per_worker
        if self.use_gpu == "auto":
            return 1 if gpus_exist or self.backend == "nccl" else 0
        return 1 if self.use_gpu else 0

    def backend_for(self, gpus_per_worker: float) -> str:
        if self.backend != "auto":
            return self.backend
        # NCCL refuses two ranks on one GPU, which a fraction allows.
        return "nccl" if gpus_per_worker >= 1 else "gloo"

    def checked_config(self, config: Any) -> Config:
        """A private copy of ``config``."""
        copied: Config = copy_config(config_as_dict(config))
        if BATCH_SIZE in copied:
            size = copied[BATCH_SIZE]
            if isinstance(size, float) and size.is_integer():  # as Tune's quniform gives it
                size = int(size)
            check_count("config[BATCH_SIZE], the global batch size,", size, self.max_workers)
            copied[BATCH_SIZE] = int(size)
        return copied

    def check_shard_size(self) -> None:
        """Not before the number of workers is known, which may be a launcher's choice."""
        if self.max_workers % self.num_shards:
            raise ArgumentError(
                f"shard_size={self.shard_size} must divide the {self.max_workers} worker(s)."
            )

    def _check_functions(self) -> None:
        for name in _REQUIRED + _OPTIONAL:
            value = getattr(self, name)
            if value is None and name in _REQUIRED and not self.is_registered:
                hint = _ALL_OR_NONE if self.training_operator_cls else ""
                raise ArgumentError(f"{name} is required.{hint}")
            if value is not None and (not callable(value) or isinstance(value, torch.nn.Module)):
                raise ArgumentError(
                    f"{name} must be a function or a class, not an instance of "
                    f"{type(value).__name__}. Each worker calls it for itself."
                )

    def _check_numbers(self) -> None:
        if isinstance(self.num_workers, list | tuple) and len(self.num_workers) == 2:
            check_count("The min in num_workers", self.num_workers[0], 1)
            check_count("The max in num_workers", self.num_workers[1], self.num_workers[0])
        else:
            check_count("num_workers", self.num_workers, 1)
        check_count("spare_workers", self.spare_workers, 0)
        _check_amount("num_cpus_per_worker", self.num_cpus_per_worker)
        if self.seed is not None:
            check_count("seed", self.seed, 0)
            if self.seed >= 2**64:
                raise ArgumentError(f"seed must be below 2**64, not {self.seed}.")
        check_count("accumulate_batches", self.accumulate_batches, 1)
        if self.micro_batch_size is not None:
            check_count("micro_batch_size", self.micro_batch_size, 1)
        for name in ("timeout_s", "clip_grad_norm"):
            if getattr(self, name) is not None:
                _check_amount(name, getattr(self, name))
        if (decay := self.ema_decay) is not None and not (
            isinstance(decay, Real) and 0 < decay < 1
        ):
            raise ArgumentError(f"ema_decay must be between 0 and 1, such as 0.999, not {decay!r}.")
        if self.num_gpus_per_worker not in (None, 0):
            _check_amount("num_gpus_per_worker", self.num_gpus_per_worker)
        for name in ("num_cpus_per_worker", "num_gpus_per_worker"):
            if (amount := getattr(self, name) or 0) > 1 and amount % 1:
                raise ArgumentError(f"{name} must be whole or below 1, not {amount}.")

    def _check_ddp_args(self) -> None:
        if not isinstance(self.ddp_args, Mapping | None):
            raise ArgumentError(f"ddp_args must be a dict, not {self.ddp_args!r}.")
        for name, value in (self.ddp_args or {}).items():
            if name not in _DDP_ARGS and not (name in _INSTEAD_OF_DDP_ARGS and value is None):
                hint = _INSTEAD_OF_DDP_ARGS.get(name) or did_you_mean(str(name), _DDP_ARGS)
                raise ArgumentError(f"ddp_args has `{name}`, which distrain cannot apply.{hint}")

    def _check_conflicts(self) -> None:
        gpus = self.num_gpus_per_worker
        if self.use_fp16 and self.precision_name != "fp16":
            raise ArgumentError(f"use_fp16=True contradicts precision={self.precision!r}.")
        if gpus is not None and self.use_gpu != "auto" and bool(gpus) != self.use_gpu:
            raise ArgumentError(f"use_gpu={self.use_gpu} contradicts num_gpus_per_worker={gpus}.")
        if self.backend == "nccl" and self.gpus_per_worker(True) < 1:
            raise ArgumentError(
                'backend="nccl" needs a whole GPU for each worker. Leave the backend at "auto".'
            )
        if self.launcher == "local" and self.placement != Placement():
            raise ArgumentError(
                'launcher="local" knows no custom resources or placement strategy. Take them out '
                "of scaling_config, or leave the launcher out."
            )
        if self.spare_workers and self.max_workers == 1:
            raise ArgumentError(
                "spare_workers needs a second worker, from which a spare takes over."
            )
        if not self.wrap_ddp and self.min_workers < self.max_workers:
            raise ArgumentError("num_workers=(min, max) needs distrain's sync, not wrap_ddp=False.")
        if self.sync_batchnorm and not self.gpus_per_worker(True):
            raise ArgumentError(NO_SYNC_BATCHNORM)
        if self.is_registered and self.strategy == "fsdp":
            raise ArgumentError(
                'strategy="fsdp" shards a model before its optimizer is built, so it needs '
                "creators, and cannot take the parts of self.register."
            )
        if self.ddp_args is not None and not self.wrap_ddp:
            raise ArgumentError("ddp_args has no effect with wrap_ddp=False. Drop one of them.")

    def _check_sharding(self) -> None:
        classes, keywords = self.block_classes, self.fsdp_args
        is_list = isinstance(classes, list | tuple | set) and classes
        if classes is not None and not (is_list and all(map(_names_a_module, classes))):
            raise ArgumentError(
                f"block_classes must be a list of module classes or their names, not {classes!r}."
            )
        if self.strategy != "fsdp":
            for name in ("shard_size", "fsdp_args"):
                if getattr(self, name) is not None:
                    raise ArgumentError(f'{name} has no effect without strategy="fsdp".')
            return
        if self.shard_size is not None:
            check_count("shard_size", self.shard_size, 1)
        if not isinstance(keywords, Mapping | None):
            raise ArgumentError(f"fsdp_args must be a dict, not {keywords!r}.")
        for name, value in (keywords or {}).items():
            if name not in _FSDP_ARGS:
                raise ArgumentError(f"fsdp_args may have {', '.join(_FSDP_ARGS)}, not `{name}`.")
            if name == "reshard_after_forward" and not isinstance(value, bool):
                raise ArgumentError(f"reshard_after_forward must be True or False, not {value!r}.")
        conflicts = {
            "wrap_ddp=False": not self.wrap_ddp,
            "ddp_args": self.ddp_args is not None,
            "num_workers=(min, max)": self.min_workers < self.max_workers,
        }
        for name in filter(conflicts.get, conflicts):
            raise ArgumentError(f'strategy="fsdp" cannot be combined with {name}.')


_DERIVED = ("placement", "is_trial")
KEYWORDS = [field.name for field in fields(Settings) if field.name not in _DERIVED] + [
    "scaling_config"
]


def config_as_dict(config: Any) -> Config:
    if (entries := {} if config is None else as_dict(config)) is None:
        raise ArgumentError(
            f"config must be a dict, a Namespace or a dataclass, not {type(config).__name__}."
        )
    return entries


def check_count(name: str, value: Any, minimum: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ArgumentError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def _names_a_module(kind: Any) -> bool:
    return isinstance(kind, str) or (isinstance(kind, type) and issubclass(kind, torch.nn.Module))


def _check_amount(name: str, value: Any) -> None:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
        raise ArgumentError(f"{name} must be a number above 0, not {value!r}.")
