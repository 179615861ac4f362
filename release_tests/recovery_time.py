"""Seconds from a worker's death to the next finished step, beside Ray Train's.

python -m release_tests.recovery_time
"""

import argparse
import os
import signal
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch

from creators import fashion_mnist, keywords_of
from distrain import TorchTrainer, TrainingOperator

FATAL_STEP = 20
QUICK_S = 0.5


def before_step(folder: Path, rank: int, step: int) -> None:
    if (rank, step) == (1, FATAL_STEP) and not (folder / "killed").exists():
        (folder / "killed").write_text(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)


def after_step(folder: Path, rank: int, step: int) -> None:
    if (rank, step) == (0, FATAL_STEP):
        (folder / "stepped").write_text(str(time.time()))


class Mortal(TrainingOperator):
    def train_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        moment = (self.config["folder"], self.world_rank, self.global_step)
        before_step(*moment)
        metrics = super().train_batch(batch, batch_info)
        after_step(*moment)
        return metrics


def distrain(folder: Path, **keywords: Any) -> None:
    keywords |= keywords_of("fashion_mnist") | {"config": {"folder": folder}, "use_gpu": False}
    with TorchTrainer(**keywords, training_operator_cls=Mortal, use_tqdm=False) as trainer:
        trainer.train(num_steps=FATAL_STEP + 1)


def ray_train(folder: Path) -> None:
    """Its checkpoint is from just before the death, which is its best case."""

    def loop() -> None:
        rank, model = ray.train.get_context().get_world_rank(), fashion_mnist.model_creator({})
        optimizer, first_step = torch.optim.Adam(model.parameters()), 0
        if checkpoint := ray.train.get_checkpoint():
            state, first_step = torch.load(Path(checkpoint.path, "state.pt")), FATAL_STEP
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
        wrapped = ray.train.torch.prepare_model(model)
        batches = iter(ray.train.torch.prepare_data_loader(fashion_mnist.data_creator({})[0]))
        for step in range(first_step, FATAL_STEP + 1):
            before_step(folder, rank, step)
            inputs, target = next(batches)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(wrapped(inputs), target).backward()
            optimizer.step()
            after_step(folder, rank, step)
            if step == FATAL_STEP - 1:
                with tempfile.TemporaryDirectory() as scratch:
                    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                    torch.save(state, Path(scratch, "state.pt"))
                    saved = ray.train.Checkpoint.from_directory(scratch) if rank == 0 else None
                    ray.train.report({}, checkpoint=saved)
                time.sleep(3)  # for its controller to take note of the checkpoint

    ray.train.torch.TorchTrainer(
        loop,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            storage_path=str(folder), failure_config=ray.train.FailureConfig(max_failures=1)
        ),
    ).fit()


CONTENDERS: dict[str, Any] = {
    "a spare": partial(distrain, num_workers=2, spare_workers=1, launcher="local"),
    "shrinking": partial(distrain, num_workers=(1, 2), launcher="local"),
    "a new process": partial(distrain, num_workers=2, launcher="local"),
    "a spare on Ray": partial(distrain, num_workers=2, spare_workers=1, launcher="ray"),
    "a new actor on Ray": partial(distrain, num_workers=2, launcher="ray"),
    "Ray Train": ray_train,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--local", action="store_true", help="leave out the contenders on Ray")
    args = parser.parse_args()

    contenders = {n: c for n, c in CONTENDERS.items() if not (args.local and "Ray" in n)}
    if not args.local:
        ray.init("local", num_cpus=3, include_dashboard=False, log_to_driver=False)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(args.rounds):
        for name, contender in contenders.items():
            with tempfile.TemporaryDirectory() as folder:
                contender(Path(folder))
                killed, stepped = (
                    float(Path(folder, n).read_text()) for n in ("killed", "stepped")
                )
                seconds[name].append(stepped - killed)
    medians = {name: statistics.median(values) for name, values in seconds.items()}
    for name, values in seconds.items():
        print(f"| {name} | {medians[name]:.2f} | {min(values):.2f} to {max(values):.2f} |")
    cold = ("a new actor on Ray", "Ray Train")
    if slow := [name for name in medians if name not in cold and medians[name] > QUICK_S]:
        raise SystemExit(f"Recovery by {' and by '.join(slow)} takes more than {QUICK_S} s.")
    if not args.local and medians[cold[0]] > medians[cold[1]] / 2:
        raise SystemExit("A new actor takes more than half of Ray Train's time.")


if __name__ == "__main__":
    main()
