"""A credential stays out of all that distrain writes, and a report runs no code."""

import argparse
import json
import shutil

import pytest
import torch

from distrain import TorchTrainer, TrainingOperator, cli
from distrain.config import from_storable, to_storable
from distrain.loggers import Logger
from distrain.tuning import sweep
from tests.defaults.support import linear, regression, weights

TOKEN = "made-up-for-this-test-1"
CREATORS = """
import pathlib, torch
from torch.utils.data import DataLoader, TensorDataset

pathlib.Path(__file__).with_name("imported").touch()

class Model(torch.nn.Linear):
    def save_pretrained(self, folder):
        pathlib.Path(folder, "config.json").write_text("{}")

def model_creator(config):
    assert config["hub"]["token"].startswith("made-up")
    model = Model(4, 1)
    model.bias.requires_grad_(False)
    return model

def data_creator(config):
    return (DataLoader(TensorDataset(torch.ones(8, 4), torch.ones(8, 1)), 4),) * 2

optimizer_creator, loss_creator = torch.optim.SGD, torch.nn.MSELoss
"""


class Service(Logger):
    def __init__(self, path):
        self.path = path

    def open(self, run_id, config):
        self.path.write_text(json.dumps(config))


def files_with_the_token(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [path.name for path in files if TOKEN.encode() in path.read_bytes()]


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """The arguments of a `distrain train` that has run, and its folder."""
    (tmp_path / "hub_parts.py").write_text(CREATORS)
    (tmp_path / "run.yaml").write_text(
        "creators: hub_parts.py\nepochs: 1\ntrainer: {save_frozen: false}\n"
        f"config: {{hub: {{token: {TOKEN}}}}}"
    )
    arguments = ["train", str(tmp_path / "run.yaml"), "--out", str(tmp_path / "out")]
    assert cli.main(arguments) == 0
    return arguments, tmp_path / "out"


@pytest.mark.parametrize(
    "secret",
    [
        {"hf_token": TOKEN},
        {"WANDB_API_KEY": TOKEN, "db": {"password": TOKEN}, "slackToken": TOKEN},
        {"credentials": {"user": "me", "keys": [TOKEN]}},
        {"data": f"postgres://me:{TOKEN}@db/rows", "url": f"https://host/x.csv?token={TOKEN}"},
        {"args": argparse.Namespace(width=3, api_key=TOKEN)},
        {"headers": {"Authorization": f"Bearer {TOKEN}"}},
    ],
    ids=lambda secret: next(iter(secret)),
)
def test_a_token_in_the_config_stays_out_of_files_and_loggers(tmp_path, secret):
    with TorchTrainer(**regression(config=secret)) as trainer:
        trainer.fit(1, run_dir=tmp_path, loggers=[Service(tmp_path / "sent.json")])
        trainer.save(tmp_path / "sharded", sharded=True)
        assert secret.items() <= trainer.config.items()
    assert files_with_the_token(tmp_path) == []
    assert json.loads((tmp_path / "sent.json").read_text())["lr"] == 0.05
    assert from_storable(to_storable(secret), secret) == secret


def test_settings_that_sound_like_secrets_are_kept():
    config = {
        "pad_token": "<|endoftext|>",
        "eos_token": "end_of_text",
        "user_token": "<|user|>",
        "max_tokens": 512,
        "special_tokens": ["<a>", "extra_id_0"],
        "tokenizer": "bert-base-uncased",
        "use_auth_token": True,
        "hf_token": None,
        "token_file": "~/.cache/token",
        "label_key": "label",
        "data": "s3://bucket/hf_datasets/sk-learn.csv",
    }
    assert to_storable(config) == config


def test_a_run_resumes_under_a_new_token(tmp_path):
    seen = []

    def make_model(config):
        seen.append(config["hf_token"])
        return linear(config)

    def run(epochs, token, folder):
        with TorchTrainer(**regression(model_creator=make_model, config={"hf_token": token})) as t:
            t.fit(epochs, run_dir=folder)
            assert t.config["hf_token"] == seen[-1] == token
            return weights(t)

    run(1, TOKEN, tmp_path)
    torch.testing.assert_close(run(2, "new", tmp_path), run(2, TOKEN, None), rtol=0, atol=0)
    assert set(seen) == {TOKEN, "new"}


def test_a_folder_without_the_token_resumes_and_is_scored(trained, capsys):
    arguments, out = trained
    assert cli.main([*arguments, "--resume", "--set", "epochs=2"]) == 0
    assert files_with_the_token(out) == []
    assert cli.main(["eval", str(out)]) == 2
    assert "--set config.hub.token=" in capsys.readouterr().err
    assert cli.main(["eval", str(out), "--set", f"config.hub.token={TOKEN}"]) == 0


def test_a_folder_that_was_stored_with_its_token_resumes_and_loses_it(trained):
    arguments, out = trained
    manifest = out / "sweep.json"
    manifest.write_text(manifest.read_text().replace("<secret>", TOKEN))
    assert cli.main([*arguments, "--resume", "--set", "epochs=2"]) == 0
    assert TOKEN not in manifest.read_text()


def test_a_sweep_keeps_the_token_out_of_its_folder_and_trackers(cluster, tmp_path, monkeypatch):
    best = sweep(
        creators=regression(config={"hf_token": TOKEN}),
        config={"api_key": TOKEN},
        space={"lr": [0.01, 0.05]},
        loggers=[Service(tmp_path / "sent.json")],
        epochs=1,
        out=tmp_path / "out",
        max_concurrent=1,
    )
    assert best.config["hf_token"] == "<secret>" and (tmp_path / "sent.json").exists()
    assert files_with_the_token(tmp_path) == []


def test_report_runs_no_code_that_a_folder_names(trained, capsys):
    arguments, out = trained
    shutil.rmtree(out / "best/pretrained")
    (out.parent / "imported").unlink()
    assert cli.main(["report", str(out)]) == 0
    assert "best/pretrained is not written" in capsys.readouterr().out

    shutil.rmtree(out / "best")
    assert cli.main(["report", str(out)]) == 0
    assert not (out / "best/model.safetensors").exists()  # since it would lack the frozen bias
    assert not (out.parent / "imported").exists()

    assert cli.main([*arguments, "--resume"]) == 0
    assert (out / "best/pretrained/config.json").exists()


def test_neither_a_variable_nor_an_earlier_state_brings_the_token_into_a_new_one():
    class Uploads(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.settings = dict(self.config)
            self.headers = {"Authorization": f"Bearer {self.config['hf_token']}"}
            return super().train_batch(batch, batch_info)

    token = "hf_made_up_for_this_test"
    parts = regression(training_operator_cls=Uploads, config={"hf_token": token})
    with TorchTrainer(**parts) as trainer:
        trainer.train()
        state = trainer.state_dict()
        assert token not in repr(state)
        state["origin"]["config"]["hf_token"] = token  # as in format 2
        trainer.load_state_dict(state)
        assert token not in repr(trainer.state_dict())
