"""Fine-tune a text classifier from Hugging Face with LoRA, on a CSV file of labelled texts.

``config["csv_file"]`` is required, with the columns ``text`` and ``label``. Of every ten rows, one
is held out for validation and one for ``test_data``. The schedule spans ``config["epochs"]``.
"""

import csv
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from distrain import BATCH_SIZE

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def model_creator(config: dict[str, Any]) -> nn.Module:
    from peft import LoraConfig, get_peft_model  # slow to import, and only workers need them
    from transformers import AutoModelForSequenceClassification

    dropout, rank = config.get("dropout", 0.1), config.get("rank", 8)
    base = AutoModelForSequenceClassification.from_pretrained(
        config.get("model", DEFAULT_MODEL),
        id2label=dict(enumerate(config["labels"])),
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    adapter = LoraConfig(task_type="SEQ_CLS", r=rank, lora_alpha=2 * rank, lora_dropout=dropout)
    return get_peft_model(base.float(), adapter)


def data_creator(config: dict[str, Any]) -> tuple[DataLoader[Any], DataLoader[Any]]:
    return _loader(config, range(2, 10), shuffle=True), _loader(config, [0])


def test_data(config: dict[str, Any]) -> DataLoader[Any]:
    """For ``trainer.validate(data=test_data)`` and ``trainer.predict(test_data)``."""
    return _loader(config, [1])


def optimizer_creator(model: nn.Module, config: dict[str, Any]) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trainable, lr=config.get("lr", 2e-3))


def scheduler_creator(
    optimizer: torch.optim.Optimizer, config: dict[str, Any], updates_per_epoch: int
) -> Any:
    from transformers import get_cosine_schedule_with_warmup

    num_updates = config.get("epochs", 3) * updates_per_epoch
    return get_cosine_schedule_with_warmup(optimizer, config.get("warmup_steps", 10), num_updates)


def _loader(config: dict[str, Any], remainders: Any, shuffle: bool = False) -> DataLoader[Any]:
    from transformers import AutoTokenizer

    if "csv_file" not in config:
        raise ValueError("Set config['csv_file'] to a file with the columns `text` and `label`.")
    with Path(config["csv_file"]).expanduser().open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    if len(rows) < 3 or not all(row.get("text") and row.get("label") for row in rows):
        raise ValueError(
            f"{config['csv_file']} needs at least three rows, separated by commas, and each with a "
            "`text` and a `label`."
        )
    config["labels"] = labels = sorted({row["label"] for row in rows})
    tokenizer: Any = AutoTokenizer.from_pretrained(config.get("model", DEFAULT_MODEL))
    encode = partial(tokenizer, truncation=True, max_length=config.get("max_length", 64))
    samples: Any = [
        {**encode(row["text"]), "labels": labels.index(row["label"])}
        for index, row in enumerate(rows)
        if index % 10 in remainders
    ]
    pad = partial(tokenizer.pad, return_tensors="pt")
    return DataLoader(samples, config.get(BATCH_SIZE, 16), shuffle=shuffle, collate_fn=pad)


trainer_keywords = {"scheduler_step_freq": "batch", "clip_grad_norm": 1.0, "save_frozen": False}
