"""Train one of the modules in creators/, and go on from a checkpoint if there is one.

python -m integration.train fashion_mnist --workers 2 --epochs 3 --checkpoint run.pt
"""

import argparse
import importlib
import os
from typing import Any

from distrain import TorchTrainer


def creators_of(name: str) -> dict[str, Any]:
    module = importlib.import_module(f"creators.{name}")
    return {key: value for key, value in vars(module).items() if key.endswith("_creator")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "creators", nargs="?", default="digits", choices=["digits", "fashion_mnist"]
    )
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"])
    parser.add_argument("--data-dir", help="the folder of Fashion-MNIST's idx files")
    parser.add_argument("--checkpoint", help="written after each epoch")
    args = parser.parse_args()

    with TorchTrainer(
        **creators_of(args.creators),
        config={"data_dir": args.data_dir} if args.data_dir else {},
        num_workers=args.workers,
        precision=args.precision,
    ) as trainer:
        if args.checkpoint and os.path.exists(args.checkpoint):
            trainer.load(args.checkpoint)
        for _ in range(trainer.state_dict()["epoch"], args.epochs):
            result = trainer.train() | trainer.validate()
            print(
                f"epoch {result['epoch']}: train_loss {result['train_loss']:.4f}, "
                f"val_loss {result['val_loss']:.4f}, val_accuracy {result['val_accuracy']:.4f}"
            )
            if args.checkpoint:
                trainer.save(args.checkpoint)


if __name__ == "__main__":
    main()
