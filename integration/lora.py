"""Fine-tune a text classifier with LoRA on two workers. Run it again to resume.

python -m integration.lora TEXTS.csv FOLDER
"""

import argparse
from typing import Any

import creators
from creators.lora_classifier import test_data
from distrain import BATCH_SIZE, TorchTrainer
from distrain.callbacks import EarlyStopping
from distrain.loggers import MLflowLogger


def fine_tune(config: dict[str, Any], folder: str, **keywords: Any) -> Any:
    """Returns the class of each test sample, by the best checkpoint."""
    keywords = creators.keywords_of("lora_classifier") | keywords
    logger = MLflowLogger("lora", tracking_uri=f"sqlite:///{folder}/mlflow.db")
    options: Any = {"validate_every": 10, "keep_best": 2, "log_every": 1, "loggers": [logger]}
    with TorchTrainer(**keywords, config=config, num_workers=2, seed=0) as trainer:
        stop = EarlyStopping("val_accuracy", patience=3)
        trainer.fit(config["epochs"], run_dir=folder, callbacks=[stop], **options)
        trainer.load(f"{folder}/best.pt")
        trainer.export(f"{folder}/adapter")
        return trainer.predict(test_data).logits.argmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv_file", help="with the columns `text` and `label`")
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    config = {"csv_file": args.csv_file, "epochs": args.epochs, BATCH_SIZE: 16}
    print("The first test samples' classes:", fine_tune(config, args.folder)[:20].tolist())


if __name__ == "__main__":
    main()
