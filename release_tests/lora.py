"""The LoRA fine-tune of integration/lora.py: beside a plain loop, killed, and beside HF's Trainer.

python -m release_tests.lora [equality] [kill] [speed]

The task is to tell from a docstring which module of Python's standard library it is in.
"""

import argparse
import ast
import csv
import random
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import creators
from creators import lora_classifier
from distrain import BATCH_SIZE, TorchTrainer, checkpoint
from integration.lora import fine_tune

PACKAGES = ("asyncio", "email", "tkinter", "logging")
TEXTS_EACH, EPOCHS, ROUNDS = 120, 2, 3


def write_texts(path: Path) -> None:
    rows, dice = [], random.Random(0)
    for package in PACKAGES:
        files = sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py"))
        nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
        texts = [ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef)]
        rows += [(text, package) for text in dice.sample([*filter(None, texts)], TEXTS_EACH)]
    dice.shuffle(rows)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])


def unshuffled(config: dict[str, Any]) -> tuple[DataLoader[Any], DataLoader[Any]]:
    train, validation = lora_classifier.data_creator(config)
    return DataLoader(train.dataset, train.batch_size, collate_fn=train.collate_fn), validation


def equality(config: dict[str, Any], folder: Path) -> None:
    from mlflow import MlflowClient
    from peft import AutoPeftModelForSequenceClassification

    config = config | {"dropout": 0.0}
    classes = fine_tune(config, str(folder), data_creator=unshuffled)
    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    (run,) = client.search_runs([found.experiment_id for found in client.search_experiments()])
    logged = client.get_metric_history(run.info.run_id, "step/train_loss")
    losses = [metric.value for metric in sorted(logged, key=lambda metric: metric.step)]

    loader, _ = unshuffled(config)
    torch.manual_seed(0)
    model = lora_classifier.model_creator(config).train()
    optimizer = lora_classifier.optimizer_creator(model, config)
    scheduler = lora_classifier.scheduler_creator(optimizer, config, len(loader))
    gap = 0.0
    for theirs, batch in zip(losses, [*loader] * EPOCHS, strict=False):
        (loss := model(**batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        gap = max(gap, abs(loss.item() - theirs))

    exported = AutoPeftModelForSequenceClassification.from_pretrained(
        folder / "adapter", num_labels=len(PACKAGES)
    )
    batches = list(lora_classifier.test_data(config))
    with torch.no_grad():
        expected = torch.cat([exported(**batch).logits.argmax(1) for batch in batches])
    accuracy = (classes == torch.cat([batch["labels"] for batch in batches])).float().mean()
    size = (folder / "last.pt").stat().st_size / 1e6
    print(f"{len(losses)} losses, from {losses[0]:.3f} to {losses[-1]:.3f}: largest gap {gap:.1e}")
    print(f"test accuracy {accuracy:.3f}; last.pt has {size:.2f} MB")
    print("kept:", *sorted(path.name for path in folder.glob("*.pt")))
    if not (gap <= 1e-4 and size <= 2 and torch.equal(classes, expected)):
        raise SystemExit(
            "The losses differ, the file is too large, or the export is another model."
        )


def kill(config: dict[str, Any], folder: Path) -> None:
    def command(name: str) -> list[Any]:
        arguments = [config["csv_file"], folder / name, f"--epochs={EPOCHS}"]
        return [sys.executable, "-m", "integration.lora", *arguments]

    subprocess.run(command("unbroken"), check=True)
    expected = checkpoint.read(folder / "unbroken/last.pt")
    half, rows = len(expected["fit"]["history"]) // 2, folder / "killed/metrics.jsonl"
    with subprocess.Popen(command("killed")) as script:
        while not (rows.exists() and len(rows.read_bytes().splitlines()) >= half):
            if script.poll() is not None:
                raise SystemExit("The run has ended before it could be killed.")
            time.sleep(0.1)
        time.sleep(1)
        script.kill()
    step = checkpoint.read(folder / "killed/last.pt")["position"]["global_step"]
    subprocess.run(command("killed"), check=True)
    resumed = checkpoint.read(folder / "killed/last.pt")
    torch.testing.assert_close(resumed["models"], expected["models"], rtol=0, atol=0)
    print(f"resumed from step {step} of {expected['position']['global_step']}: the same bits")


def speed(config: dict[str, Any], folder: Path) -> None:
    """One epoch of the same batches on one thread, with one checkpoint and no validation."""
    import transformers

    def ours(run_dir: Path) -> float:
        keywords = creators.keywords_of("lora_classifier")
        keywords["data_creator"] = lambda config: unshuffled(config)[0]
        with TorchTrainer(**keywords, config=config, seed=0, use_tqdm=False) as trainer:
            torch.set_num_threads(1)
            start = time.perf_counter()
            trainer.fit(1, run_dir=run_dir)
            return time.perf_counter() - start

    def theirs(run_dir: Path) -> float:
        loader, _ = unshuffled(config)
        arguments = transformers.TrainingArguments(
            str(run_dir), num_train_epochs=1, report_to=[], disable_tqdm=True, use_cpu=True
        )
        trainer: Any = transformers.Trainer(lora_classifier.model_creator(config), arguments)
        trainer.get_train_dataloader = lambda: loader
        torch.set_num_threads(1)
        start = time.perf_counter()
        trainer.train()
        return time.perf_counter() - start

    rounds = [(ours(folder / f"a{i}"), theirs(folder / f"b{i}")) for i in range(ROUNDS)]
    own, other = map(statistics.median, zip(*rounds, strict=True))
    print("seconds by round:", *(f"{a:.2f}/{b:.2f}" for a, b in rounds))
    print(f"an epoch: distrain {own:.2f} s, Trainer {other:.2f} s; speed {other / own:.2f}")
    if own > other:
        raise SystemExit("distrain is the slower one.")


def main() -> None:
    checks = {check.__name__: check for check in (equality, kill, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=list(checks), help="by default all")
    for name in parser.parse_args().checks:
        with tempfile.TemporaryDirectory() as folder:
            write_texts(texts := Path(folder, "texts.csv"))
            config = {"csv_file": str(texts), "epochs": EPOCHS, BATCH_SIZE: 16}
            checks[name](config, Path(folder, "run"))


if __name__ == "__main__":
    main()
