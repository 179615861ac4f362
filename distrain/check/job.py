"""The user's keywords, cut down to what this machine has, and the trainers that run them."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch

from distrain.check import probe
from distrain.check.batches import Rebatched
from distrain.check.report import Broken, NotRun, headline
from distrain.config import Config, keys_in, value_at, with_values
from distrain.constants import BATCH_SIZE
from distrain.errors import ArgumentError, DistrainError, ResourceError
from distrain.metrics.reduction import Result
from distrain.runtime.launchers.job import current_job
from distrain.scaling import Placement
from distrain.settings import Settings
from distrain.trainer import TorchTrainer, checked_settings, controller_of

T = TypeVar("T")

_HASH_SEED = "PYTHONHASHSEED"
_NO_ROOM = re.compile(r"out of memory|memory runs out|allocate memory|No space left|disk|quota")
_SIZE_OF_BATCH = re.compile(r"^(?!.*(val|eval|test|accum)).*(batch|^bs$)", re.IGNORECASE)


class Run:
    """One trainer in processes of its own, with a probe in each."""

    def __init__(self, trainer: TorchTrainer) -> None:
        self.trainer, self.controller = trainer, controller_of(trainer)
        self._probe: tuple[Any, ...] = ()

    def attach(self, kind: type[probe.Probe], *arguments: Any) -> None:
        """Call it again after a load, which may replace what the probe watches."""
        self._probe = (kind, *arguments)
        self.controller.group.call_all(probe.attach, *self._probe)

    def ask(self, method: Callable[..., T], *arguments: Any) -> list[T]:
        """Call a method of each rank's probe."""
        return self.controller.group.call_all(probe.ask, method, *arguments)

    def step(self) -> list[Result]:
        """A worker that dies is not replaced, since its probe would be lost."""
        return self.trainer.train(num_steps=1, reduce_results=False, max_retries=0)

    def validate_briefly(self) -> Result:
        """Some scores need the whole set: an AUROC fails on samples of one class."""
        if not self.controller.has_validation:
            return {}
        with suppress(DistrainError):
            return self.trainer.validate(num_steps=2)
        result = self.trainer.validate()
        if self._probe:  # the workers have connected anew
            self.attach(*self._probe)
        return result


