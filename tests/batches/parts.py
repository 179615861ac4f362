"""A small model of text, a padding collator, and a plain loop over whole batches."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

from distrain import BATCH_SIZE
from tests.parts import SEED

VOCABULARY = 11


def texts(count=29, seed=0):
    """Of 1 to 16 tokens. Every seventh has no label at all."""
    generator = torch.Generator().manual_seed(seed)
    samples = []
    for index, length in enumerate(torch.randint(1, 17, (count,), generator=generator).tolist()):
        tokens, labels = torch.randint(1, VOCABULARY, (2, length), generator=generator)
        samples.append({"input_ids": tokens, "labels": labels if index % 7 else labels * 0 - 100})
    return samples


def pad(samples):
    tokens = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    labels = pad_sequence([sample["labels"] for sample in samples], True, padding_value=-100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


class Tagger(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 6)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))
        self.dropout = nn.Dropout(config.get("dropout", 0.0))
        self.head = nn.Linear(6, VOCABULARY)

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.embedding(input_ids).cumsum(1)
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        logits = self.head(self.dropout(hidden))
        return {"loss": F.cross_entropy(logits.movedim(-1, 1), labels), "logits": logits}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(texts())


def loaders(config):
    size, kind = config[BATCH_SIZE], config.get("loader")
    if kind == "ready-made":
        return list(DataLoader(texts(), size, collate_fn=pad)), None
    processes = {"num_workers": 1, "persistent_workers": True} if kind == "processes" else {}
    training = Stream() if kind == "stream" else texts()
    return (
        DataLoader(training, size, collate_fn=pad, **processes),
        DataLoader(texts(seed=1), size, collate_fn=pad, **processes),
    )


def sgd(model, config):
    return torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)


def text_parts(**config):
    return {
        "model_creator": Tagger,
        "data_creator": loaders,
        "optimizer_creator": sgd,
        "loss_creator": None,
        "config": {BATCH_SIZE: 12} | config,
    }


def plain_loop(batch_size=12, epochs=1):
    """The model, and the last epoch's loss over all its labels."""
    torch.manual_seed(SEED)
    model = Tagger({})
    optimizer = sgd(model, {})
    for _ in range(epochs):
        total = count = 0
        for batch in DataLoader(texts(), batch_size, collate_fn=pad):
            optimizer.zero_grad()
            loss, labels = model(**batch)["loss"], int((batch["labels"] != -100).sum())
            total, count = total + loss.item() * labels, count + labels
            loss.backward()
            optimizer.step()
    return model, total / count


def watch_shapes(trainer):
    """Returns a function that gives each rank's shapes of `input_ids` so far."""

    def watch(operator):
        shapes = operator.model.__dict__["_shapes"] = []
        operator.model.embedding.register_forward_pre_hook(
            lambda _, args: shapes.append(tuple(args[0].shape))
        )

    trainer.apply_all_operators(watch)
    return lambda: trainer.apply_all_operators(lambda operator: operator.model._shapes)
