"""Fine-tune a causal language model from Hugging Face on the paragraphs of a text file.

``config["text_file"]`` is required. ``config["model"]`` is a name on the hub or a local folder.
The schedule spans ``config["epochs"]``.
"""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from distrain import BATCH_SIZE

DEFAULT_MODEL = "distilbert/distilgpt2"
VALIDATION_EVERY = 10  # every tenth sample is held out


def model_creator(config: dict[str, Any]) -> nn.Module:
    from transformers import AutoModelForCausalLM  # slow to import, and only workers need it

    model: nn.Module = AutoModelForCausalLM.from_pretrained(config.get("model", DEFAULT_MODEL))
    model.float()  # many are stored in half precision, in which small updates vanish
    if "dropout" in config:
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = config["dropout"]
    return model


def data_creator(config: dict[str, Any]) -> tuple[DataLoader[Any], DataLoader[Any]]:
    from transformers import AutoTokenizer

    if "text_file" not in config:
        raise ValueError("Set config['text_file'] to the path of a UTF-8 text to learn from.")
    path = Path(config["text_file"]).expanduser()
    tokenizer: Any = AutoTokenizer.from_pretrained(config.get("model", DEFAULT_MODEL))
    length = config.get("max_length", 64)
    samples: list[Any] = []
    for paragraph in re.split(r"\n\s*\n", path.read_text(encoding="utf-8-sig")):
        tokens = tokenizer(" ".join(paragraph.split()), verbose=False)["input_ids"]
        # A last piece of one token has nothing to predict.
        samples += [tokens[start : start + length] for start in range(0, len(tokens) - 1, length)]
    if len(samples) < 2:
        raise ValueError(f"{path} is too short to train and to validate on.")
    held_out = samples[::VALIDATION_EVERY]
    del samples[::VALIDATION_EVERY]
    loader: Any = partial(DataLoader, batch_size=config.get(BATCH_SIZE, 2), collate_fn=pad)
    return loader(samples, shuffle=True), loader(held_out)


def pad(samples: list[list[int]]) -> dict[str, torch.Tensor]:
    rows = [torch.tensor(tokens) for tokens in samples]
    labels = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {
        "input_ids": labels.clamp(min=0),
        "attention_mask": (labels >= 0).long(),
        "labels": labels,
    }


def optimizer_creator(model: nn.Module, config: dict[str, Any]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=config.get("lr", 5e-5))


def scheduler_creator(
    optimizer: torch.optim.Optimizer, config: dict[str, Any], updates_per_epoch: int
) -> Any:
    """A linear warm-up, then a cosine down to a tenth, where a longer run stays."""
    warmup = max(1, config.get("warmup_steps", 10))
    decay = max(1, config.get("epochs", 3) * updates_per_epoch - warmup)

    def factor(update: int) -> float:
        if update < warmup:
            return (update + 1) / warmup
        return 0.1 + 0.45 * (1 + math.cos(math.pi * min(1, (update - warmup) / decay)))

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


trainer_keywords = {"scheduler_step_freq": "batch", "accumulate_batches": 2, "clip_grad_norm": 1.0}
