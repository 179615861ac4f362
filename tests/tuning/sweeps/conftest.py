import pytest

from distrain import cli
from distrain.sweeps.store.folder import SweepFolder

PARTS_FILE = """
import os, time
from pathlib import Path

from torch import nn
from tests import parts
from tests.parts import model_creator

loss_creator = nn.CrossEntropyLoss


def data_creator(config):
    return parts.data_creator({"size": int(Path("size.txt").read_text())})


def optimizer_creator(model, config):
    if config.get("fails"):
        raise OSError("<b>no such thing</b>")
    return parts.optimizer_creator(model, {"lr": config["TRAIN"]["LR"]})


def after_epoch(trainer, result):
    if os.environ.get("HANGS_AT") == f"{trainer.config.get('width')},{result['epoch']}":
        Path("hangs").touch()
        time.sleep(300)
    with open("epochs.log", "a") as file:
        print(trainer.config.get("width"), result["epoch"], file=file)
"""
HEAD = "creators: my_parts.py\nconfig:\n  TRAIN: {LR: 1e-2, DECAY: 1e-5}\n"


def history_of(path):
    folder = SweepFolder(path)
    folder.read()
    return folder.history


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        actual = cli.main(list(map(str, arguments)))
        captured = capsys.readouterr()
        assert actual == status, captured.out + captured.err
        return captured.err if status else captured.out

    return run


@pytest.fixture
def write_sweep(tmp_path):
    """Writes a sweep file beside its creators and their data, in a folder with a space."""
    folder = tmp_path / "my project"
    folder.mkdir()
    (folder / "my_parts.py").write_text(PARTS_FILE)
    (folder / "size.txt").write_text("60")

    def write(text="", name="sweep.yaml", head=HEAD):
        (folder / name).write_text(head + text)
        return folder / name

    return write
