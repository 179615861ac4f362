"""A ``train_loop_per_worker`` for Ray Train, which starts the workers and owns their recovery."""

import math
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from distrain import checkpoint
from distrain.config import Config, merge
from distrain.constants import CHECKPOINT_FILE
from distrain.errors import ArgumentError
from distrain.metrics.reduction import Result
from distrain.runtime.environment import DriverEnvironment
from distrain.runtime.launchers.ray.launcher import SERIALIZER
from distrain.runtime.serialization import Packed, unpack
from distrain.settings import check_count, config_as_dict
from distrain.trainer import TorchTrainer, checked_settings, controller_of


def make_train_loop(
    trainer_cls: type[TorchTrainer], keywords: dict[str, Any]
) -> Callable[[Config], None]:
    checked_settings(keywords).checked_config(keywords.get("config"))
    # It stays pickled until the script's import paths are in place.
    packed, environment = (
        SERIALIZER.pack((trainer_cls, keywords), keywords).data,
        DriverEnvironment.here(),
    )

    def train_loop_per_worker(config: Config) -> None:
        environment.enter()
        trainer_cls, keywords = unpack(Packed(packed))
        _run(trainer_cls, keywords, config or {})

    return train_loop_per_worker


def _num_gpus(keywords: dict[str, Any]) -> float:
    """What Ray Train has given this worker, unless the keywords say to stay on the CPU."""
    import ray

    asked = 0 if keywords.get("use_gpu") is False else keywords.get("num_gpus_per_worker")
    given: float = ray.get_runtime_context().get_assigned_resources().get("GPU", 0)
    if asked and not math.isclose(asked, given, abs_tol=1e-4):  # Ray's own precision
        raise ArgumentError(
            f"num_gpus_per_worker is {asked:g}, but Ray Train has given each worker {given:g}. "
            f'Pass use_gpu=True and resources_per_worker={{"GPU": {asked:g}}} to ScalingConfig.'
        )
    return 0 if asked == 0 else given


def _run(trainer_cls: type[TorchTrainer], keywords: dict[str, Any], loop_config: Config) -> None:
    import ray.train.torch  # takes a second, which the script need not spend

    config = merge(config_as_dict(keywords.get("config")), loop_config)
    if "epochs" not in config:
        raise ArgumentError('Say how long to train, as in train_loop_config={"epochs": 10}.')
    check_count('config["epochs"]', config["epochs"], 1)
    is_leader = ray.train.get_context().get_world_rank() == 0
    device = ray.train.torch.get_device()
    if num_gpus := _num_gpus(keywords):
        torch.cuda.set_device(device)  # a node's workers see each other's GPUs, for NCCL
    launched: dict[str, Any] = {
        "config": config,
        "use_tqdm": bool(keywords.get("use_tqdm")),
        # Ray Train's ScalingConfig decides on these.
        "use_gpu": bool(num_gpus),
        "num_workers": 1,
        "num_gpus_per_worker": num_gpus,
        "scaling_config": None,
        "spare_workers": 0,
        "launcher": "auto",
    }
    if torch.distributed.is_initialized() and torch.distributed.get_backend() == "gloo":
        launched["backend"] = "gloo"

    def report(trainer: TorchTrainer, result: Result) -> None:
        controller_of(trainer).step_plateaus(result, None)  # before the checkpoint
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, CHECKPOINT_FILE)
            stores = controller_of(trainer).stores
            if in_folders := stores.default is stores.folders:
                stores.folders.save(path, {}, is_shared=False)  # Ray Train joins what is reported
            else:
                trainer.save(path)
            saved = ray.train.Checkpoint.from_directory(folder) if is_leader or in_folders else None
            ray.train.report(result, checkpoint=saved)

    with trainer_cls(**keywords | launched) as trainer:
        if saved := ray.train.get_checkpoint():
            with saved.as_directory() as folder:
                path = os.path.join(folder, CHECKPOINT_FILE)
                if os.path.isdir(path):  # each node has a download of its own
                    controller_of(trainer).resume(checkpoint.read(path), path)
                else:
                    trainer.load(path)
        trainer.fit(config["epochs"], callbacks=[report])
