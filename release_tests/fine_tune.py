"""Fine-tune distilgpt2 on one worker and on two, with dropout off, and compare the loss curves.

python -m release_tests.fine_tune TEXT_FILE
"""

import argparse

import creators
from distrain import BATCH_SIZE, TorchTrainer

TOLERANCE = 1e-3


def loss_curve(text_file: str, num_workers: int, num_steps: int) -> list[float]:
    """Each batch's loss, between the validation losses before and after."""
    with TorchTrainer(
        **creators.keywords_of("language_model"),
        config={"text_file": text_file, "dropout": 0.0, BATCH_SIZE: 4},
        num_workers=num_workers,
        use_tqdm=False,
        seed=0,
    ) as trainer:
        before = trainer.validate()["val_loss"]
        losses = [trainer.train(num_steps=1)["train_loss"] for _ in range(num_steps)]
        return [before, *losses, trainer.validate()["val_loss"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()

    one, two = (loss_curve(args.text_file, count, args.steps) for count in (1, 2))
    gap = max(abs(a - b) for a, b in zip(one, two, strict=True))
    for name, curve in (("one worker", one), ("two workers", two)):
        print(f"{name}: val_loss {curve[0]:.5f} before, {curve[-1]:.5f} after")
    print(f"largest gap between the curves: {gap:.1e}")
    if not gap <= TOLERANCE or not two[-1] < two[0]:
        raise SystemExit("The curves differ, or the model has not learned.")


if __name__ == "__main__":
    main()
