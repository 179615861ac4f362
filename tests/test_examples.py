"""The scripts in integration/ and the modules in creators/."""

import gzip
import re
import struct

import pytest

from creators import fashion_mnist
from integration import ray_data
from tests.scripts import run_python


def accuracies(output):
    return [float(value) for value in re.findall(r"accuracy:? ([\d.]+)", output)]


@pytest.mark.slow
def test_the_training_script_learns_fashion_mnist_and_resumes(fashion_dir, tmp_path):
    script = ["-m", "integration.train", "fashion_mnist", "--set", f"data_dir={fashion_dir}"]
    script += ["--set", "*batch_size=128", "--run-dir", tmp_path]  # the same global batch on both
    first = run_python(*script, "--epochs", 1, "--workers", 2)
    second = run_python(*script, "--epochs", 2, "--workers", 1)
    assert re.findall(r"epoch (\d)", first + second) == ["1", "2"]
    assert min(accuracies(first + second)) > 0.78


@pytest.mark.slow
def test_the_demo_improves_its_population():
    output = run_python("-m", "integration.pbt")
    last = accuracies("\n".join(line for line in output.splitlines() if "epoch 12" in line))
    assert len(last) == 4 and min(last) > 0.8 > 0.3 > min(accuracies(output))
    assert accuracies(output)[-1] == pytest.approx(max(accuracies(output)), abs=1e-3)
    assert "best config: {" in output


def idx(*shape):
    return b"\0\0\x08" + struct.pack(f">B{len(shape)}I", len(shape), *shape)


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)])
def test_idx_files_are_read_packed_or_not(tmp_path, suffix, pack):
    (tmp_path / f"labels{suffix}").write_bytes(pack(idx(2, 2) + bytes([1, 2, 3, 255])))
    assert fashion_mnist.read_idx(tmp_path, "labels").tolist() == [[1, 2], [3, 255]]


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "holds neither"), (b"<html></html>", "not an idx file"), (idx(3) + b"\1", "promises")],
)
def test_a_missing_or_broken_idx_file_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "labels").write_bytes(content)
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        fashion_mnist.read_idx(tmp_path, "labels")


@pytest.mark.slow
def test_the_ray_data_script_learns(cluster, monkeypatch, make_trainer, capsys):
    monkeypatch.setattr(
        ray_data, "TorchTrainer", lambda **keywords: make_trainer(**keywords, launcher="ray")
    )
    ray_data.main()
    assert accuracies(capsys.readouterr().out)[-1] > 0.85
