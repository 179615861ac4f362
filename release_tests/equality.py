"""One set of creators must end at the same weights, wherever it trains.

torchrun starts this module as a script.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import uuid
import warnings
from typing import Any

import torch

from distrain import TorchTrainer, TrainingOperator, WorkerError, checkpoint
from release_tests import fashion
from release_tests.context import Context, expect, largest_gap

TOLERANCE = 1e-5
Weights = dict[str, torch.Tensor]


def model_creator(config: dict[str, Any]) -> torch.nn.Module:
    """Tanh, since at ReLU's kink a rounding error can switch a gradient on or off."""
    layers = torch.nn.Linear(784, 64), torch.nn.Tanh(), torch.nn.Linear(64, 10)
    return torch.nn.Sequential(torch.nn.Flatten(), *layers)


PARTS: dict[str, Any] = fashion.mlp_parts(num_images=3001) | {"model_creator": model_creator}


def weights_after_two_epochs(**keywords: Any) -> Weights:
    with TorchTrainer(**PARTS, **keywords) as trainer:
        trainer.train()
        trainer.train()
        weights: Weights = trainer.get_model().state_dict()
    return weights


def in_ray_train(context: Context, **keywords: Any) -> Weights:
    import ray.train.torch

    result = ray.train.torch.TorchTrainer(
        TorchTrainer.as_train_loop(**PARTS, **keywords),
        train_loop_config={"epochs": 2},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=context.storage),
    ).fit()
    assert result.checkpoint is not None
    with result.checkpoint.as_directory() as folder:
        weights = checkpoint.read(os.path.join(folder, "checkpoint.pt"))["models"][0]
        return {name: tensor.clone() for name, tensor in weights.items()}


def under_torchrun(strategy: str = "replicated") -> Weights:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    with tempfile.NamedTemporaryFile() as file:
        subprocess.run([*torchrun, "-m", "release_tests.equality", file.name, strategy], check=True)
        weights: Weights = torch.load(file.name)
    return weights


def launchers(context: Context) -> None:
    from ray.train import ScalingConfig

    def on_ray(strategy: str) -> Weights:
        scaling = ScalingConfig(num_workers=2, placement_strategy=strategy)
        return weights_after_two_epochs(scaling_config=scaling)

    context.need_nodes(2)
    alone = weights_after_two_epochs(use_gpu=False)
    context.figures["one node"] = largest_gap(alone, on_ray("STRICT_PACK"))
    context.figures["two nodes"] = largest_gap(alone, on_ray("STRICT_SPREAD"))
    context.figures["torchrun"] = largest_gap(alone, under_torchrun())
    context.figures["Ray Train"] = largest_gap(alone, in_ray_train(context))
    expect(all(gap <= TOLERANCE for gap in context.figures.values()), "the weights differ")


def by_ddp(context: Context) -> None:
    """Over NCCL on all GPUs, or over gloo."""
    context.need_gpus(2)
    num_workers, use_gpu = context.num_gpus if context.use_gpu else 3, context.use_gpu
    alone = context.on_one_worker(lambda: weights_after_two_epochs(use_gpu=use_gpu))
    backend = "nccl" if use_gpu else "gloo"
    keywords = {"use_gpu": use_gpu, "backend": backend, "ddp_args": {}}
    gap = largest_gap(alone, weights_after_two_epochs(num_workers=num_workers, **keywords))
    context.figures |= {"backend": backend, "workers": num_workers, "gap": gap}
    expect(gap <= TOLERANCE, "the weights differ")


def by_fsdp(context: Context) -> None:
    """One copy over all nodes, which writes a folder; two copies, of which one loses a worker."""
    from ray.train import ScalingConfig

    context.need_gpus(4)
    figures, use_gpu = context.figures, context.use_gpu
    alone = context.on_one_worker(lambda: weights_after_two_epochs(use_gpu=use_gpu))
    spread = ScalingConfig(num_workers=3, use_gpu=use_gpu, placement_strategy="SPREAD")
    path = f"{context.storage}/sharded-{uuid.uuid4().hex}"
    with TorchTrainer(**PARTS, strategy="fsdp", scaling_config=spread) as trainer:
        trainer.train()
        trainer.save(path, sharded=True)
    with TorchTrainer(
        **PARTS, strategy="fsdp", num_workers=4, shard_size=2, use_gpu=use_gpu
    ) as trainer:
        trainer.load(path)
        trainer.train(5)
        with contextlib.suppress(WorkerError):
            trainer.apply_all_operators(lambda operator: operator.world_rank or os._exit(1))
        trainer.train()
        figures["3 workers, then 2 x 2 with a kill"] = largest_gap(
            alone, trainer.get_model().state_dict()
        )
    if not use_gpu:
        figures["torchrun"] = largest_gap(alone, under_torchrun("fsdp"))
        figures["Ray Train"] = largest_gap(alone, in_ray_train(context, strategy="fsdp"))
    expect(all(gap <= TOLERANCE for gap in figures.values()), "the weights differ")


def recovery(context: Context) -> None:
    """A worker is killed in the middle of an epoch."""
    context.need_gpus(2)

    class Mortal(TrainingOperator):
        def train_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
            if self.global_step == 10 and batch_info.get("victim") == (
                self.world_rank,
                os.getpid(),
            ):
                os.kill(os.getpid(), signal.SIGKILL)
            return super().train_batch(batch, batch_info)

    keywords: dict[str, Any] = {
        "use_gpu": context.use_gpu,
        "ddp_args": {},
        "training_operator_cls": Mortal,
    }
    with TorchTrainer(**PARTS | keywords, num_workers=2) as trainer:
        start, pid = trainer.state_dict(), trainer.apply_all_workers(os.getpid)[1]
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer.train(info={"victim": (1, pid)})
        recovered = trainer.get_model().state_dict()
        trainer.load_state_dict(start)
        trainer.train()
        gap = largest_gap(recovered, trainer.get_model().state_dict())
    recoveries = sum("Going on" in str(warning.message) for warning in caught)
    context.figures |= {"recoveries": recoveries, "gap": gap}
    expect(recoveries == 1 and gap == 0, "the run differs from an unbroken one")


if __name__ == "__main__":
    final = weights_after_two_epochs(use_gpu=False, strategy=sys.argv[2])
    if os.environ["RANK"] == "0":
        torch.save(final, sys.argv[1])
