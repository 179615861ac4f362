"""One set of creators, trained wherever it is started. All ways end at the same weights.

python -m integration.launchers ray
python -m integration.launchers ray-train
torchrun --nproc-per-node 2 -m integration.launchers torchrun
"""

import argparse
import os
import shutil
import tempfile
from typing import Any

from creators import keywords_of
from distrain import BATCH_SIZE, TorchTrainer

# BATCH_SIZE is global, so it means the same on any number of workers.
PARTS: dict[str, Any] = keywords_of("digits") | {"config": {BATCH_SIZE: 64}, "seed": 0}


def by_itself(epochs: int, out: str, **keywords: Any) -> None:
    """Under torchrun every process runs this, and one of them prints and writes."""
    with TorchTrainer(**PARTS, **keywords) as trainer:
        trainer.fit(epochs)
        trainer.save(out)


def in_ray_train(epochs: int, out: str, num_workers: int) -> None:
    import ray.train.torch

    with tempfile.TemporaryDirectory() as storage:  # on a cluster: a folder that all nodes share
        result = ray.train.torch.TorchTrainer(
            TorchTrainer.as_train_loop(**PARTS),
            train_loop_config={"epochs": epochs},
            scaling_config=ray.train.ScalingConfig(num_workers=num_workers),
            run_config=ray.train.RunConfig(storage_path=storage),
        ).fit()
        assert result.checkpoint is not None
        shutil.copyfile(os.path.join(result.checkpoint.path, "checkpoint.pt"), out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("launcher", choices=["ray", "ray-train", "torchrun"])
    parser.add_argument("--workers", type=int, default=2, help="torchrun has its own flag")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--out", default="digits.pt")
    args = parser.parse_args()
    if args.launcher == "ray-train":
        in_ray_train(args.epochs, args.out, args.workers)
    else:
        by_itself(args.epochs, args.out, num_workers=args.workers if args.launcher == "ray" else 1)


if __name__ == "__main__":
    main()
