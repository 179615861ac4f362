"""Fine-tune distilgpt2 on one worker and on two, with dropout off, and compare the loss curves.

python -m release_tests.fine_tune TEXT_FILE [--strategy fsdp]
"""

import argparse
import tempfile
from typing import Any

import creators
from distrain import BATCH_SIZE, TorchTrainer
from distrain.config import same

TOLERANCE = 1e-3


def loss_curve(text_file: str, num_workers: int, num_steps: int, strategy: Any) -> list[float]:
    """Each step's loss, between the validation losses before and after."""
    with TorchTrainer(
        **creators.keywords_of("language_model"),
        strategy=strategy,
        config={"text_file": text_file, "dropout": 0.0, BATCH_SIZE: 4},
        num_workers=num_workers,
        use_tqdm=False,
        seed=0,
    ) as trainer:
        before = trainer.validate()["val_loss"]
        losses = [trainer.train(num_steps=1)["train_loss"] for _ in range(num_steps)]
        if num_workers > 1:
            check_export(trainer)
        return [before, *losses, trainer.validate()["val_loss"]]


def check_export(trainer: TorchTrainer) -> None:
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as folder:
        loaded = AutoModelForCausalLM.from_pretrained(trainer.export(folder)).state_dict()
        if not same(dict(loaded), dict(trainer.state_dict()["models"][0])):
            raise SystemExit("from_pretrained has not given the trained weights.")
    print("from_pretrained gives the trained weights, bit for bit")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--strategy", choices=["replicated", "fsdp"], default="replicated")
    args = parser.parse_args()

    one, two = (loss_curve(args.text_file, count, args.steps, args.strategy) for count in (1, 2))
    gap = max(abs(a - b) for a, b in zip(one, two, strict=True))
    for name, curve in (("one worker", one), ("two workers", two)):
        print(f"{name}: val_loss {curve[0]:.5f} before, {curve[-1]:.5f} after")
    print(f"largest gap between the curves: {gap:.1e}")
    if not gap <= TOLERANCE or not two[-1] < two[0]:
        raise SystemExit("The curves differ, or the model has not learned.")


if __name__ == "__main__":
    main()
