"""Train one of the modules in creators/. With --run-dir it logs, checkpoints and resumes.

python -m integration.train fashion_mnist --epochs 3 --run-dir runs/first --set lr=0.002
"""

import argparse
import json
from typing import Any

import creators
from distrain import TorchTrainer


def config_entry(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected key=value, not {text!r}")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("creators", nargs="?", default="digits", choices=creators.NAMES)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"])
    parser.add_argument("--run-dir")
    parser.add_argument(
        "--set", type=config_entry, action="append", default=[], metavar="KEY=VALUE"
    )
    args = parser.parse_args()

    keywords = creators.keywords_of(args.creators)
    if args.precision:
        keywords["precision"] = args.precision
    config = {"epochs": args.epochs, **dict(args.set)}  # schedules are sized by it
    with TorchTrainer(**keywords, config=config, num_workers=args.workers) as trainer:
        trainer.fit(args.epochs, run_dir=args.run_dir)


if __name__ == "__main__":
    main()
