"""Each way of writing, on a real disk that is full."""

import os
import re
import subprocess
import tempfile

import pytest
import safetensors.torch
from torch import nn
from torch.utils.data import DataLoader

from distrain import DistrainError
from tests.parts import dataset


@pytest.fixture
def disk(tmp_path):
    (path := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "small", path]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs root, to mount a small disk")
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


def naming(disk):
    words = rf"No space left on device: the disk at {re.escape(str(disk))} \(.*\) is full"
    return pytest.raises(DistrainError, match=words)


WRITES = {
    "file": lambda trainer, path: trainer.save(path),
    "folder": lambda trainer, path: trainer.save(path, sharded=True),
    "file URL": lambda trainer, path: trainer.save(f"file://{path}"),
    "fit": lambda trainer, path: trainer.fit(1, run_dir=path),
    "export": lambda trainer, path: trainer.export(path),
    "predict": lambda trainer, path: trainer.predict(DataLoader(dataset(9000), 300), out=path),
}


@pytest.mark.parametrize(
    ("write", "is_full_already"),
    [*((name, False) for name in WRITES), ("file", True), ("predict", True)],
)
def test_a_full_disk_is_named(make_trainer, disk, write, is_full_already):
    trainer = make_trainer(config={"width": 4096})
    if is_full_already:
        (disk / "other").write_bytes(bytes(2**16))
    with naming(disk):
        WRITES[write](trainer, disk / "target")
    assert not list(disk.rglob("*.partial"))


def test_a_full_temporary_folder_is_named(make_trainer, disk, tmp_path, monkeypatch):
    class SavesItself(nn.Linear):
        def save_pretrained(self, folder):
            safetensors.torch.save_file(self.state_dict(), f"{folder}/model.safetensors")

    trainer = make_trainer(model_creator=lambda _: SavesItself(8, 4096))
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    with naming(disk):
        trainer.export(tmp_path / "export")
