"""A ``train_loop_per_worker`` for Ray Train, which starts the workers and owns their recovery."""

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


def _run(trainer_cls: type[TorchTrainer], keywords: dict[str, Any], loop_config: Config) -> None:
    import ray.train.torch  # takes a second, which the script need not spend

    config = merge(config_as_dict(keywords.get("config")), loop_config)
    if "epochs" not in config:
        raise ArgumentError('Say how long to train, as in train_loop_config={"epochs": 10}.')
    check_count('config["epochs"]', config["epochs"], 1)
    is_leader = ray.train.get_context().get_world_rank() == 0
    device = ray.train.torch.get_device()
    if has_gpu := device.type == "cuda":
        torch.cuda.set_device(device)  # a node's workers see each other's GPUs, for NCCL
    launched: dict[str, Any] = {
        "config": config,
        "use_tqdm": bool(keywords.get("use_tqdm")),
        "use_gpu": has_gpu and keywords.get("use_gpu") is not False,
        # Ray Train's ScalingConfig decides on these.
        "num_workers": 1,
        "num_gpus_per_worker": None,
        "scaling_config": None,
        "spare_workers": 0,
        "launcher": "auto",
    }
    if torch.distributed.is_initialized() and torch.distributed.get_backend() == "gloo":
        launched["backend"] = "gloo"

    in_folders = keywords.get("strategy") == "fsdp"

    def report(trainer: TorchTrainer, result: Result) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, CHECKPOINT_FILE)
            if in_folders:  # Ray Train joins what the workers report
                controller_of(trainer).checkpointer.save_folder(path, {}, is_shared=False)
            else:
                trainer.save(path)
            saved = ray.train.Checkpoint.from_directory(folder) if is_leader or in_folders else None
            ray.train.report(result, checkpoint=saved)

    with trainer_cls(**keywords | launched) as trainer:
        if saved := ray.train.get_checkpoint():
            with saved.as_directory() as folder:
                path = os.path.join(folder, CHECKPOINT_FILE)
                if os.path.isdir(path):  # each node has a download of its own
                    controller_of(trainer).load(checkpoint.read(path), path)
                else:
                    trainer.load(path)
        trainer.fit(config["epochs"], callbacks=[report])