class Job:
    """Owns the keywords that all runs of one check share."""

    def __init__(self, kind: type[TorchTrainer], keywords: Mapping[str, Any]) -> None:
        if current_job() is not None:
            raise ArgumentError("check starts workers of its own. Run it without torchrun or srun.")
        self._kind, self.settings = kind, (settings := checked_settings(keywords))
        self.config = _for_two_workers(settings, settings.checked_config(keywords.get("config")))
        self.num_workers = min(settings.max_workers, 2)
        self._is_on_ray = _is_on_ray(settings)
        self._num_gpus = torch.cuda.device_count()
        self._gpus = settings.gpus_per_worker(self._num_gpus > 0)
        self.uses_gpu = self._gpus > 0 and (self._is_on_ray or self._num_gpus > 0)
        # Threads and GPUs add up in any order, unless they are told not to.
        is_parallel = self.uses_gpu or self._is_on_ray or settings.num_cpus_per_worker >= 2
        self.is_deterministic = settings.deterministic or is_parallel
        self.lacks_kernel: DistrainError | None = None  # what has ruled that out
        self._keywords: dict[str, Any] = {**keywords, "seed": settings.seed or 0, "use_tqdm": False}
        self._keywords |= {"spare_workers": 0, "shard_size": None}

    @property
    def shares_gpu(self) -> bool:
        """Whether two workers must, and so go without NCCL."""
        is_short = self._gpus <= 1 and self._num_gpus < 2 * self._gpus
        return self.uses_gpu and not self._is_on_ray and is_short

    @property
    def has_hash_seeds(self) -> bool:
        """Whether runs can differ in the order of their sets, as two starts of a script do."""
        return not self._is_on_ray and not os.environ.get(_HASH_SEED, "").isdecimal()

    def use_one_worker(self) -> None:
        if BATCH_SIZE in self.config:
            self.config = self.config | {BATCH_SIZE: -(-self.config[BATCH_SIZE] // 2)}
        self.num_workers = 1

    def describe(self) -> str:
        workers = "one worker" if self.num_workers == 1 else "two workers"
        if self.uses_gpu and not self.settings.deterministic:
            return f"{workers} on the GPU, with deterministic=True, which equal bits need there"
        place = "Ray" if self._is_on_ray else "the GPU" if self.uses_gpu else "the CPU"
        return f"{workers} on {place}"

    @contextmanager
    def start(
        self, num_workers: int | None = None, hash_seed: int = 1, **changes: Any
    ) -> Iterator[Run]:
        num_workers = num_workers or self.num_workers
        keywords: dict[str, Any] = self._keywords | self._placed(num_workers)
        keywords |= {"config": self.config, "deterministic": self.is_deterministic} | changes
        with _hashing_with(hash_seed if self.has_hash_seeds else None):
            trainer = self._kind(**keywords)
        with trainer:
            yield Run(trainer)

    def with_batch_size(
        self, size: int, num_workers: int, size_as_given: int | None
    ) -> dict[str, Any]:
        """The keywords for so many training samples on each worker."""
        config = self.config
        own = (
            k for k in keys_in(config) if _SIZE_OF_BATCH.match(str(k[-1])) and k != (BATCH_SIZE,)
        )
        sizes = {key: size for key in own if repr(value_at(config, key)) == repr(size_as_given)}
        sizes |= {(BATCH_SIZE,): size * num_workers} if BATCH_SIZE in config else {}
        creator = (
            None if self.settings.is_registered else Rebatched(self.settings.data_creator, size)
        )
        return {"config": with_values(config, sizes), "data_creator": creator}

    def with_whole_batches(self, num_workers: int) -> dict[str, Any]:
        """The keywords for twice the batches in a step, whose size stays as it is."""
        keywords = {"accumulate_batches": self.settings.accumulate_batches * 2 // num_workers}
        if BATCH_SIZE not in self.config:
            return keywords
        size = -(-self.config[BATCH_SIZE] // self.num_workers) * num_workers
        return keywords | {"config": self.config | {BATCH_SIZE: size}}

    def with_even_batch(self) -> dict[str, Any]:
        """The keywords for a global batch that two workers divide, with two samples for each."""
        size = max(4, self.config.get(BATCH_SIZE, 0))
        return (
            {"config": self.config | {BATCH_SIZE: size + size % 2}}
            if BATCH_SIZE in self.config
            else {}
        )

    def is_lack_of_hardware(self, error: DistrainError) -> bool:
        """Such an error says nothing about the user's code."""
        needs_nccl = self.shares_gpu and self.settings.strategy == "fsdp"
        is_full = _NO_ROOM.search(str(error)) is not None
        return isinstance(error, ResourceError) or is_full or needs_nccl

    def judged(self, when: str, error: DistrainError) -> Exception:
        """What to raise for an error that has ended one of an experiment's runs."""
        if self.is_lack_of_hardware(error):
            return NotRun(f"{when}: {headline(error)}")
        return Broken.by_error(when, error)

    def _placed(self, num_workers: int) -> dict[str, Any]:
        scaling = self._keywords.get("scaling_config")
        if self._is_on_ray and scaling is not None:
            return {"launcher": "ray", "scaling_config": replace(scaling, num_workers=num_workers)}
        keywords: dict[str, Any] = {"num_workers": num_workers, "scaling_config": None}
        keywords["num_cpus_per_worker"] = self.settings.num_cpus_per_worker
        if self._is_on_ray:
            return keywords | {"launcher": "ray"}
        # "auto" would run one worker in this process. With several, it follows a creator to Ray.
        is_free = num_workers > 1 and self.settings.launcher == "auto" and "ray" not in sys.modules
        keywords |= {"launcher": "auto" if is_free else "local", "use_gpu": self.uses_gpu}
        if not self.uses_gpu:
            return keywords | {"num_gpus_per_worker": 0, "backend": "auto", "sync_batchnorm": False}
        if num_workers > 1 and self.shares_gpu:
            return keywords | {"num_gpus_per_worker": 0.5, "backend": "auto"}
        return keywords | {"num_gpus_per_worker": self._gpus}


def _is_on_ray(settings: Settings) -> bool:
    """Reading a sweep file imports Ray, so the import alone does not count."""
    if settings.launcher != "auto":
        return settings.launcher == "ray"
    ray = sys.modules.get("ray")
    is_running = bool(os.environ.get("RAY_ADDRESS") or (ray and ray.is_initialized()))
    return is_running or settings.placement != Placement() or sys.platform != "linux"


def _for_two_workers(settings: Settings, config: Config) -> Config:
    """Each of two workers gets the share that it would have among all."""
    if BATCH_SIZE not in config:
        return config
    size = config[BATCH_SIZE]
    return config | {BATCH_SIZE: min(size, 2 * -(-size // settings.max_workers))}


@contextmanager
def _hashing_with(seed: int | None) -> Iterator[None]:
    """Workers that are forked from one server would all order their sets of strings alike."""
    before = os.environ.get(_HASH_SEED)
    os.environ.update({} if seed is None else {_HASH_SEED: str(seed)})
    try:
        yield
    finally:
        os.environ.pop(_HASH_SEED, None)
        os.environ.update({} if before is None else {_HASH_SEED: before})
