"""`predict(out=)` that is cut short, and called again."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import torch
from torch.utils.data import DataLoader

from distrain import ArgumentError, RunError, TrainingOperator, WorkerError
from tests.parts import dataset

ROOT = Path(__file__).parents[2]


class Noting(TrainingOperator):
    """It keeps what the tests set and read in the environment, which is no part of its state."""

    def predict_batch(self, batch, batch_info):
        if str(batch_info["batch_idx"]) == os.environ.get("FAILS_AT"):
            raise ZeroDivisionError
        os.environ["RAN"] = f"{os.environ.get('RAN', '')} {batch_info['batch_idx']}"
        return super().predict_batch(batch, batch_info) * self.config.get("scale", 1)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setenv("RAN", "")
    monkeypatch.setenv("FAILS_AT", "")


def cut_short(trainer, data, out):
    """The first two parts, of 33 batches, are written."""
    trainer.apply_all_workers(lambda: os.environ.update(FAILS_AT="40"))
    with pytest.raises((ZeroDivisionError, WorkerError)):
        trainer.predict(data, out=out)
    trainer.apply_all_workers(lambda: os.environ.update(FAILS_AT="", RAN=""))
    assert names_in(out) == ["UNFINISHED.json", "part-000000.pt", "part-000001.pt"]


def batches_run(trainer):
    return list(map(int, trainer.apply_all_workers(lambda: os.environ["RAN"])[0].split()))


def names_in(out):
    filesystem, path = fsspec.core.url_to_fs(str(out), skip_instance_cache=True)
    return sorted(map(os.path.basename, filesystem.ls(path, detail=False)))


def joined(out):
    parts = []
    for name in names_in(out):
        with fsspec.open(f"{out}/{name}", skip_instance_cache=True) as file:
            parts.append(torch.load(file))
    return torch.cat(parts)


@pytest.mark.slow  # it starts a script twice
def test_a_prediction_that_was_killed_is_finished_by_the_same_script(make_trainer, tmp_path):
    command = [sys.executable, "-m", "tests.stores.predicts", tmp_path]
    killed = subprocess.run(command, cwd=ROOT, env=os.environ | {"KILLED_AT": "40"})
    assert killed.returncode == -signal.SIGKILL and "UNFINISHED.json" in names_in(tmp_path / "out")
    again = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert re.findall(r"^batch (\d+)", again.stdout, re.M) == list(map(str, range(33, 50)))
    trainer = make_trainer(ema_decay=0.9)
    trainer.load(tmp_path / "run/last.pt")
    assert torch.equal(joined(tmp_path / "out"), trainer.predict(DataLoader(dataset(200), 4)))


@pytest.mark.parametrize(
    "where", ["sharded", pytest.param("url", marks=pytest.mark.s3)], ids=["sharded", "s3"]
)
def test_a_prediction_that_was_cut_short_can_be_finished(make_trainer, tmp_path, request, where):
    out = request.getfixturevalue("url") if where == "url" else tmp_path
    keywords = {"num_workers": 2, "strategy": "fsdp"} if where == "sharded" else {}
    trainer = make_trainer(training_operator_cls=Noting, **keywords)
    data = DataLoader(dataset(401), 4)
    cut_short(trainer, data, out)
    trainer.predict(data, out=out)
    assert batches_run(trainer)[0] == 33
    assert torch.equal(joined(out), trainer.predict(data))
    with pytest.raises(ArgumentError, match="earlier prediction"):
        trainer.predict(data, out=out)


@pytest.mark.parametrize(
    "change", ["weight", "config", "sample", "less data", "batch size", "lost part", "damage"]
)
def test_parts_are_never_mixed(make_trainer, tmp_path, change):
    trainer, data = make_trainer(training_operator_cls=Noting), dataset(200)
    cut_short(trainer, DataLoader(data, 4), tmp_path)
    (tmp_path / "part-000002.pt.0123abcd.partial").write_bytes(b"left by a kill")
    match change:
        case "weight":
            trainer.apply_all_operators(lambda own: own.model[0].weight.data[0, 0].add_(1))
        case "config":
            trainer = make_trainer(training_operator_cls=Noting, config={"scale": 2})
        case "sample":
            data.tensors[0][77, 3] += 1
        case "less data":
            data = torch.utils.data.Subset(data, range(4))
        case "lost part":
            (tmp_path / "part-000000.pt").unlink()
        case "damage":
            (tmp_path / "UNFINISHED.json").write_text("{")
    loader = DataLoader(data, 5 if change == "batch size" else 4)
    trainer.predict(loader, out=tmp_path)
    assert torch.equal(joined(tmp_path), trainer.predict(loader))


def test_the_earlier_of_two_predictions_gives_way(make_trainer, tmp_path):
    later, data = make_trainer(seed=1), DataLoader(dataset(200), 4)

    class Overtaken(TrainingOperator):
        def predict_batch(self, batch, batch_info):
            if batch_info["batch_idx"] == 40:
                later.predict(data, out=tmp_path)
            return super().predict_batch(batch, batch_info)

    with pytest.raises(RunError, match="Another prediction has taken over"):
        make_trainer(training_operator_cls=Overtaken).predict(data, out=tmp_path)
    assert torch.equal(joined(tmp_path), later.predict(data))
