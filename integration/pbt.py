"""Population based training in which each trial has several workers.

python -m integration.pbt digits --trials 4 --workers 2 --epochs 12
"""

import os

# Ray reads these on import. They keep a Ray that is started here on loopback, and silent.
if not os.environ.get("RAY_ADDRESS"):
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

import argparse
import logging
import tempfile
from typing import Any

import numpy as np
import ray
from ray import tune

from creators import keywords_of
from distrain import TorchTrainer
from distrain.tuning import PBT, Schedule

SPACE = {"lr": tune.loguniform(1e-4, 1e-1), "dropout": tune.choice([0.0, 0.1, 0.2, 0.3])}


class PrintResults(tune.Callback):
    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        print(
            f"trial {trials.index(trial)}  epoch {result['epoch']:2}  lr {result['lr']:.5f}  "
            f"accuracy {result['val_accuracy']:.3f}"
        )


def search(args: argparse.Namespace, storage_path: str) -> tune.ResultGrid:
    trainable = TorchTrainer.as_trainable(
        **keywords_of(args.creators),
        config={"data_dir": args.data_dir} if args.data_dir else {},
        num_workers=args.workers,
        use_gpu=args.gpu,
    )
    scheduler = PBT(SPACE, perturbation_interval="auto")
    return tune.Tuner(
        trainable,
        # The population starts spread over the rates, from far too low to about right.
        param_space=SPACE
        | {"lr": tune.grid_search(np.geomspace(1e-4, 1e-1, args.trials).tolist())},
        tune_config=tune.TuneConfig(
            metric="val_accuracy",
            mode="max",
            scheduler=scheduler,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            stop={"training_iteration": args.epochs},
            storage_path=storage_path,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
            callbacks=[PrintResults()],
            verbose=0,
        ),
    ).fit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "creators", nargs="?", default="digits", choices=["digits", "fashion_mnist"]
    )
    parser.add_argument("--trials", type=int, default=4)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--gpu", action="store_true", help="a GPU for each worker, not the CPU")
    parser.add_argument("--data-dir", help="the folder of Fashion-MNIST's idx files")
    parser.add_argument("--out", help="where Tune keeps its files; a temporary folder by default")
    args = parser.parse_args()

    if os.environ.get("RAY_ADDRESS"):
        ray.init()
    else:
        num_cpus = max(os.cpu_count() or 1, args.workers)
        ray.init(
            "local",
            num_cpus=num_cpus,
            include_dashboard=False,
            logging_level=logging.WARNING,
            log_to_driver=False,
        )
    with tempfile.TemporaryDirectory() as scratch:
        results = search(args, os.path.abspath(args.out or scratch))
        if results.errors:
            raise SystemExit(f"{len(results.errors)} trials failed: {results.errors[0]}")
        # Of any epoch. get_best_result would compare only each trial's last.
        kept = [pair for n in range(len(results)) for pair in results[n].best_checkpoints or ()]
        checkpoint, metrics = max(kept, key=lambda pair: pair[1]["val_accuracy"])
        stages = Schedule.of(checkpoint).stages
    print(f"best accuracy: {metrics['val_accuracy']:.4f}")
    # The last config alone would not train this model: the weights have passed through them all.
    print(f"best config: {stages[0].config} at the start, and then the winner's schedule:")
    for stage in stages[1:] or stages:
        values = "  ".join(f"{name} {value:.3g}" for name, value in stage.config.items())
        restart = "" if stage.restart is None else f"  (restart, keeping {stage.restart:.0%})"
        print(f"  from epoch {int(stage.progress) + 1:<2}  {values}{restart}")


if __name__ == "__main__":
    main()
