"""``distrain check FILE``, and the searched keys."""

import re

import pytest

from distrain import cli

CREATORS = """
import torch
from torch import nn

from tests.check.parts import loaders as data_creator

loss_creator = nn.CrossEntropyLoss


class Model(nn.Module):
    def __init__(self, dropout, head):
        super().__init__()
        self.head = nn.Linear(4, head)
        self.layer, self.dropout = nn.Linear(4, 3), nn.Dropout(dropout)

    def forward(self, inputs):
        return self.layer(inputs)


def model_creator(config):
    return Model(config["dropout"], config["head"])


def optimizer_creator(model, config):
    decay = config["decay"]
    if config["kind"] == "sgd":
        return torch.optim.SGD(model.parameters(), config["lr"], config["momentum"])
    return torch.optim.Adam(model.parameters(), config["lr"])


def scheduler_creator(optimizer, config):
    return torch.optim.lr_scheduler.StepLR(optimizer, 30, config["gamma"])
"""
FILE = """
creators: searched.py
config: {lr: 0.1, kind: adam, momentum: 0.9, gamma: 0.1, dropout: 0.1, decay: 0.0, head: 2}
trainer: {scheduler_step_freq: epoch, use_gpu: false, launcher: local}
space:
"""


def verdicts_of(tmp_path, monkeypatch, capsys, space):
    """The exit status, and for each key the first word of its line and all that follows."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "searched.py").write_text(CREATORS)
    (tmp_path / "sweep.yaml").write_text(FILE + "".join(f"  {line}\n" for line in space))
    status = cli.main(["check", "sweep.yaml"])
    assert not (tmp_path / "runs").exists()
    found = re.findall(
        r"^(\w+).*Each value of `(\w+)`(.*(?:\n .*)*)", capsys.readouterr().out, re.M
    )
    return status, {key: (verdict, " ".join(text.split())) for verdict, key, text in found}


def test_keys_that_count_only_later_or_beside_another_pass(tmp_path, monkeypatch, capsys):
    space = [
        "lr: loguniform(1e-3, 1)",
        "momentum: [0.5, 0.9]",
        "kind: [adam, sgd]",
        "gamma: [1, 0.1]",
    ]
    status, verdicts = verdicts_of(tmp_path, monkeypatch, capsys, space)
    assert status == 0
    assert [verdict for verdict, _ in verdicts.values()] == ["passed"] * 4


@pytest.mark.slow  # each key takes several trainers
def test_keys_without_an_effect_are_found_with_their_causes(tmp_path, monkeypatch, capsys):
    space = ["warmup: [1, 5]", "dropout: uniform(0, 0.5)", "decay: [0.0, 0.1]", "head: [2, 3]"]
    status, verdicts = verdicts_of(tmp_path, monkeypatch, capsys, space)
    assert status == 1
    assert [verdict for verdict, _ in verdicts.values()] == ["FAILED"] * 4
    assert "nothing reads it" in verdicts["warmup"][1]
    assert "`model.dropout.p`, and the forward pass never calls" in verdicts["dropout"][1]
    assert "optimizer_creator reads it, but builds the same" in verdicts["decay"][1]
    assert "no gradient, such as `head.weight`" in verdicts["head"][1]
